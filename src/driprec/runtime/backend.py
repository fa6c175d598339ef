"""The array operations that the forward passes need beyond operators, with their NumPy implementation."""

import math
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from driprec.errors import ParameterError, build_unknown_name_error
from driprec.runtime.encoders import sum_segments
from driprec.runtime.jit import Float32Matrix, Float32Vector, Output, compile_reassociating_kernel

type Array = Any
"""A NumPy array or a PyTorch tensor, according to the backend."""
type Weights = Mapping[str, Array]

DEVICES = ("auto", "cpu", "cuda")
LAYER_NORM_EPSILON = 1e-5
_ERFC_COEFFICIENTS = (0.0000430638, 0.0002765672, 0.0001520143, 0.0092705272, 0.0422820123, 0.0705230784, 1.0)
"""erfc(x) = polynomial(x) ** -16 to within 3e-7, for x >= 0 (Abramowitz and Stegun 7.1.28). Highest degree first."""


class Backend:
    """Runs on NumPy. `TorchBackend` overrides every operation, for training and CUDA."""

    device: Any = "cpu"

    def from_numpy(self, array: np.ndarray) -> Array:
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return array

    def take_rows(self, array: Array, indices: np.ndarray) -> Array:
        return array.take(indices, 0)

    def scatter_rows(self, array: Array, indices: np.ndarray, row_count: int) -> Array:
        """Return `row_count` rows of zeros, with the rows of `array` at the distinct `indices`."""
        outputs = np.zeros((row_count, array.shape[1]), array.dtype)
        outputs[indices] = array
        return outputs

    def concatenate_rows(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate(arrays)

    def sum_rows(self, array: Array, sorted_groups: np.ndarray, n_groups: int) -> Array:
        """Sum the rows of each group. An empty group gives zeros."""
        lengths = np.bincount(sorted_groups, minlength=n_groups)
        return sum_segments(array, np.arange(len(array)), np.ones(len(array), np.float32), lengths)

    def apply_linear(self, inputs: Array, weight: Array, bias: Array) -> Array:
        """`inputs @ weight + bias`, for matrices or for batches of them."""
        outputs = inputs @ weight
        outputs += bias
        return outputs

    def apply_relu(self, inputs: Array) -> Array:
        """May overwrite `inputs`."""
        return np.maximum(inputs, 0, out=inputs)

    def apply_gelu(self, inputs: Array) -> Array:
        outputs = np.empty(inputs.shape, np.float32)
        _compute_gelu(inputs.ravel(), outputs.ravel())
        return outputs

    def apply_layer_norm(self, inputs: Array, weight: Array, bias: Array) -> Array:
        """Normalize each row of a matrix."""
        outputs = np.empty(inputs.shape, np.float32)
        _compute_layer_norm(inputs, weight, bias, outputs)
        return outputs

    def apply_attention(self, queries: Array, keys: Array, values: Array) -> Array:
        logits = queries @ keys.mT * queries.shape[-1] ** -0.5
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        return powers @ values / powers.sum(-1, keepdims=True)

    def apply_dropout(self, inputs: Array, rate: float) -> Array:
        return inputs


NUMPY = Backend()


@compile_reassociating_kernel
def _compute_gelu(inputs: Float32Vector, out: Output[Float32Vector]) -> None:
    """Unlike a call of `erf`, this vectorises."""
    for index in range(len(inputs)):
        magnitude, polynomial = abs(inputs[index]) * 0.5**0.5, 0.0
        for coefficient in _ERFC_COEFFICIENTS:
            polynomial = polynomial * magnitude + coefficient
        for _ in range(4):
            polynomial *= polynomial
        tail = 0.5 / polynomial
        out[index] = inputs[index] * (tail if inputs[index] < 0 else 1 - tail)


@compile_reassociating_kernel
def _compute_layer_norm(
    inputs: Float32Matrix, weight: Float32Vector, bias: Float32Vector, out: Output[Float32Matrix]
) -> None:
    width = inputs.shape[1]
    for row in range(len(inputs)):
        mean = variance = np.float32(0)
        for column in range(width):
            mean += inputs[row, column]
        mean /= np.float32(width)
        for column in range(width):
            deviation = inputs[row, column] - mean
            variance += deviation * deviation
        scale = np.float32(1 / math.sqrt(variance / width + LAYER_NORM_EPSILON))
        for column in range(width):
            out[row, column] = (inputs[row, column] - mean) * scale * weight[column] + bias[column]


def validate_device(name: str) -> str:
    """Return "cpu" or "cuda". For inference, "auto" is the CPU."""
    if name not in DEVICES:
        raise build_unknown_name_error("device", name, DEVICES)
    if name == "cuda" and not import_module("torch").cuda.is_available():
        message = "PyTorch finds no CUDA device. Install a CUDA build of PyTorch, or set `device` to cpu."
        raise ParameterError(message, "device", name)
    return "cuda" if name == "cuda" else "cpu"


def create_backend(device: str) -> Backend:
    """Only "cuda" imports PyTorch."""
    if validate_device(device) == "cpu":
        return NUMPY
    return import_module("driprec.training.backend").TorchBackend("cuda")
