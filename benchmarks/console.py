"""How long the console takes to draw each screen and to plan, and what a plan does to the latency of lists.

    python benchmarks/console.py MODEL [--requests 20000]

Each screen is loaded in a new page. A plan has 5,000 messages for each domain. Needs Linux, Chromium and wrk.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

from playwright.sync_api import sync_playwright
from serving import WRK_SCRIPT, K, measure_load, run_server

import driprec

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
WAIT_UNTIL_DRAWN = """async () => {
  while (!document.querySelector("h1") || document.querySelector(".loading")) await new Promise(requestAnimationFrame);
  return performance.now();
}"""


def measure_screens(url: str, model: driprec.Model) -> None:
    source, target = model.domains[:2]
    views = {
        "Overview": "overview",
        "Opportunities": "opportunities",
        "One path": f"opportunities?{urlencode({'source': source, 'target': target})}",
        "Users": "users",
        "One user": f"users?{urlencode({'id': model.state.users[0]})}",
        "Reports": "reports",
        "Campaigns": "campaigns",
    }
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)
        for name, view in views.items():
            page = browser.new_page()
            page.goto(f"{url}/#/{view}")
            print(f"{name}: {page.evaluate(WAIT_UNTIL_DRAWN):,.0f} ms")
            page.close()


def time_plan(url: str, model: driprec.Model) -> float:
    body = json.dumps({"budgets": dict.fromkeys(model.domains, 5000)}).encode()
    start = time.perf_counter()
    with build_opener(ProxyHandler({})).open(Request(url, body, {"Content-Type": "application/json"})) as response:
        response.read()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=20_000)
    arguments = parser.parse_args()
    model = driprec.load(arguments.model, "cpu")
    command = ["-m", "driprec", "serve", arguments.model]
    with tempfile.TemporaryDirectory() as directory, run_server(command, 1, {}) as server:
        users = model.state.users.sample(arguments.requests, with_replacement=True, seed=0)
        bodies, url = Path(directory, "plain"), server[1].removesuffix("/v1/recommend")
        bodies.write_text("\n".join(json.dumps({"user": user, "k": K}) for user in users))
        bodies.with_name("script.lua").write_text(WRK_SCRIPT)
        measure_load(server, bodies, 1000)
        alone = measure_load(server, bodies, arguments.requests)
        measure_screens(url, model)
        first, *others = (time_plan(f"{url}/explorer/plan", model) for _ in range(4))
        print(f"Plan: {first:.1f} s at once after opening Campaigns, then {statistics.median(others):.1f} s")
        with ThreadPoolExecutor(1) as pool:
            load, plan_seconds = pool.submit(measure_load, server, bodies, arguments.requests), []
            while not load.done():
                plan_seconds.append(time_plan(f"{url}/explorer/plan", model))
        print(f"Plan under load: {statistics.median(plan_seconds):.1f} s")
        for name, run in (("Lists alone", alone), ("Lists during plans", load.result())):
            print(
                f"{name}: {run.rate:,.0f} a second, median {run.median_ms:.1f} ms, p99 {run.p99_ms:.1f} ms, "
                f"{run.failed} failed, {run.megabytes:,.0f} MB"
            )


if __name__ == "__main__":
    main()
