"""drip serve: the HTTP API and the console."""

import os
from pathlib import Path
from typing import Annotated, Unpack

from typer import Option

from driprec.cli.options import ModelFile, reads_tables, table_option
from driprec.cli.output import CommandResult, print_result
from driprec.errors import import_extra
from driprec.io.options import ReadOptions, validate_options
from driprec.server.settings import KEY_VARIABLE, ServerSettings


@reads_tables
def serve(
    model: ModelFile,
    host: Annotated[str, Option(metavar="ADDRESS", help=f"Any but loopback needs {KEY_VARIABLE}.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 selects a free port.")] = 8000,
    workers: Annotated[int, Option(help="Processes, each with its own copy of the model.")] = 1,
    allow: Annotated[Path | None, table_option("domain and item: the only items to recommend.")] = None,
    deny: Annotated[Path | None, table_option("domain, item and perhaps user: never to recommend.")] = None,
    allow_host: Annotated[list[str] | None, Option(metavar="NAME", help="Another Host header; needs a key.")] = None,
    explorer: Annotated[bool, Option(help="The console at /, which shows users and their histories.")] = True,
    reports: Annotated[Path | None, Option(metavar="DIR", help="HTML reports for the console to show.")] = None,
    **reading: Unpack[ReadOptions],
) -> None:
    """Serve lists over HTTP. Replaced files are reloaded without a restart."""
    key, host_names = os.environ.get(KEY_VARIABLE), tuple(allow_host or ())
    settings = ServerSettings(
        model, host, port, workers, allow, deny, host_names, explorer, key, validate_options(reading), reports
    )
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "serve")
    from driprec.server.main import run

    run(settings, on_listening=lambda url: print_result(CommandResult({"url": url})))
