"""The PyTorch implementation of the forward passes' operations, and trainable weight mappings."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from driprec.runtime.backend import LAYER_NORM_EPSILON, Backend
from driprec.training.devices import to_device


class TorchBackend(Backend):
    def __init__(self, device: torch.device | str, is_training: bool = False) -> None:
        self.device, self.is_training = torch.device(device), is_training

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return array.numpy(force=True)

    def take_rows(self, array: Tensor, indices: np.ndarray) -> Tensor:
        return array.index_select(0, self.from_numpy(indices))

    def scatter_rows(self, array: Tensor, indices: np.ndarray, row_count: int) -> Tensor:
        return array.new_zeros(row_count, array.shape[1]).index_copy_(0, self.from_numpy(indices), array)

    def concatenate_rows(self, arrays: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(arrays))

    def sum_rows(self, array: Tensor, sorted_groups: np.ndarray, n_groups: int) -> Tensor:
        return array.new_zeros(n_groups, array.shape[1]).index_add(0, self.from_numpy(sorted_groups), array)

    def apply_linear(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return (torch.addmm if inputs.dim() == 2 else torch.baddbmm)(bias, inputs, weight)

    def apply_relu(self, inputs: Tensor) -> Tensor:
        return inputs.relu()

    def apply_gelu(self, inputs: Tensor) -> Tensor:
        return functional.gelu(inputs)

    def apply_layer_norm(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(inputs, weight.shape, weight, bias, LAYER_NORM_EPSILON)

    def apply_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries, keys, values)

    def apply_dropout(self, inputs: Tensor, rate: float) -> Tensor:
        return functional.dropout(inputs, rate) if self.is_training and rate else inputs


class TrainableWeights(nn.Module):
    """Copies a mapping of arrays to parameters on `device`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: torch.device) -> None:
        super().__init__()
        self.tensors = {name: nn.Parameter(torch.tensor(array, device=device)) for name, array in arrays.items()}
        self.parameter_list = nn.ParameterList(self.tensors.values())

    def to_numpy(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy(force=True).copy() for name, tensor in self.tensors.items()}


def initialize_linear(
    rng: np.random.Generator, name: str, *shape: int, scale: float = 1, has_bias: bool = True
) -> dict[str, np.ndarray]:
    """PyTorch's default initialization. `shape` is (inputs, outputs), or (domains, inputs, outputs)."""
    shapes = {"weight": shape} | (
        {"bias": (shape[0], 1, shape[2]) if len(shape) == 3 else shape[1:]} if has_bias else {}
    )
    bound = scale / shape[-2] ** 0.5
    return {f"{name}.{part}": rng.uniform(-bound, bound, size).astype(np.float32) for part, size in shapes.items()}
