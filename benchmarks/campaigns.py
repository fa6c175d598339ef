"""Uplift on a public trial, the gain of a second wave, error rates and speed.

python benchmarks/campaigns.py hillstrom FILE    the MineThatData e-mail trial, as Parquet
python benchmarks/campaigns.py waves             plans by uplift and by propensity, on ten generated platforms
python benchmarks/campaigns.py errors            false findings and power in simulated campaigns
python benchmarks/campaigns.py scaling USERS...  paths, plan and measure with 10 domains (Linux)
"""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl

import driprec
from driprec.campaigns.measurement import compare_groups
from driprec.campaigns.paths import NEVER
from driprec.campaigns.statistics import ALPHA, compute_detectable_effect
from driprec.data.activity import DAY
from driprec.datasets.synthetic import generate_platform, generate_user_features, simulate_campaign

JULY, OCTOBER, JANUARY = 20_270, 20_362, 20_454  # days from 1970 to 2025-07-01, 2025-10-01 and 2026-01-01


def run_hillstrom(path: str) -> None:
    print("| Treatment | Random | By uplift | Splits that beat random | Seconds per fit |\n|---|" + "--:|" * 4)
    for arm in ("Womens E-Mail", "Mens E-Mail"):
        trial = pl.read_parquet(path).filter(pl.col("segment").is_in([arm, "No E-Mail"]))
        features = trial.drop("segment", "visit", "conversion", "spend")
        is_treated, visits = (trial["segment"] == arm).to_numpy(), trial["visit"].to_numpy()
        effects, better_count, start = [], 0, time.process_time()
        for seed in range(10):
            train, test = np.array_split(np.random.default_rng(seed).permutation(len(trial)), 2)
            model = driprec.fit_uplift(features[train], is_treated[train], visits[train])
            top = test[np.argsort(-model.predict(features[test]), kind="stable")[: round(0.3 * len(test))]]
            effects.append(100 * (visits[top[is_treated[top]]].mean() - visits[top[~is_treated[top]]].mean()))
            better_count += model.is_better_than_random
        average = 100 * (visits[is_treated].mean() - visits[~is_treated].mean())
        print(
            f"| {arm} | {average:.1f} | {np.mean(effects):.2f} ± {np.std(effects, ddof=1):.2f} | {better_count} | "
            f"{(time.process_time() - start) / 10:.1f} |"
        )


def run_waves() -> None:
    budgets, extra_adopters = {"games": 1500, "music": 1000}, []
    for seed in range(10):
        platform = generate_platform(n_users=20_000, n_items=480, history=4, seed=seed)
        events, users = platform.events, generate_user_features(platform.users["user"], seed)
        plan = fit_before(events, JULY).plan_campaign(budgets, explore=0.3, campaign=f"first {seed}")
        events = simulate_campaign(events, users, plan.table, JULY, OCTOBER - JULY, seed)
        uplift = driprec.fit_campaign_uplift(plan, events, "2025-07-01", "2025-10-01", user_features=users)
        model, row = fit_before(events, OCTOBER), []
        for keywords in ({}, {"uplift": uplift, "user_features": users}):
            plan = model.plan_campaign(budgets, campaign=f"second {seed}", **keywords)
            treated = simulate_campaign(events, users, plan.table, OCTOBER, JANUARY - OCTOBER, seed + 100)
            row.append(treated.n_unique(["user", "domain"]) - events.n_unique(["user", "domain"]))
        extra_adopters.append(row)
    print("| Second wave | True extra adopters | Range |\n|---|--:|--:|")
    for name, counts in zip(("By propensity", "By uplift"), np.array(extra_adopters).T, strict=True):
        print(f"| {name} | {counts.mean():.0f} | {counts.min()} to {counts.max()} |")


def fit_before(events: pl.DataFrame, day: int) -> driprec.Model:
    return driprec.fit(events.filter(pl.col("timestamp") < day * DAY), effort="fast", horizon="90d")


def run_errors(run_count: int = 1000, user_count: int = 6000) -> None:
    """Three domains, 20% control, and adoption rates that fall from 12% to 2% with the rank."""
    rng, indices, rates = np.random.default_rng(0), np.arange(user_count), np.linspace(0.12, 0.02, user_count)
    users = pl.DataFrame({"domain": (indices % 3).astype(str), "decile": indices * 10 // user_count + 1})
    attributes = [pl.Series("region", (indices % 5).astype(str))]
    effect = compute_detectable_effect(rates.mean(), user_count * 4 // 15, user_count // 15, ALPHA / 3)

    def simulate_verdicts(effect: float) -> list[pl.Series]:
        is_treated = rng.random(user_count) >= 0.2
        days = np.where(rng.random(user_count) < rates + effect * is_treated, 0, NEVER)
        members = users.with_columns(is_treated=is_treated, day=days)
        try:
            return [family["finding"] for family in compare_groups(members, members, attributes)]
        except driprec.DripError:  # the balance check fails by chance in 0.1% of runs
            return simulate_verdicts(effect)

    false_rates = np.mean([[each.count() > 0 for each in simulate_verdicts(0)] for _ in range(run_count)], axis=0)
    for name, rate in zip(("verdict", "finding in any domain", "finding in any subgroup"), false_rates, strict=True):
        print(f"False {name}: {rate:.1%}")
    power = np.mean([simulate_verdicts(effect or 0)[1].eq_missing("raised").mean() for _ in range(run_count)])
    print(f"Power at a domain's stated detectable effect: {power:.1%}")
    trials = ((rng.normal(size=(3000, 10)), rng.random(3000) < 0.8, rng.random(3000) < 0.1) for _ in range(200))
    rate = np.mean([driprec.fit_uplift(*trial).is_better_than_random for trial in trials])
    print(f"False 'better than random': {rate:.1%}")


def run_scaling(user_counts: list[str]) -> None:
    """The model is fitted on 10,000 users and then stores all of them. Each domain's budget is 5% of the users."""
    print("| Users | Rows | paths | plan | plan's MB | measure |\n|--:|" + "--:|" * 5)
    shape = {"n_domains": 10, "n_items": 800, "history": 4}
    fitted = fit_before(generate_platform(10_000, **shape).events, OCTOBER)
    for user_count in map(int, user_counts):
        events = generate_platform(user_count, **shape).events
        log = driprec.read_interactions(events)
        with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            path = Path(directory, "model.drip")
            histories = log.histories.truncate_at(OCTOBER * DAY, log.activity.find_tried(OCTOBER))
            assert log.catalog.to_frame().equals(fitted.state.catalog.to_frame())
            driprec.Model(replace(fitted.state, users=log.users, histories=histories)).save(path)
            table, plan_seconds, megabytes = pool.submit(time_plan, path, user_count // 20).result()
        paths_seconds = time_call(driprec.compute_adoption_paths, log)
        measure_seconds = time_call(driprec.measure, table, log, None, "2025-10-01")
        print(
            f"| {user_count:,} | {len(events):,} | {paths_seconds:.2f} | {plan_seconds:.2f} | {megabytes:,.0f} | "
            f"{measure_seconds:.2f} |",
            flush=True,
        )


def time_plan(path: Path, budget: int) -> tuple[pl.DataFrame, float, float]:
    """Return the campaign file, the seconds, and the peak memory beyond the loaded model and libraries."""
    model = driprec.load(path, "cpu")
    model.plan_campaign({"*": 1}, users=model.state.users[:100])
    baseline, start = read_megabytes("VmRSS"), time.perf_counter()
    table = model.plan_campaign({"*": budget}).table
    return table, time.perf_counter() - start, read_megabytes("VmHWM") - baseline


def read_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["hillstrom", "waves", "errors", "scaling"])
    parser.add_argument("inputs", nargs="*")
    arguments = parser.parse_args()
    if arguments.job == "scaling":
        run_scaling(arguments.inputs or ["100000", "1000000"])
    else:
        {"hillstrom": run_hillstrom, "waves": run_waves, "errors": run_errors}[arguments.job](*arguments.inputs)


if __name__ == "__main__":
    main()
