"""The commands of the campaign loop: paths, audience, plan, measure and uplift."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from typer import Argument, Option

import driprec
from driprec.cli.options import (
    AsOf,
    Data,
    Device,
    Domain,
    Exclude,
    History,
    ModelFile,
    Ray,
    TableOutput,
    check_table_output,
    is_partitioned,
    load_model,
    parse_domain_values,
    reads_log,
    reads_tables,
    table_option,
    wrap_paths,
)
from driprec.cli.output import CommandResult, export_rows, format_table
from driprec.errors import ParameterError
from driprec.io.files import check_output, write_text
from driprec.io.options import LogOptions, ReadOptions

if TYPE_CHECKING:
    import polars as pl

    from driprec.campaigns.measurement import Measurement
    from driprec.campaigns.paths import AdoptionPaths

ReportOutput = Annotated[
    Path | None, Option("-o", "--output", help="An .html page, or a .csv, .parquet, .jsonl or .xlsx table.")
]
Users = Annotated[list[str] | None, table_option("Choose only among these users. A control group is skipped.")]
Control = Annotated[float, Option(metavar="SHARE", help="The share of users to hold out as the control group.")]
CampaignName = Annotated[str | None, Option(metavar="NAME", help="Fixes the groups. By default, the as-of date.")]
CampaignFile = Annotated[str, Argument(metavar="CAMPAIGN", help="A file from drip plan or drip audience --control.")]
MeasuredDomain = Annotated[
    str | None, Option(metavar="NAME", help="Use only this domain. Required if the file has no domain column.")
]
Since = Annotated[str, Option(metavar="DATE", help="The campaign's first day.")]
Until = Annotated[str | None, Option(metavar="DATE", help="Count only the days before this one.")]
PriorUserFeatures = Annotated[list[str] | None, table_option("user, and attributes that predate the campaign.")]
AllowDrop = Annotated[bool, Option("--allow-drop", help="Accept a domain whose rows stop before the others'.")]


@reads_log
def paths(
    data: Data,
    horizon: Annotated[str, Option(metavar="PERIOD", help="Count adoptions within this period.")] = "90d",
    active_within: Annotated[str, Option(metavar="PERIOD", help="Users to invite were active within this.")] = "180d",
    items: Annotated[list[str] | None, table_option("domain, item and title, to name the entry items.")] = None,
    output: ReportOutput = None,
    **reading: Unpack[LogOptions],
) -> CommandResult:
    """Show which domains' users adopt which others, and how many are left to invite."""
    _check_output(output, data, items, is_table=not _is_html(output))
    result = driprec.compute_adoption_paths(data, horizon, active_within, items=items, **reading)
    return _export_report(result, output)


@reads_tables
def audience(
    model: ModelFile,
    domain: Domain,
    n: Annotated[int | None, Option("-n", help="How many, the control group included. By default, all.")] = None,
    users: Users = None,
    exclude: Exclude = None,
    history: History = None,
    control: Control = 0,
    campaign: CampaignName = None,
    as_of: AsOf = None,
    device: Device = "auto",
    ray: Ray = None,
    output: TableOutput = None,
    **reading: Unpack[ReadOptions],
) -> CommandResult:
    """Rank the users who lack a domain by how likely they are to adopt it."""
    check_table_output(output, model, users, exclude, history, in_parts=is_partitioned(output, ray), is_campaign=True)
    loaded = load_model(model, device, ray, output)
    table = loaded.audience(
        domain,
        n,
        users=wrap_paths(users),
        exclude=wrap_paths(exclude),
        history=history,
        control=control,
        campaign=campaign,
        as_of=as_of,
        ray=ray,
        **reading,
    )
    expected, days = table["probability"].sum() if "probability" in table else None, loaded.info.horizon_days
    forecast = (
        "" if expected is None else f"With no campaign, about {expected:,.0f} of them would adopt within {days} days."
    )
    return _export_campaign(table, output, ray, {"expected_adopters": expected, "horizon_days": days}, forecast)


@reads_tables
def plan(
    model: ModelFile,
    budget: Annotated[list[str], Option(metavar="NAME=N", help="How many messages may invite to a domain.")],
    value: Annotated[list[str] | None, Option(metavar="NAME=X", help="The value of an adopter. By default, 1.")] = None,
    max_messages: Annotated[int, Option(metavar="N", help="The most messages that one user gets.")] = 1,
    control: Control = 0.2,
    campaign: CampaignName = None,
    users: Users = None,
    exclude: Exclude = None,
    history: History = None,
    uplift: Annotated[Path | None, table_option("Rank by this model from drip uplift.")] = None,
    user_features: PriorUserFeatures = None,
    explore: Annotated[float, Option(metavar="SHARE", help="Give this share of each budget to random users.")] = 0,
    min_effect: Annotated[float, Option(metavar="RATE", help="State the budget that detects this rise.")] = 0.01,
    base_rate: Annotated[
        float | None, Option(metavar="RATE", help="The adoption rate with no campaign. By default, the forecast.")
    ] = None,
    as_of: AsOf = None,
    device: Device = "auto",
    ray: Ray = None,
    output: TableOutput = None,
    **reading: Unpack[ReadOptions],
) -> CommandResult:
    """Allocate users to domains within budgets, with one control group."""
    inputs = model, users, exclude, history, uplift, user_features
    check_table_output(output, *inputs, in_parts=is_partitioned(output, ray), is_campaign=True)
    budgets, values = parse_domain_values("budgets", budget, int), parse_domain_values("values", value, float)
    result = load_model(model, device, ray, output).plan_campaign(
        budgets or {},
        values,
        max_messages=max_messages,
        control=control,
        campaign=campaign,
        users=wrap_paths(users),
        exclude=wrap_paths(exclude),
        history=history,
        uplift=uplift,
        user_features=user_features,
        explore=explore,
        min_effect=min_effect,
        base_rate=base_rate,
        as_of=as_of,
        ray=ray,
        **reading,
    )
    return _export_campaign(result.table, output, ray, result.to_dict(), result.summary)


@reads_log
def measure(
    campaign: CampaignFile,
    data: Data,
    since: Since,
    until: Until = None,
    domain: MeasuredDomain = None,
    by: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Subgroups, by a column of the features or the campaign file.")
    ] = None,
    user_features: PriorUserFeatures = None,
    control: Annotated[float | None, Option(metavar="SHARE", help="The control share, if the file lacks it.")] = None,
    allow_drop: AllowDrop = False,
    output: ReportOutput = None,
    **reading: Unpack[LogOptions],
) -> CommandResult:
    """Check a campaign's groups, and compare them by adoption."""
    _check_output(output, campaign, data, user_features, is_table=not _is_html(output))
    result = driprec.measure(
        campaign,
        data,
        domain,
        since,
        until,
        by=by,
        user_features=user_features,
        control=control,
        allow_drop=allow_drop,
        **reading,
    )
    return _export_report(result, output)


@reads_log
def uplift(
    campaign: CampaignFile,
    data: Data,
    since: Since,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The model, for drip plan --uplift.")],
    until: Until = None,
    domain: MeasuredDomain = None,
    user_features: PriorUserFeatures = None,
    report: Annotated[Path | None, table_option("An .html page with the Qini curve.")] = None,
    allow_drop: AllowDrop = False,
    seed: int = 0,
    **reading: Unpack[LogOptions],
) -> CommandResult:
    """Learn from a finished campaign which users respond to a message."""
    if report is not None and (not _is_html(report) or report.resolve() == output.resolve()):
        raise ParameterError("`report` must end in .html and differ from `output`.", "report", str(report))
    for path in (output, report):
        _check_output(path, campaign, data, user_features, is_table=False)
    result = driprec.fit_campaign_uplift(
        campaign,
        data,
        since,
        until,
        domain=domain,
        user_features=user_features,
        allow_drop=allow_drop,
        seed=seed,
        **reading,
    )
    result.save(output)
    if report is not None:
        write_text(report, result.render_html())
    return CommandResult(
        {"output": output, "report": report} | result.to_dict(),
        f"{format_table(*result.format_table(), numbers_as_text=True)}\n{result.summary}",
        f"Wrote {output}" + (f" and {report}." if report else "."),
    )


def _is_html(output: Path | None) -> bool:
    return output is not None and output.suffix.lower() == ".html"


def _check_output(output: Path | None, *inputs: Any, is_table: bool) -> None:
    from driprec.api.campaign_files import check_campaign_output
    from driprec.io.reader import list_source_files

    check_table_output(output if is_table else None, *inputs)
    if output is not None and not is_table:
        check_output(output, list_source_files(*inputs))
        check_campaign_output(output)


def _export_campaign(
    table: pl.DataFrame, output: Path | None, ray: str | None, fields: dict[str, Any], summary: str
) -> CommandResult:
    from driprec.api.campaign_files import check_campaign_output

    if output is not None:
        check_campaign_output(output, table)
    return export_rows([table], output, is_partitioned(output, ray), fields, summary)


def _export_report(result: AdoptionPaths | Measurement, output: Path | None) -> CommandResult:
    fields = {"output": output} | result.to_dict()
    if output is None:
        stdout = format_table(*result.format_table(), numbers_as_text=True) if sys.stdout.isatty() else [result.table]
        return CommandResult(fields, stdout, result.summary)
    if not _is_html(output):
        return replace(export_rows([result.table], output, stderr=result.summary), fields=fields)
    write_text(output, result.render_html())
    return CommandResult(fields, stderr=f"Wrote {output}.\n{result.summary}")
