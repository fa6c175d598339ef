"""A SIMD vector of 16 float32 lanes for Numba, which LLVM maps to the registers of the host CPU.

LLVM does not auto-vectorise float reductions, `exp` or short loops. The functions here work only in compiled code.
"""

import math
from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, register_model

from driprec.runtime.jit import compile_helper

LANES = 16
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_EXP2_COEFFICIENTS = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.69314698, 1.0)
"""Polynomial for 2**x on [-0.5, 0.5], highest degree first, with a relative error below 2e-7."""
_ROUNDING_BIAS = 1.5 * 2**23 + 127
"""Adding this rounds a float32 to an integer, and leaves that integer's biased exponent in the low bits."""


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_VECTOR = _VectorType("float32x16")


def _define_intrinsic(result_type: Any, *parameter_types: Any) -> Callable[[Callable], Any]:
    """Decorate a function that emits IR. A parameter type of None is a C-contiguous float32 array, as a pointer."""

    def build_intrinsic(emit: Callable) -> Any:
        def generate_code(context: Any, builder: Any, call: Any, values: list[Any]) -> Any:
            operands = [
                context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
                for kind, value in zip(call.args, values, strict=True)
            ]
            return emit(builder, *operands)

        def resolve_types(_: Any, *actual_types: Any) -> tuple[Any, Callable]:
            pairs = zip(parameter_types, actual_types, strict=True)
            return result_type(*(actual if declared is None else declared for declared, actual in pairs)), generate_code

        resolve_types.__name__ = emit.__name__
        resolve_types.__signature__ = signature(emit)  # type: ignore[attr-defined]
        return intrinsic(resolve_types)

    return build_intrinsic


def _call_llvm(builder: Any, name: str, result_type: Any, *operands: Any) -> Any:
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, operands, fastmath=("reassoc",) if "reduce" in name else ())


def _get_address(builder: Any, array: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(array, [offset]), _FLOATS.as_pointer())


@_define_intrinsic(_VECTOR, None, types.int64)
def load_vector(builder: Any, array: Any, offset: Any) -> Any:
    """`offset` counts elements of the flattened array. Bounds are not checked."""
    return builder.load(_get_address(builder, array, offset), align=4)


@_define_intrinsic(types.void, None, types.int64, _VECTOR)
def store_vector(builder: Any, array: Any, offset: Any, vector: Any) -> None:
    builder.store(vector, _get_address(builder, array, offset), align=4)


@_define_intrinsic(_VECTOR, types.float32)
def broadcast_scalar(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(_FLOATS(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, _INTEGERS(None))


@_define_intrinsic(_VECTOR, _VECTOR, _VECTOR)
def add_vectors(builder: Any, left: Any, right: Any) -> Any:
    return builder.fadd(left, right)


@_define_intrinsic(_VECTOR, _VECTOR, _VECTOR)
def multiply_vectors(builder: Any, left: Any, right: Any) -> Any:
    return builder.fmul(left, right)


@_define_intrinsic(_VECTOR, _VECTOR, _VECTOR, _VECTOR)
def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return _call_llvm(builder, "fmuladd", _FLOATS, left, right, addend)


@_define_intrinsic(_VECTOR, _VECTOR, _VECTOR)
def select_maximum(builder: Any, left: Any, right: Any) -> Any:
    """A lane that is NaN in either vector gets the value of `right`."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@_define_intrinsic(_VECTOR, _VECTOR, _VECTOR)
def select_minimum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


@_define_intrinsic(_VECTOR, _VECTOR)
def compute_square_roots(builder: Any, vector: Any) -> Any:
    return _call_llvm(builder, "sqrt", _FLOATS, vector)


@_define_intrinsic(types.float32, _VECTOR)
def reduce_sum(builder: Any, vector: Any) -> Any:
    return _call_llvm(builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(0), vector)


@_define_intrinsic(types.float32, _VECTOR)
def reduce_maximum(builder: Any, vector: Any) -> Any:
    return _call_llvm(builder, "vector.reduce.fmax", ir.FloatType(), vector)


@_define_intrinsic(types.int64, _VECTOR, _VECTOR)
def mask_not_below(builder: Any, vector: Any, threshold: Any) -> Any:
    """Return a bit mask of the lanes that reach `threshold` or are NaN."""
    bits = builder.bitcast(builder.fcmp_unordered(">=", vector, threshold), ir.IntType(LANES))
    return builder.zext(bits, ir.IntType(64))


@_define_intrinsic(_VECTOR, _VECTOR, _VECTOR)
def add_exponentials(builder: Any, total: Any, exponents: Any) -> Any:
    """Return `total` + exp(`exponents`), for exponents up to 88. Those below -80 count as -80."""
    lowest, bias = _FLOATS([-80.0] * LANES), _FLOATS([_ROUNDING_BIAS] * LANES)
    clipped = builder.select(builder.fcmp_ordered(">", lowest, exponents), lowest, exponents)
    powers = builder.fmul(clipped, _FLOATS([math.log2(math.e)] * LANES))
    rounded = builder.fadd(powers, bias)
    fraction = builder.fsub(powers, builder.fsub(rounded, bias))
    polynomial, *coefficients = (_FLOATS([value] * LANES) for value in _EXP2_COEFFICIENTS)
    for coefficient in coefficients:
        polynomial = _call_llvm(builder, "fmuladd", _FLOATS, polynomial, fraction, coefficient)
    scale = builder.bitcast(builder.shl(builder.bitcast(rounded, _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS)
    return _call_llvm(builder, "fmuladd", _FLOATS, polynomial, scale, total)


@_define_intrinsic(_VECTOR, _VECTOR, _VECTOR)
def add_approximate_logarithms(builder: Any, total: Any, values: Any) -> Any:
    """Return `total` + ln(`values`) to within 0.06, from the bit pattern of non-negative `values`. ln 0 is -88."""
    bits = builder.sub(builder.bitcast(values, _INTEGERS), _INTEGERS([127 << 23] * LANES))
    scale = _FLOATS([math.log(2) / 2**23] * LANES)
    return _call_llvm(builder, "fmuladd", _FLOATS, builder.sitofp(bits, _FLOATS), scale, total)


@compile_helper
def fill_range(values: np.ndarray, start: int, stop: int, value: float) -> None:
    for position in range(start, stop):
        values[position] = value


@compile_helper
def compute_log_sum_exp(values: np.ndarray, start: int, stop: int) -> float:
    """`stop` - `start` is a multiple of `LANES`, and padding is -inf. NaN or +inf among the values gives NaN."""
    maxima = broadcast_scalar(-3e38)
    for offset in range(start, stop, LANES):
        maxima = select_maximum(load_vector(values, offset), maxima)
    maximum = reduce_maximum(maxima)
    shift, totals = broadcast_scalar(-maximum), broadcast_scalar(0)
    for offset in range(start, stop, LANES):
        totals = add_exponentials(totals, add_vectors(load_vector(values, offset), shift))
    return maximum + math.log(np.float64(reduce_sum(totals)))
