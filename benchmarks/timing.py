"""Measures time and memory for the other benchmarks. It imports nothing large, to keep child processes small."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

DRIP = Path(sys.executable).with_name("drip")


def time_call(function: Callable[..., Any], *arguments: object, **keywords: object) -> tuple[Any, float]:
    """Return the result and the elapsed seconds."""
    start_time = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start_time


def time_command(*arguments: object) -> tuple[float, float]:
    """Return the elapsed seconds and the peak megabytes."""
    start_time = time.perf_counter()
    child = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"Command failed with wait status {status}: {arguments}")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024


def run_in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
