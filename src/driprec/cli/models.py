"""Commands that inspect a log, and create, describe and modify models."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Option

import driprec
from driprec.cli.options import (
    ConfigFile,
    Data,
    Device,
    Effort,
    Exclude,
    Items,
    ModelFile,
    Ray,
    TextColumn,
    TextEncoder,
    UserFeatures,
    Vectors,
    check_table_output,
    reads_log,
    reads_tables,
    table_option,
    wrap_paths,
)
from driprec.cli.output import CommandResult, format_flags, format_table
from driprec.errors import InsufficientDataError
from driprec.io.files import check_output
from driprec.io.options import LogOptions, ReadOptions

_MAX_OVERLAP_COLUMNS = 30


@reads_log
def inspect(data: Data, **reading: Unpack[LogOptions]) -> CommandResult:
    """Count users, items and overlap, and report whether they are enough to train on."""
    result = driprec.inspect_log(data, **reading)
    largest = sorted(result.domains["users"].arg_sort(descending=True)[:_MAX_OVERLAP_COLUMNS])
    names, overlap = result.domains["domain"].gather(largest), result.overlap[largest][:, largest].tolist()
    sections = [
        format_table(*result.format_table(), numbers_as_text=True),
        "Users in both domains"
        + f" (the {len(names)} largest)" * (len(names) < len(result.domains))
        + "\n"
        + format_table(["", *names], [(name, *counts) for name, counts in zip(names, overlap, strict=True)]),
        format_flags(result.summary.removesuffix(f"\n{result.error}")),
    ]
    error = InsufficientDataError(result.error) if result.error else None
    return CommandResult(result.to_dict(), "\n\n".join(sections), error=error)


@reads_log
def fit(
    data: Data,
    output: Annotated[Path, Option("-o", "--output", metavar="MODEL", help="The model file to write.")],
    method: Annotated[str, Option(help="drip, or drip-paper for DRIP as published.")] = "drip",
    effort: Effort = "default",
    items: Items = None,
    text_column: TextColumn = None,
    text_encoder: TextEncoder = None,
    vectors: Vectors = None,
    user_features: UserFeatures = None,
    config: ConfigFile = None,
    seed: Annotated[int, Option(help="The same data and seed give the same model.")] = 0,
    device: Device = "auto",
    ray: Ray = None,
    horizon: Annotated[str | None, Option(help="The period of audiences' probabilities, such as 90d.")] = None,
    exclude: Exclude = None,
    no_users: Annotated[bool, Option("--no-users", help="Store no ids or histories of users.")] = False,
    compare: Annotated[Path | None, Option(metavar="MODEL", help="Check against this, not the one replaced.")] = None,
    allow_drop: Annotated[bool, Option("--allow-drop", help="Accept a sharp drop or a closed service.")] = False,
    **reading: Unpack[LogOptions],
) -> CommandResult:
    """Train a model on an interaction log."""
    from driprec.io.reader import list_source_files

    tables = data, items, vectors, user_features, exclude
    check_table_output(None, *tables)
    check_output(output, [*list_source_files(*tables), *filter(None, [config])])
    model = driprec.fit(
        data,
        method=method,
        effort=effort,
        items=items,
        text_column=text_column,
        text_encoder=text_encoder,
        vectors=vectors,
        user_features=user_features,
        config=config,
        seed=seed,
        device=device,
        ray=ray,
        horizon=horizon,
        exclude=wrap_paths(exclude),
        compare=compare,
        replaces=output,
        allow_drop=allow_drop,
        **reading,
    )
    model = model.without_users() if no_users else model
    model.save(output)
    accuracy = model.info.validation or "Too few users are in two domains to hold any out, so accuracy is unknown."
    return CommandResult({"output": output} | model.to_dict(), str(accuracy), f"Wrote {output}.")


def info(model: ModelFile) -> CommandResult:
    """Show when and on what data a model was trained."""
    from driprec.runtime import artifact

    contents = artifact.read_artifact(model)
    result = driprec.Model(contents.build_state("cpu"))
    chosen, settings = (
        " ".join(f"{name}={value}" for name, value in values.items()) or "nothing"
        for values in (result.info.choices, result.info.settings)
    )
    table = result.to_frame()
    text = (
        f"Model      {contents.checksum[:12]}, format version {contents.format_version}\n{result.summary}\n"
        f"Chosen     {chosen}\nSettings   {settings}\n\n{format_table(table.columns, table.rows())}"
    )
    file_fields = {"checksum": contents.checksum, "format_version": contents.format_version}
    return CommandResult(file_fields | result.to_dict(), text)


@reads_tables
def forget(
    model: ModelFile,
    users: Annotated[list[str], table_option("The users to remove.")],
    undo: Annotated[bool, Option("--undo", help="Let these forgotten users back into later fits.")] = False,
    **reading: Unpack[ReadOptions],
) -> CommandResult:
    """Remove users' ids, histories and vectors from a model, and keep them out of later fits."""
    check_table_output(None, users)
    old = driprec.load(model, "cpu")
    new = (old.readmit_users if undo else old.forget)(wrap_paths(users), **reading)
    new.save(model)
    removed, readmitted = old.info.users - new.info.users, max(0, len(old.info.forgotten) - len(new.info.forgotten))
    text = f"Forgot {removed:,} user(s). They stay out of fits that replace this model."
    return CommandResult(
        {"removed_users": removed, "readmitted_users": readmitted, "forgotten_users": len(new.info.forgotten)},
        f"Readmitted {readmitted:,} user(s) to the next fit." if undo else text,
    )
