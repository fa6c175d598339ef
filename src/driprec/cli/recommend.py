"""drip recommend."""

from typing import Annotated, Any, Unpack

from typer import Option

from driprec.cli.options import (
    AsOf,
    Device,
    History,
    ModelFile,
    Ray,
    TableOutput,
    check_table_output,
    is_partitioned,
    load_model,
    parse_domain_values,
    reads_tables,
    table_option,
    wrap_paths,
)
from driprec.cli.output import CommandResult, export_rows
from driprec.errors import ParameterError
from driprec.io.options import ReadOptions

PerDomain = Annotated[list[str] | None, Option(metavar="[NAME=]N", help="Items of each domain, or of one.")]


@reads_tables
def recommend(
    model: ModelFile,
    user: Annotated[list[str] | None, Option(metavar="ID", help="A user to serve. By default, everyone.")] = None,
    users: Annotated[list[str] | None, table_option("Users to serve. An audience's control group is skipped.")] = None,
    history: History = None,
    everyone: Annotated[bool, Option("--everyone", help="With --history, serve the stored users too.")] = False,
    domain: Annotated[list[str] | None, Option(metavar="NAME", help="Recommend only from these domains.")] = None,
    k: Annotated[int, Option("-k", help="The length of each list.")] = 20,
    allow: Annotated[list[str] | None, table_option("domain and item: the only items to recommend.")] = None,
    deny: Annotated[list[str] | None, table_option("domain, item and perhaps user: never to recommend.")] = None,
    max_per_domain: PerDomain = None,
    min_per_domain: PerDomain = None,
    weight: Annotated[list[str] | None, Option(metavar="NAME=X", help="A factor on a domain's probability.")] = None,
    explain: Annotated[bool, Option("--explain", help="Add the items of the history behind each row.")] = False,
    as_of: AsOf = None,
    device: Device = "auto",
    ray: Ray = None,
    output: TableOutput = None,
    **reading: Unpack[ReadOptions],
) -> CommandResult:
    """List items from the domains that each user has not tried."""
    check_table_output(output, model, users, history, allow, deny, in_parts=is_partitioned(output, ray))
    if not all(name.strip() for name in user or ()):
        raise ParameterError("`user` is empty. Pass an id, or omit the option to serve every user.", "user", "")
    user_sources: Any = user
    if users:
        user_sources = [[{"user": name} for name in user or ()], *(wrap_paths(users) or ())]
    frames = load_model(model, device, ray, output).recommend_batches(
        user_sources,
        history,
        domain,
        k,
        everyone=everyone,
        allow=allow,
        deny=wrap_paths(deny),
        max_per_domain=parse_domain_values("max_per_domain", max_per_domain, int),
        min_per_domain=parse_domain_values("min_per_domain", min_per_domain, int),
        weights=parse_domain_values("weights", weight, float),
        explain=explain,
        as_of=as_of,
        ray=ray,
        **reading,
    )
    return export_rows(frames, output, is_partitioned(output, ray))
