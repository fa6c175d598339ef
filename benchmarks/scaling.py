"""Seconds and peak memory of each command, as the log grows.

    python benchmarks/scaling.py [LOG ...] [--sizes 3M 30M 100-domains] [--events 100000000] [--keep DIR]

Each command has a process of its own, and its time includes starting Python and loading the model.
"""

import argparse
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from serving import is_responding
from timing import DRIP, run_in_new_process, time_call, time_command

_SHAPE = {"n_domains": 10, "n_clusters": 50, "history": 6.1}
SIZES = {
    "3M": _SHAPE | {"n_users": 300_000, "n_items": 100_000},
    "30M": _SHAPE | {"n_users": 3_000_000, "n_items": 1_000_000},
    "100-domains": _SHAPE | {"n_users": 300_000, "n_items": 100_000, "n_domains": 100},
}
USERS = (5000, 50_000)


def write_platform(shape: dict, path: Path) -> None:
    from driprec.datasets.synthetic import generate_platform

    generate_platform(**shape).events.drop("event").write_csv(path)


def write_repeats(n_events: int, path: Path) -> None:
    """Ten passes over the same pairs, each in a new order and at new times."""
    import numpy as np
    import polars as pl

    rng, n_pairs = np.random.default_rng(0), n_events // 10
    items = (rng.random(n_pairs) ** 2 * (n_pairs // 20)).astype(int)
    pairs = pl.DataFrame({"user": rng.integers(n_pairs // 10, size=n_pairs), "item": items, "domain": items % 10})
    with path.open("wb") as file:
        for number in range(10):
            events = pairs[rng.permutation(n_pairs)]
            events = events.with_columns(timestamp=rng.integers(1_700_000_000, 1_730_000_000, n_pairs))
            events.write_csv(file, include_header=number == 0)


def write_user_files(log_file: Path, directory: Path) -> tuple[str, str, int, str | None]:
    """Write the lists of users. Return a description, a domain, the number of overlapping users and the last day."""
    import driprec
    from driprec.data.activity import format_day

    log = driprec.read_interactions(log_file)
    for count in USERS:
        log.users.sample(count, seed=0).to_frame().write_csv(directory / f"{count}.csv")
    description, last_day = repr(log).partition(", domains")[0][4:], log.activity and format_day(log.activity.end - 1)
    return description, log.catalog.domains[0], len(log.histories.find_overlapping_users()), last_day


def load_and_save(path: Path) -> tuple[float, float]:
    import driprec

    load = driprec.load
    model, seconds = time_call(load, path)
    return seconds, time_call(model.save, path)[1]


def start_server(model: Path) -> tuple[float, float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start_time = time.perf_counter()
    server = subprocess.Popen([DRIP, "serve", model, "--port", str(port)], stderr=subprocess.DEVNULL)
    while not is_responding(f"http://127.0.0.1:{port}/openapi.json"):
        if server.poll() is not None:
            raise SystemExit("The server did not start.")
        time.sleep(0.05)
    seconds = time.perf_counter() - start_time
    server.terminate()
    return seconds, os.wait4(server.pid, 0)[2].ru_maxrss / 1024


def measure_commands(name: str, log: Path, directory: Path, held_out_counts: list[int], effort: str) -> None:
    def print_row(job: str, seconds: float, megabytes: float | None = None) -> None:
        print(f"| {job} | {seconds:.1f} | {f'{megabytes:,.0f}' if megabytes else ''} |", flush=True)

    description, domain, n_overlapping, last_day = run_in_new_process(write_user_files, log, directory)
    print(f"\n| {name}: {description} | Seconds | Peak MB |\n|---|--:|--:|")
    model, output = directory / f"{name}.drip", directory / "out.parquet"
    model.unlink(missing_ok=True)
    print_row("inspect", *time_command(DRIP, "inspect", log))
    print_row("fit", *time_command(DRIP, "fit", log, "--effort", effort, "-o", model))
    for job, seconds in zip(("load", "save"), run_in_new_process(load_and_save, model), strict=True):
        print_row(f"{job} ({model.stat().st_size / 2**20:,.0f} MB)", seconds)
    print_row("audience, all users", *time_command(DRIP, "audience", model, "--domain", domain, "-o", output))
    if last_day:
        campaign = directory / "campaign.parquet"
        campaign.unlink(missing_ok=True)
        print_row("paths", *time_command(DRIP, "paths", log, "-o", output))
        print_row("plan, 10,000 a domain", *time_command(DRIP, "plan", model, "--budget", 10_000, "-o", campaign))
        # No message was sent, so the period is the log's last day.
        print_row("measure", *time_command(DRIP, "measure", campaign, log, "--since", last_day, "-o", output))
    print_row("serve, until it responds", *start_server(model))
    for count in USERS:
        print_row(
            f"recommend, {count:,}",
            *time_command(DRIP, "recommend", model, "--users", directory / f"{count}.csv", "-o", output),
        )
    for count in (count for count in held_out_counts if count < n_overlapping):
        with tempfile.TemporaryDirectory() as results:
            options = ["--method", "drip", "--effort", "fast", "--held-out", (count + 0.5) / n_overlapping]
            print_row(
                f"evaluate, fast, {count:,} held out", *time_command(DRIP, "evaluate", log, *options, "-o", results)
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--held-out", nargs="*", type=int, default=list(USERS))
    parser.add_argument("--effort", default="default", help="The effort of fit.")
    parser.add_argument(
        "--events", type=int, default=100_000_000, help="The rows of a log with repeated pairs; 0 skips it."
    )
    parser.add_argument("--keep", type=Path, help="A directory that keeps the generated logs and the models.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = arguments.keep or Path(temporary)
        for name in arguments.sizes:
            if not (log := directory / f"{name}.csv").exists():
                run_in_new_process(write_platform, SIZES[name], log)
            measure_commands(name, log, directory, arguments.held_out, arguments.effort)
        for log in arguments.logs:
            measure_commands(log.resolve().parent.name, log, directory, arguments.held_out, arguments.effort)
        if arguments.events:
            if not (log := directory / f"repeats-{arguments.events}.csv").exists():
                run_in_new_process(write_repeats, arguments.events, log)
            print(
                "\nReading {:,} events: {:.0f} s, {:,.0f} MB.".format(
                    arguments.events, *time_command(DRIP, "inspect", log)
                )
            )


if __name__ == "__main__":
    main()
