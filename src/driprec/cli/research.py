"""Commands that compare and tune methods, and build the paper's data."""

import glob
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from typer import Argument, Exit, Option

import driprec
from driprec.cli.options import (
    ConfigFile,
    Data,
    Device,
    Effort,
    HeldOut,
    Items,
    Ray,
    SplitFile,
    TextColumn,
    TextEncoder,
    UserFeatures,
    Vectors,
    check_table_output,
    reads_log,
)
from driprec.cli.output import CommandResult, export_rows, format_table, print_result
from driprec.errors import ParameterError, TrainingError
from driprec.io.options import LogOptions

if TYPE_CHECKING:
    from driprec.evaluation.results import Evaluation

_METHOD_HELP = "A method or a group of methods; repeatable. drip evaluate --list-methods prints them."


def _print_methods(is_requested: bool) -> None:
    if is_requested:
        from driprec.models.config import describe_method
        from driprec.models.registry import get_registry

        entries = get_registry().items()
        methods = [
            {"method": name, "groups": each.groups, "description": describe_method(each)} for name, each in entries
        ]
        rows = [(name, " ".join(groups), description) for name, groups, description in map(dict.values, methods)]
        print_result(CommandResult({"methods": methods}, format_table(list(methods[0]), rows)))
        raise Exit


def _parse_lists(values: list[str]) -> dict[str, str]:
    """Parse NAME=FILE or FILE. An existing path, such as date=2025/lists.csv, is a FILE."""
    from driprec.evaluation.api import DEFAULT_LISTS_NAME

    sources = {}
    for value in values:
        match = None if glob.glob(value) else re.fullmatch(r"([\w.-]+)=(.+)", value)  # noqa: PTH207
        name, source = match.groups() if match else (DEFAULT_LISTS_NAME, value)
        if name in sources:
            raise ParameterError(f"`lists` has the name {name!r} twice. Give each as NAME=FILE.", "lists", value)
        sources[name] = source
    return sources


@reads_log
def evaluate(
    data: Data,
    method: Annotated[list[str] | None, Option(metavar="NAME", help=_METHOD_HELP)] = None,
    split: SplitFile = None,
    held_out: HeldOut = None,
    part: Annotated[str, Option(help="The users to score: test or validation.")] = "test",
    split_at: Annotated[
        list[str] | None, Option(metavar="DATE", help="Backtest at this date. Several are pooled.")
    ] = None,
    horizon: Annotated[str | None, Option(help="The period that a backtest scores, such as 365d.")] = None,
    lists: Annotated[
        list[str] | None, Option(metavar="[NAME=]FILE", help="Also score these lists: user, domain, item, rank.")
    ] = None,
    launch: Annotated[
        str | None, Option(metavar="DOMAIN", help="Remove this domain's rows, and score lists in it.")
    ] = None,
    launch_users: Annotated[
        int, Option(metavar="N", help="With --launch, how many of its users stay in training.")
    ] = 0,
    items: Items = None,
    text_column: TextColumn = None,
    text_encoder: TextEncoder = None,
    vectors: Vectors = None,
    user_features: UserFeatures = None,
    seeds: Annotated[int, Option(help="How many times to train each method.")] = 1,
    effort: Effort = "default",
    config: ConfigFile = None,
    device: Device = "auto",
    ray: Ray = None,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="For the results.")] = Path("drip-results"),
    list_methods: Annotated[
        bool, Option("--list-methods", callback=_print_methods, is_eager=True, help="Print the methods and exit.")
    ] = False,
    **reading: Unpack[LogOptions],
) -> CommandResult:
    """Compare methods on held-out users, and write results.csv and report.html."""
    evaluation = driprec.evaluate(
        data,
        method,
        split=split,
        held_out=held_out,
        part=part,
        split_at=split_at or None,
        horizon=horizon,
        lists=_parse_lists(lists or []),
        launch=launch,
        launch_users=launch_users,
        items=items,
        text_column=text_column,
        text_encoder=text_encoder,
        vectors=vectors,
        user_features=user_features,
        seeds=seeds,
        effort=effort,
        config=config,
        device=device,
        ray=ray,
        output=output,
        **reading,
    )
    failures = "\n".join(f"{name} failed. {reason}" for name, reason in evaluation.failures.items())
    return CommandResult(
        {"output": output} | evaluation.to_dict(),
        _format_evaluation(evaluation),
        f"Wrote {output / 'results.csv'} and {output / 'report.html'}.",
        TrainingError(failures, "method") if failures else None,
    )


def _format_evaluation(evaluation: Evaluation) -> str:
    from driprec.evaluation.tables import build_domain_summary, describe_marks

    tables = [*(table for table in evaluation.tables if not table.is_single_domain), build_domain_summary(evaluation)]
    sections = [
        "\n".join(evaluation.notes),
        *(f"{table.title}\n{format_table(table.header, table.rows, numbers_as_text=True)}" for table in tables),
        "\n".join(describe_marks(tables)),
        evaluation.summary,
    ]
    return "\n\n".join(filter(None, sections))


@reads_log
def tune(
    data: Data,
    method: Annotated[list[str], Option(metavar="NAME", help=_METHOD_HELP)],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE.toml", help="For --config.")],
    trials: Annotated[int | None, Option(help="Fits of each method, its defaults included (10).")] = None,
    sweep: Annotated[list[str] | None, Option(metavar="SETTING", help="Try each of its values, and plot them.")] = None,
    split: SplitFile = None,
    held_out: HeldOut = None,
    effort: Effort = "default",
    config: ConfigFile = None,
    device: Device = "auto",
    ray: Ray = None,
    **reading: Unpack[LogOptions],
) -> CommandResult:
    """Search a method's settings on validation users."""
    tuned = driprec.tune(
        data,
        method,
        trials=trials,
        sweep=sweep or (),
        split=split,
        held_out=held_out,
        effort=effort,
        config=config,
        device=device,
        ray=ray,
        output=output,
        **reading,
    )
    methods: list[dict[str, Any]] = [
        {"method": name}
        | {key: record.get(key) for key in ("trials", "validation_ndcg")}
        | {"settings": tuned.tables.get(name, {})}
        for name, record in tuned.tuned_on.items()
    ]
    rows = [
        (*figures, " ".join(f"{key}={value}" for key, value in settings.items()))
        for *figures, settings in map(dict.values, methods)
    ]
    plot = output.with_suffix(".sweep.svg") if sweep else None
    return CommandResult(
        {"output": output, "plot": plot, "methods": methods},
        format_table(["method", "trials", "validation NDCG@20", "changed from the defaults"], rows),
        f"Wrote {output}" + (f" and {plot}." if plot else "."),
    )


def amazon(
    platform: Annotated[str, Argument(help="p1 or p2.")],
    output: Annotated[Path, Option("-o", "--output", help="A .csv or .parquet file.")],
    origin: Annotated[str | None, Option("--from", metavar="DIR", help="A directory or URL with the files.")] = None,
) -> CommandResult:
    """Build one of the paper's two platforms from the Amazon ratings of 2014."""
    from driprec.datasets.amazon import PUBLISHER_URL, build_platform, compare_with_paper

    check_table_output(output)
    rows, files = build_platform(platform, origin or PUBLISHER_URL)
    check_table_output(output, [file for file in files if file.exists()])
    counts = compare_with_paper(platform, rows)
    domains = counts.rename(lambda name: name.replace(" (paper)", "_in_paper")).to_dicts()
    result = export_rows([rows], output, fields={"domains": domains})
    return replace(result, stdout=format_table(counts.columns, counts.rows()))
