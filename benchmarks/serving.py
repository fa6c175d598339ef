"""Requests a second, latency and memory of drip serve, beside a bare FastAPI endpoint around implicit's recommend.

    python benchmarks/serving.py MODEL DATA [--requests 100000] [--workers 1]

DATA is the log that MODEL was fitted on. wrk, on the same cores, holds 32 connections to a loopback port and requests
20 items for users drawn at random. No response is cached. Needs Linux and wrk.
"""

import argparse
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

CONNECTIONS, K = 32, 20
WRK_SCRIPT = """
local requests, sent, limit = {}, 0, 0
function init(args)
  for body in io.lines(args[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
  limit = tonumber(args[2])
end
function request()
  sent = sent + 1
  if sent == limit then print("complete"); io.flush(); wrk.thread:stop() end
  return requests[sent % #requests + 1]
end
function done(summary, latency)
  local failed = 0
  for _, count in pairs(summary.errors) do failed = failed + count end
  print(summary.requests, summary.duration, latency:percentile(50), latency:percentile(99), failed)
end
"""


class Run(NamedTuple):
    requests: int
    rate: float
    median_ms: float
    p99_ms: float
    cpu_ms: float
    failed: int
    megabytes: float


def create_peer_app():
    """It does less than drip: one table of users, no new history, and no rule about domains."""
    from fastapi import FastAPI
    from pydantic import BaseModel

    als, matrix, rows, items = pickle.loads(Path(os.environ["PEER_FILE"]).read_bytes())

    class Query(BaseModel):
        user: str
        k: int

    def recommend_sync(query: Query) -> dict:
        row = rows[query.user]
        columns, scores = als.recommend(row, matrix[row], N=query.k)
        return {"items": [{**items[c], "score": s} for c, s in zip(columns.tolist(), scores.tolist(), strict=True)]}

    async def recommend_async(query: Query) -> dict:
        return recommend_sync(query)

    app = FastAPI()
    app.post("/v1/recommend")(recommend_async if os.environ["PEER_STYLE"] == "async" else recommend_sync)
    return app


def write_inputs(data: str, directory: Path, count: int) -> None:
    """Write the peer's model, the request bodies and the wrk script."""
    import numpy as np
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix
    from threadpoolctl import threadpool_limits

    import driprec

    log = driprec.read_interactions(data)
    matrix, items = csr_matrix(log.histories.matrix), log.catalog.to_frame().to_dicts()
    with threadpool_limits(1, "blas"):
        als = AlternatingLeastSquares(64, iterations=2, random_state=0)  # more would not change its speed of serving
        als.fit(matrix, show_progress=False)
    rows = {user: row for row, user in enumerate(log.users)}
    (directory / "peer").write_bytes(pickle.dumps((als, matrix, rows, items)))

    random = np.random.default_rng(0)
    plain = [{"user": user, "k": K} for user in log.users.gather(random.integers(len(rows), size=count))]
    clicks = random.choice(matrix.indices, (count, 3))
    with_history = [
        {**body, "history": [items[c] for c in indices]} for body, indices in zip(plain, clicks, strict=True)
    ]
    for name, bodies in (("plain", plain), ("history", with_history)):
        (directory / name).write_text("\n".join(map(json.dumps, bodies)))
    (directory / "script.lua").write_text(WRK_SCRIPT)


@contextmanager
def run_server(command: list[str], workers: int, environment: dict[str, str]) -> Iterator[tuple[int, str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", str(workers)]
    inherited = {name: value for name, value in os.environ.items() if name != "DRIP_API_KEY"}
    with subprocess.Popen([sys.executable, *command, *options], env=inherited | environment) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            while not is_responding(f"{url}/openapi.json"):
                if server.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(0.2)
            time.sleep(3 * (workers - 1))  # only the first worker is known to be ready
            yield server.pid, f"{url}/v1/recommend"
        finally:
            server.terminate()


def is_responding(url: str) -> bool:
    with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=60):
        return True
    return False


def read_usage(pid: int) -> tuple[float, float]:
    """Return the CPU seconds and resident megabytes of a process and its children."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    stats = [Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split() for process in (pid, *children)]
    ticks, pages = sum(int(stat[11]) + int(stat[12]) for stat in stats), sum(int(stat[21]) for stat in stats)
    return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure_load(server: tuple[int, str], bodies: Path, count: int) -> Run:
    pid, url = server
    options = ["-t1", f"-c{CONNECTIONS}", "-d600s", "--timeout=10s", "-s", str(bodies.with_name("script.lua"))]
    before = read_usage(pid)[0]
    with subprocess.Popen(["wrk", *options, url, str(bodies), str(count)], stdout=subprocess.PIPE, text=True) as wrk:
        for line in wrk.stdout:
            if line == "complete\n":
                wrk.send_signal(signal.SIGINT)  # wrk has no request limit
    request_count, microseconds, median, p99, failed = map(int, line.split())
    seconds, megabytes = read_usage(pid)
    cpu_ms = 1000 * (seconds - before) / request_count
    return Run(request_count, 1e6 * request_count / microseconds, median / 1000, p99 / 1000, cpu_ms, failed, megabytes)


def warm_up_and_measure(server: tuple[int, str], bodies: Path, count: int) -> tuple[Run, Run]:
    return measure_load(server, bodies, max(1000, count // 10)), measure_load(server, bodies, count)


def print_row(name: str, workers: int, warm_up: Run, run: Run) -> None:
    print(
        f"| {name} | {workers} | {run.requests:,} | {run.failed} | {run.rate:,.0f} | {run.median_ms:.1f} "
        f"| {run.p99_ms:.1f} | {run.cpu_ms:.2f} | {warm_up.megabytes:,.0f} → {run.megabytes:,.0f} |",
        flush=True,
    )


def measure_best_peer(directory: Path, workers: int, count: int) -> tuple[str, Run, Run]:
    command = ["-m", "uvicorn", "serving:create_peer_app", "--factory", "--app-dir", str(Path(__file__).parent)]
    runs = []
    # A thread pool with multithreaded BLAS only oversubscribes the cores, so it is not tried.
    for threads, style in ((1, "def"), (1, "async"), (len(os.sched_getaffinity(0)), "async")):
        environment = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        environment |= {"PEER_FILE": str(directory / "peer"), "PEER_STYLE": style}
        with run_server([*command, "--log-level", "warning"], workers, environment) as server:
            runs.append(
                (f"implicit ({style}, {threads} thread(s))", *warm_up_and_measure(server, directory / "plain", count))
            )
    return max(runs, key=lambda run: run[2].rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--requests", type=int, default=100_000, help="The other rows send a tenth of this.")
    parser.add_argument("--workers", type=int, nargs="+", default=[1])
    arguments = parser.parse_args()
    drip, short_count = ["-m", "driprec", "serve", arguments.model], arguments.requests // 10
    ratios = []
    with tempfile.TemporaryDirectory() as name:
        write_inputs(arguments.data, directory := Path(name), arguments.requests)
        print("| Server | Workers | Requests | Failed | A second | Median ms | p99 ms | CPU ms each | MB, warm → end |")
        print("|---|" + "---:|" * 8)
        for workers in arguments.workers:
            with run_server(drip, workers, {}) as server:
                warm_up, run = warm_up_and_measure(server, directory / "plain", arguments.requests)
                print_row("drip", workers, warm_up, run)
                print_row(
                    "drip, with 3 new rows", workers, *warm_up_and_measure(server, directory / "history", short_count)
                )
            label, warm_up, peer = measure_best_peer(directory, workers, short_count)
            print_row(label, workers, warm_up, peer)
            ratios.append(f"{run.rate / peer.rate:.1f} times the peer's rate with {workers} worker(s)")
    print(f"\ndrip has {', and '.join(ratios)}.")


if __name__ == "__main__":
    main()
