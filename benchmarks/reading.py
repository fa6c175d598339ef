"""Time and peak memory of reading a CSV into ids and the matrix, compared with pandas' read_csv and factorize.

    python benchmarks/reading.py [--rows 1000000 10000000] [--repeats 3]

Each run has its own process. Times exclude imports; peak memory includes them.
"""

import argparse
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from timing import run_in_new_process

CHUNK_ROWS = 1_000_000


def write_log(path: Path, rows: int) -> None:
    """Write shuffled rows: ten for each user, twenty for each item, in seven domains."""
    import numpy as np
    import polars as pl

    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, CHUNK_ROWS):
            size = min(CHUNK_ROWS, rows - start)
            items = (rng.random(size) ** 2 * (rows // 20)).astype(int)
            codes = pl.DataFrame({"user": rng.integers(rows // 10, size=size), "item": items, "domain": items % 7})
            named = codes.select(pl.format(name[0] + "{}", name).alias(name) for name in codes.columns)
            named.write_csv(file, include_header=start == 0)


def import_driprec_reader() -> Callable[[Path], object]:
    from driprec.io.interactions import read_interactions

    return read_interactions


def import_pandas_reader() -> Callable[[Path], object]:
    import pandas as pd

    return lambda path: [pd.factorize(values) for _, values in pd.read_csv(path, dtype=str).items()]


def measure_reader(load_reader: Callable[[], Callable[[Path], object]], path: Path) -> tuple[float, float, float]:
    read = load_reader()
    wall, cpu = time.perf_counter(), time.process_time()
    read(path)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - wall, time.process_time() - cpu, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--repeats", type=int, default=3, help="The median is reported.")
    arguments = parser.parse_args()
    seconds = {}
    print("| Rows | Reader | Seconds | CPU seconds | Peak MB |\n|---:|---|---:|---:|---:|")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "log.csv")
            run_in_new_process(write_log, path, rows)
            for name, reader in (("driprec", import_driprec_reader), ("pandas", import_pandas_reader)):
                runs = [run_in_new_process(measure_reader, reader, path) for _ in range(arguments.repeats)]
                seconds[name, rows], cpu, megabytes = map(statistics.median, zip(*runs, strict=True))
                print(f"| {rows:,} | {name} | {seconds[name, rows]:.2f} | {cpu:.2f} | {megabytes:,.0f} |", flush=True)
    smallest, largest = min(arguments.rows), max(arguments.rows)
    scaling = seconds["driprec", largest] / seconds["driprec", smallest]
    speedup = seconds["pandas", largest] / seconds["driprec", largest]
    print(f"\n{largest / smallest:g} times the rows take {scaling:.1f} times as long.")
    print(f"At {largest:,} rows pandas takes {speedup:.1f} times as long.")


if __name__ == "__main__":
    main()
