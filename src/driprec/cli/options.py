"""Options that several commands share."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

from typer import Argument, Option

import driprec
from driprec.errors import ParameterError
from driprec.io.options import LogOptions, ReadOptions
from driprec.utils.text import normalize_name


def table_option(description: str, *names: str) -> Any:
    return Option(*names, help=description, metavar="FILE")


Data = Annotated[list[str], Argument(help="Tables with user, item and domain, or NAME=PATH for one domain.")]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file from drip fit.")]
TableOutput = Annotated[Path | None, Option("-o", "--output", help="A .csv, .parquet, .jsonl or .xlsx file.")]
Effort = Annotated[str, Option(help="fast, default or best: how long drip trains.")]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Work on this Ray cluster: HOST:PORT, or auto.")]
ConfigFile = Annotated[Path | None, table_option("Settings, as drip tune writes them.")]
SplitFile = Annotated[str | None, table_option("user, domain and part: what to hide.")]
HeldOut = Annotated[float | None, Option(help="Without --split, the share of overlapping users to hold out (0.5).")]
History = Annotated[list[str] | None, table_option("Newer rows, added to what the model stores.")]
Exclude = Annotated[list[str] | None, table_option("Users to leave out.")]
AsOf = Annotated[str | None, Option(metavar="DATE", help="A later as-of date than the model's.")]
Items = Annotated[list[str] | None, table_option("domain, item and title. Items with no rows yet are ranked by text.")]
TextColumn = Annotated[
    list[str] | None, Option(metavar="NAME", help="A column of --items with more text: tags or a description.")
]
TextEncoder = Annotated[
    str | None, Option(metavar="NAME_OR_DIRECTORY", help="A sentence-transformers model for the item text.")
]
Vectors = Annotated[list[str] | None, table_option("Your own item vectors, in place of our encoder.")]
UserFeatures = Annotated[list[str] | None, table_option("user, and columns of numbers or categories.")]
Domain = Annotated[str, Option(metavar="NAME", help="The domain that users are invited to.")]


def _add_options[Command: Callable[..., Any]](schema: type[ReadOptions]) -> Callable[[Command], Command]:
    """Expose each key of `schema` as an option, which the command receives in `**reading`."""

    def set_signature(command: Command) -> Command:
        parameters = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        for name, hint in get_type_hints(schema, include_extras=True).items():
            union, description = get_args(hint)
            option = Option(f"--{name.replace('_', '-')}", help=description)
            annotation = Annotated[get_args(union)[0] | None, option]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return set_signature


reads_tables = _add_options(ReadOptions)
reads_log = _add_options(LogOptions)


def parse_domain_values[Number](
    parameter: str, arguments: list[str] | None, convert: Callable[[str], Number]
) -> dict[str, Number] | None:
    """Parse repeats of N or NAME=N. A value with no name gets the key "*"."""
    values: dict[str, Number] = {}
    for argument in arguments or ():
        name, _, text = argument.rpartition("=")
        if normalize_name(name or "*") in map(normalize_name, values):
            raise ParameterError(f"`{parameter}` is given twice for {name or 'all domains'}.", parameter, argument)
        try:
            values[name or "*"] = convert(text)
        except ValueError:
            message = f"`{parameter}` must be a number, or a domain and a number as in games=3, got {argument!r}."
            raise ParameterError(message, parameter, argument) from None
    return values or None


def check_table_output(output: Path | None, *inputs: Any, in_parts: bool = False, is_campaign: bool = False) -> None:
    """Raise if writing `output` would fail or lose data. A campaign is compared with the old file once it is drawn."""
    from driprec.api.campaign_files import check_campaign_output
    from driprec.io.files import check_output
    from driprec.io.partitions import check_output_directory
    from driprec.io.reader import list_source_files
    from driprec.io.sources import expand_sources
    from driprec.io.writer import check_format

    if sum(source.data == "-" for argument in inputs for source in expand_sources(argument)) > 1:
        raise ParameterError("Standard input can be read only once. Pass one of the tables as a file.")
    if output is not None and in_parts:
        check_output_directory(output, list_source_files(*inputs))
    elif output is not None:
        check_format(output)
        check_output(output, list_source_files(*inputs))
    if output is not None and not is_campaign:
        check_campaign_output(output)


class _SourcePath(os.PathLike[str]):
    """A source exactly as typed, which `Path` would normalize. In a list of users, a plain string would be an id."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __fspath__(self) -> str:
        return self.text


def wrap_paths(sources: list[str] | None) -> list[os.PathLike[str]] | None:
    return None if sources is None else [_SourcePath(source) for source in sources]


def load_model(model: Path, device: str, ray: str | None, output: Path | None) -> driprec.Model:
    if ray is not None and output is None:
        raise ParameterError(
            "`ray` requires `output`, because Ray writes its own warnings to standard output.", "output"
        )
    return driprec.load(model, "cpu" if ray is not None and device == "auto" else device)


def is_partitioned(output: Path | None, ray: str | None) -> bool:
    return ray is not None and output is not None and output.suffix.lower() in ("", ".parquet")
