import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from driprec.runtime.jit import Float32Vector, Int64Vector, Output, compile_kernel
from driprec.runtime.threads import get_thread_count

KERNEL_MODULE = """
from driprec.runtime.jit import compile_kernel

@compile_kernel
def add_one(value: int) -> int:
    return value + 1
"""
CLIENT_SCRIPT = """
from numba.core.event import install_recorder
from driprec.runtime.jit import warm_up_kernels
from kernel_module import add_one

with install_recorder("numba:compile") as warm_up:
    warm_up_kernels()
with install_recorder("numba:compile") as call:
    print(add_one(1), bool(warm_up.buffer), bool(call.buffer))
"""


@compile_kernel
def gather_values(values: Float32Vector, indices: Int64Vector, out: Output[Float32Vector]) -> None:
    for position in range(len(indices)):
        out[position] = values[indices[position]]


def test_kernel_converts_inputs_of_other_dtypes_and_layouts():
    indices, out = np.array([2, 0], np.int32), np.zeros(2, np.float32)
    indices.flags.writeable = False
    gather_values(np.arange(6.0)[::2], indices, out)
    assert out.tolist() == [4, 0]


@pytest.mark.parametrize(
    "out",
    [np.zeros(2), np.zeros(4, np.float32)[::2], np.zeros((2, 1), np.float32), np.frombuffer(bytes(8), np.float32)],
)
def test_kernel_rejects_output_that_needs_conversion(out):
    with pytest.raises(TypeError, match="writable C-contiguous 1-dimensional float32"):
        gather_values(np.zeros(2), np.arange(2), out)


def test_kernel_writes_to_an_unpickled_array():
    out = pickle.loads(pickle.dumps(np.zeros(1, np.float32))).copy()  # its dtype is an equal but distinct object
    gather_values(np.array([3.0]), np.arange(1), out)
    assert out.tolist() == [3]


def test_warm_up_compiles_unless_a_writable_cache_has_the_kernel(tmp_path):
    (tmp_path / "kernel_module.py").write_text(KERNEL_MODULE)
    blocker = tmp_path / "__pycache__"
    blocker.touch()  # a regular file cannot contain directories, even for root
    environment = os.environ | {"HOME": str(blocker), "XDG_CACHE_HOME": str(blocker), "NUMBA_CACHE_DIR": ""}

    def run_client():
        command = [sys.executable, "-c", CLIENT_SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    assert run_client() == "2 True False"
    environment["NUMBA_CACHE_DIR"] = str(tmp_path / "cache")
    assert [run_client(), run_client()] == ["2 True False", "2 False False"]


@pytest.mark.parametrize(
    ("value", "limit"), [("1", 1), ("1,4", 1), ("9999", 9999), ("0", 9999), ("", 9999), ("x", 9999)]
)
def test_thread_count_respects_omp_num_threads(value, limit, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_thread_count() == min(limit, os.process_cpu_count())
