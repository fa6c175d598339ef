"""The drip command. Each command imports what it needs when it runs, so that --help is instant."""

import inspect
import logging
import signal
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import wraps
from io import TextIOWrapper
from itertools import takewhile
from typing import Annotated, Any

from typer import Exit, Option, Typer, TyperException
from typer.core import TyperCommand, TyperOption

from driprec.cli import campaigns, demo, models, recommend, research, serve
from driprec.cli.output import CommandResult, StderrHandler, invocation, print_json_error, print_result
from driprec.errors import DripError, FileError, LimitError, ParameterError
from driprec.utils.progress import show_spinner

_JSON_FLAG = "--json"
_JsonOption = Annotated[bool, Option(_JSON_FLAG, help="Print the result, or the error, as one JSON object.")]


class _Command(TyperCommand):
    """Records its flags for `format_flags`, and rejects a repeated single-valued option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [parameter for parameter in self.params if isinstance(parameter, TyperOption)]
        for option in options:
            flag = option.opts[0]
            invocation.flags.update(dict.fromkeys((option.name, flag.lstrip("-").replace("-", "_")), flag))
        counts = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option in options:
            if counts[option] > 1 and not option.multiple and (option.secondary_opts or not option.is_flag):
                raise ParameterError(
                    f"`{option.name}` takes one value, but is given {counts[option]} times.", option.name
                )
        return super().parse_args(ctx, args)


def _add_command(command: Callable[..., CommandResult | None], has_spinner: bool = True) -> None:
    """Register `command`, whose result is printed as text or as JSON."""

    @wraps(command)
    def run_command(*, json: bool, **arguments: Any) -> None:
        with ExitStack() as stack:
            if invocation.json_stream:  # libraries and plug-ins may print
                stack.enter_context(redirect_stdout(sys.stderr))
            if has_spinner:
                stack.enter_context(show_spinner(f"drip {command.__name__}"))
            result = command(**arguments)
        if result is not None:
            print_result(result)

    # This only lists the option in --help. `main` consumes it, so that it also applies to usage errors.
    option = inspect.Parameter("json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_JsonOption)
    signature = inspect.Signature([*inspect.signature(command).parameters.values(), option])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    app.command(cls=_Command)(run_command)


app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_add_command(demo.demo, has_spinner=False)
for each in (
    *(models.inspect, models.fit, recommend.recommend),
    *(campaigns.paths, campaigns.audience, campaigns.plan, campaigns.measure, campaigns.uplift),
    *(research.evaluate, research.tune, research.amazon, models.info, models.forget),
):
    _add_command(each)
_add_command(serve.serve, has_spinner=False)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_result(CommandResult({"version": version("driprec")}, f"driprec {version('driprec')}"))
        raise Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Recommend items from the services that a user has not tried yet, and find whom to invite to each."""


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    options = list(takewhile("--".__ne__, arguments))
    invocation.json_stream = sys.stdout if _JSON_FLAG in options else None
    logger, handler = logging.getLogger("driprec"), StderrHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, TextIOWrapper):  # escape what the terminal's encoding cannot represent
        sys.stdout.reconfigure(errors="backslashreplace")
    # SIGTERM then removes partly written files, as SIGINT does.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _run_app([option for option in options if option != _JSON_FLAG] + arguments[len(options) :])
    except SystemExit as stop:
        if stop.code in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            print_json_error("interrupted", "The command was interrupted.")
        raise
    except Exception as error:
        print_json_error("internal_error", f"{type(error).__name__}: {error}")
        raise
    finally:
        invocation.clear_state()
        logger.removeHandler(handler)
        signal.signal(signal.SIGTERM, previous_handler)


def _run_app(arguments: list[str]) -> None:
    """Always ends in `SystemExit`, unless an exception is unexpected."""
    try:
        sys.exit(app(arguments, prog_name="drip", standalone_mode=False) or 0)
    except TyperException as usage_error:
        usage_error.show()  # type: ignore[attr-defined]
        parameter = getattr(usage_error, "param", None)
        print_json_error("invalid_usage", usage_error.format_message(), parameter and parameter.name)
        sys.exit(usage_error.exit_code)
    except DripError as error:
        failure = error
    except OSError as error:  # such as standard output on a full disk
        failure = FileError(f"{error}. Check free disk space and file permissions.")
    except MemoryError:
        failure = LimitError("out of memory. Pass fewer rows or users, or use a machine with more memory.")
    print_result(CommandResult({}, error=failure))
