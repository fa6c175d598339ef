"""drip demo: lists, an evaluation and a two-wave campaign on generated data."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import driprec
from driprec.cli.output import CommandResult, format_table, print_stdout
from driprec.errors import FileError
from driprec.io.files import make_directory, write_text

if TYPE_CHECKING:
    import polars as pl

_MARKER = ".drip-demo"
_FILES = ("events.csv", "items.csv", "model.drip", "results", "campaign")
_BUDGETS = {"games": 1500, "music": 1000}
# Each wave's first day, the day after its last, and the month with which its model's log ends.
_WAVES = (("2025-07-01", "2025-10-01", "june"), ("2025-10-01", "2026-01-01", "september"))


def demo(
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The output directory.")] = Path("drip-demo"),
) -> CommandResult:
    """Generate a platform, fit and evaluate a model, show some lists, and run a campaign in two waves."""
    import polars as pl

    from driprec.datasets.synthetic import generate_platform
    from driprec.io.writer import write_table

    events, items, model_file, results, campaign = files = [output / name for name in _FILES]
    if not (output / _MARKER).exists() and (existing_files := [file for file in files if file.exists()]):
        raise FileError(f"{existing_files[0]} is not from a demo, and would be replaced. Choose another `output`.")
    make_directory(campaign)
    write_text(output / _MARKER, "The next demo may replace the files here.\n")
    platform = generate_platform()
    _write_events(platform.events, events)
    write_table(platform.items.join(platform.events, ["domain", "item"], "semi").drop("cluster"), items)
    log = driprec.read_interactions(events)
    print_stdout(
        f"This data is generated: {len(log.users):,} synthetic users, whose preferences carry over between "
        f"{', '.join(log.catalog.domains)}.\n"
        "Its figures show that the preferences are learned, not what real data will give.\n"
    )
    model = driprec.fit(log, items=items)
    model.save(model_file)
    evaluation = driprec.evaluate(log, ["drip", "als", "popularity"], output=results)
    table = evaluation.tables[0]
    print_stdout(f"{table.title}\n{format_table(table.header, table.rows[:-1], numbers_as_text=True)}")

    histories = platform.events.join(platform.items, ["domain", "item"]).unique(["user", "title"], maintain_order=True)
    single_domain_rows = histories.filter(pl.col("domain").n_unique().over("user") == 1, pl.len().over("user") == 5)
    for user in single_domain_rows["user"].unique().sort()[:3]:
        history, offers = histories.filter(user=user)["title"].sort(), model.recommend([user], k=5)["title"]
        print_stdout("\n" + format_table([f"{user} has had", "and is offered"], zip(history, offers, strict=True)))
    _run_campaign(campaign)
    command = shlex.join(["drip", "serve", str(model_file), "--reports", str(output)])
    return CommandResult(
        {"output": output, "model": model_file, "command": command},
        f"\nThe report is {results / 'report.html'}, and the campaign's pages are in {campaign}.\n"
        f"To open the console on this model and these reports, run this and visit http://127.0.0.1:8000\n  {command}",
    )


def _run_campaign(directory: Path) -> None:
    """Plan by propensity, measure, learn the uplift, plan by it and measure again, on a larger platform."""
    import polars as pl

    from driprec.data.activity import DAY
    from driprec.datasets.synthetic import generate_platform, generate_user_features, simulate_campaign
    from driprec.io.timestamps import parse_day
    from driprec.io.writer import write_table

    platform = generate_platform(n_users=20_000, n_items=480, history=4, seed=1)
    events, users, uplift = platform.events, generate_user_features(platform.users["user"]), None
    write_table(users, directory / "users.csv")
    print_stdout(
        f"\nA campaign on {len(users):,} other generated users, where messages persuade only active mobile users."
    )
    for wave, (since, until, month) in enumerate(_WAVES, 1):
        start, stop = parse_day(since, "since"), parse_day(until, "until")
        past = events.filter(pl.col("timestamp") < start * DAY)
        log = driprec.read_interactions(past)
        if wave == 1:
            write_text(
                directory / "paths.html", driprec.compute_adoption_paths(log, items=platform.items).render_html()
            )
        model = driprec.fit(log, effort="fast", horizon="90d")
        model.save(directory / f"{month}.drip")
        _write_events(past, directory / f"{month}.csv")
        if uplift is None:
            plan = model.plan_campaign(_BUDGETS, explore=0.3)
        else:
            plan = model.plan_campaign(_BUDGETS, uplift=uplift, user_features=users)
        write_table(plan.table, directory / f"wave{wave}.csv")
        events = simulate_campaign(events, users, plan.table, start, stop - start, seed=wave)
        result = driprec.measure(plan, events, since=since, until=until, by="device", user_features=users)
        write_text(directory / f"wave{wave}.html", result.render_html())
        print_stdout(f"\nWave {wave}, planned by {'propensity' if uplift is None else 'uplift'}. {result.verdict}")
        if uplift is None:
            uplift = driprec.fit_campaign_uplift(plan, events, since, until, user_features=users)
            uplift.save(directory / "uplift.json")
            write_text(directory / "uplift.html", uplift.render_html())
            print_stdout(f"\n{uplift.summary}")
    _write_events(events, directory / "december.csv")


def _write_events(events: pl.DataFrame, path: Path) -> None:
    import polars as pl

    from driprec.io.writer import write_table

    write_table(events.with_columns(pl.from_epoch("timestamp").dt.to_string("%FT%TZ")), path)
