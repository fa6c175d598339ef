"""Ray's overhead: an export of all users in one single-threaded process, and on one and two single-core workers.

    python benchmarks/cluster.py MODEL

It starts the tests' cluster, whose nodes share this machine and a network namespace that has only loopback.
"""

import argparse
import os
import sys
from pathlib import Path

from timing import DRIP, time_call

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from ray_cluster import ADDRESS, start_cluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    model = parser.parse_args().model.resolve()
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Export | Seconds |\n|---|--:|")
    with start_cluster() as cluster:

        def time_export(name: str, output: str, *options: str) -> None:
            process, seconds = time_call(cluster.run, DRIP, "recommend", model, "-o", output, *options)
            if process.returncode:
                raise SystemExit(process.stderr)
            print(f"| {name} | {seconds:.1f} |", flush=True)

        time_export("One process", "local.parquet")
        time_export("Two workers", "two.parquet", "--ray", ADDRESS)
        cluster.kill_process_tree(cluster.worker)
        cluster.run("sleep", 10)  # until the head has marked the node dead
        time_export("One worker", "one.parquet", "--ray", ADDRESS)


if __name__ == "__main__":
    main()
