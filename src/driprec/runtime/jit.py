"""Numba compilation: one signature for each kernel, taken from its annotations, compiled on first use and cached.

@compile_kernel
def sum_rows(matrix: Float32Matrix, out: Output[Float32Vector]) -> None: ...
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from hashlib import sha256
from inspect import get_annotations
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import numba
import numpy as np
from numba.extending import register_jitable

BoolVector = Annotated[np.ndarray, np.bool_, 1]
BoolMatrix = Annotated[np.ndarray, np.bool_, 2]
Int32Vector = Annotated[np.ndarray, np.int32, 1]
Int32Matrix = Annotated[np.ndarray, np.int32, 2]
Int64Vector = Annotated[np.ndarray, np.int64, 1]
Int64Matrix = Annotated[np.ndarray, np.int64, 2]
Float32Vector = Annotated[np.ndarray, np.float32, 1]
Float32Matrix = Annotated[np.ndarray, np.float32, 2]
Float32Tensor = Annotated[np.ndarray, np.float32, 3]
Float64Vector = Annotated[np.ndarray, np.float64, 1]
Float64Matrix = Annotated[np.ndarray, np.float64, 2]
type Output[Array] = Array
"""Marks an array that the kernel writes. It must already have the annotated dtype and be C-contiguous."""

_SCALAR_TYPES = {int: numba.int64, float: numba.float64, bool: numba.boolean}
_loaders: list[Callable[[], Any]] = []


def compile_kernel[**Parameters, Result](
    function: Callable[Parameters, Result], reassociate: bool = False
) -> Callable[Parameters, Result]:
    """Decorate a function that Python calls, with positional arguments. It runs without the GIL.

    Parameters are annotated with int, float, bool, an array alias of this module, or a NamedTuple of these. Input
    arrays are converted to the annotated dtype and to C order, so no argument can cause a second compilation.
    """
    numba_types, converters = zip(*map(_parse_annotation, _get_parameter_annotations(function)), strict=True)
    fastmath = {"reassoc", "contract"} if reassociate else False
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    load_kernel = cache(lambda: dispatcher.compile(numba_types))
    _loaders.append(load_kernel)

    @wraps(function)
    def call_kernel(*arguments: Any) -> Result:
        return load_kernel()(*[convert(value) for convert, value in zip(converters, arguments, strict=True)])

    # Numba names a cache entry by `__qualname__`, and invalidates it only when the kernel's own file changes.
    function.__qualname__ += f"_{_hash_shared_sources()}"
    with suppress(RuntimeError):  # no writable cache directory: compile once in each process
        dispatcher.enable_caching()
    return call_kernel  # type: ignore[return-value]


def compile_reassociating_kernel[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """`compile_kernel`, but LLVM may reorder and fuse float operations, in helpers too, to vectorise reductions."""
    return compile_kernel(function, reassociate=True)


def compile_helper[Function: Callable](function: Function) -> Function:
    """Decorate a function that kernels call. It cannot allocate or return arrays, which saves reference counting.

    Define it in the calling kernel's file or in `driprec.runtime.kernels`, so that a change invalidates the cache.
    """
    return register_jitable(_nrt=False, forceinline=True, error_model="numpy", no_cfunc_wrapper=True)(function)


def warm_up_kernels() -> None:
    """Compile, or load from the cache, the kernels of all imported modules."""
    for load_kernel in _loaders:
        load_kernel()


@cache
def _hash_shared_sources() -> str:
    paths = [Path(__file__), *sorted(Path(__file__).with_name("kernels").glob("*.py"))]
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def _get_parameter_annotations(owner: Any) -> list[Any]:
    return [annotation for name, annotation in get_annotations(owner).items() if name != "return"]


def _parse_annotation(annotation: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return the Numba type of a parameter, and the function that converts an argument to that type."""
    if annotation in _SCALAR_TYPES:
        return _SCALAR_TYPES[annotation], annotation
    if hasattr(annotation, "_fields"):
        numba_types, converters = zip(*map(_parse_annotation, _get_parameter_annotations(annotation)), strict=True)
        return (
            numba.types.BaseTuple.from_types(numba_types, annotation),
            lambda fields: tuple([convert(value) for convert, value in zip(converters, fields, strict=True)]),
        )
    is_output = get_origin(annotation) is Output
    _, scalar_type, ndim = get_args(get_args(annotation)[0] if is_output else annotation)
    dtype = np.dtype(scalar_type)

    def convert_array(value: np.ndarray) -> np.ndarray:
        array = np.ascontiguousarray(value, dtype)
        if array.ndim != ndim or (is_output and not (value.dtype == dtype and value.flags.carray)):
            expected = f"{'writable C-contiguous ' * is_output}{ndim}-dimensional {dtype} array"
            raise TypeError(f"Expected a {expected}, got shape {value.shape} and dtype {value.dtype}.")
        return array

    return numba.types.Array(numba.from_dtype(dtype), ndim, "C", readonly=not is_output), convert_array
