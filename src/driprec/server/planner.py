"""Plans campaigns in a separate low-priority process, which shares neither the GIL nor its memory with the worker."""

import json
import logging
import multiprocessing
import os
import re
import shlex
import signal
import traceback
from base64 import b64decode
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from io import StringIO
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from tempfile import TemporaryFile
from time import monotonic
from typing import IO, Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from driprec.api.model import Model
from driprec.errors import DataError, DripError, LimitError, logger
from driprec.io.files import get_descriptor_path
from driprec.io.sources import Source
from driprec.io.writer import write_table
from driprec.runtime import artifact
from driprec.runtime.jit import warm_up_kernels
from driprec.server.schema import MAX_ROWS, Id, ModelOutput, RequestBody, describe_validation_errors

PLAN_PATH = "/explorer/plan"
MAX_PLAN_BYTES = 16 * 1024 * 1024
MAX_MESSAGES = 200_000
MAX_PAIRS = 20_000_000
"""Stored users times budgeted domains, to which a plan's memory is proportional."""
TIMEOUT_SECONDS = 120
_IDLE_SECONDS = 600
_NICENESS = 10
_FLAG_NAMES = {"budgets": "budget", "values": "value"}


class PlanForm(RequestBody):
    """The keywords of Model.plan_campaign."""

    budgets: dict[Id, Annotated[int, Field(ge=1, le=10**10, strict=True)]] = Field(min_length=1, max_length=MAX_ROWS)
    values: dict[Id, float] | None = Field(None, max_length=MAX_ROWS)
    max_messages: int | None = Field(None, ge=1, le=1000, strict=True)
    control: float | None = Field(None, ge=0, le=0.5)
    campaign: Id | None = None
    explore: float | None = Field(None, ge=0, le=1)
    min_effect: float | None = Field(None, gt=0, lt=1)
    base_rate: float | None = Field(None, ge=0, lt=1)
    user_column: Id | None = None
    exclude_content: str | None = Field(None, description="An opt-out list in any format of drip plan, as Base64.")
    exclude_name: Id = Field("opt-outs.csv", description="Its file name, for messages and the command.")

    @property
    def keywords(self) -> dict[str, Any]:
        return self.model_dump(exclude={"exclude_content", "exclude_name"}, exclude_none=True)


class DomainPlan(BaseModel):
    domain: str
    budget: int
    eligible_users: int
    treatment_users: int
    control_users: int
    base_rate: float | None
    expected_adopters: float | None
    detectable_effect: float | None
    required_budget: int | None


class PlanResponse(ModelOutput):
    campaign: str
    horizon_days: int | None
    min_effect: float
    treatment_users: int
    control_users: int
    domains: list[DomainPlan]
    warnings: list[str]
    command: str = Field(description="The drip plan command that writes the same file.")
    file_name: str
    file_content: str = Field(description="The campaign file, as CSV.")


class Planner:
    """The worker's handle on its planning process. Only `stop_process` may be called concurrently with a plan."""

    def __init__(self, model_path: Path) -> None:
        self._model_path = model_path
        self._process: BaseProcess | None = None
        self._last_use = 0.0

    def start_process(self) -> None:
        """Keep a running process, unless it is close to its idle timeout."""
        if self._process and self._process.is_alive() and monotonic() - self._last_use < _IDLE_SECONDS / 2:
            return
        self.stop_process()
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        with child_connection:
            process = context.Process(target=_serve_plans, args=(child_connection, self._model_path), daemon=True)
            process.start()
        self._process, self._last_use = process, monotonic()
        assert process.pid
        os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)

    def stop_process(self) -> None:
        if process := self._process:
            process.kill()
            process.join()

    def run_plan(self, model_file: IO[bytes], body: bytes, timeout_seconds: int = TIMEOUT_SECONDS) -> tuple[int, bytes]:
        """Return an HTTP status and a JSON body or, with status 500, a log message."""
        self.start_process()
        try:
            send_handle(self._connection, model_file.fileno(), None)
            self._connection.send_bytes(body)
            if not self._connection.poll(timeout_seconds):
                raise LimitError(f"The plan exceeded the limit of {timeout_seconds} seconds. Use drip plan.")
            result = self._connection.recv(), self._connection.recv_bytes()
        except BaseException:
            self.stop_process()
            raise
        self._last_use = monotonic()
        return result


def format_failure(error: Exception) -> str:
    """Omit the exception's message, because it may quote the request."""
    return f"A request failed: {type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}"


def _serve_plans(connection: Connection, model_path: Path) -> None:
    """Run until the worker exits or sends nothing for `_IDLE_SECONDS`. No model is retained between plans."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for module in ("driprec.api.campaigns", "driprec.campaigns.planning"):
        import_module(module)
    warm_up_kernels()
    with suppress(EOFError, ConnectionError):
        while connection.poll(_IDLE_SECONDS):
            with open(recv_handle(connection), "rb") as model_file:  # noqa: PTH123
                status, content = _respond_to_plan(model_file, model_path, connection.recv_bytes())
            connection.send(status)
            connection.send_bytes(content)


def _respond_to_plan(model_file: IO[bytes], model_path: Path, body: bytes) -> tuple[int, bytes]:
    logger.addHandler(handler := BufferingHandler(1000))
    try:
        form = PlanForm.model_validate_json(body)
        with redirect_stderr(StringIO()):  # the server's log gets no progress bar, and no warning that quotes an id
            return 200, _build_plan(get_descriptor_path(model_file), model_path, form, handler.buffer).encode()
    except ValidationError as error:
        return 422, json.dumps({"detail": describe_validation_errors(error.errors())}).encode()
    except DripError as error:
        return 422, json.dumps({"detail": str(error)}).encode()
    except Exception as error:
        return 500, format_failure(error).encode()
    finally:
        logger.removeHandler(handler)


def _build_plan(copy_path: Path, model_path: Path, form: PlanForm, records: list[logging.LogRecord]) -> str:
    contents = artifact.read_artifact(copy_path)
    model = Model(contents.build_state())
    _check_limits(model, model_path, form)
    with TemporaryFile() as upload:  # it has no directory entry, so a killed process leaves no ids behind
        exclude = (
            None if form.exclude_content is None else _save_upload(form.exclude_name, form.exclude_content, upload)
        )
        plan = model.plan_campaign(exclude=exclude, **form.keywords)
    with redirect_stdout(StringIO(newline="")) as csv:
        write_table(plan.table, None)
    form = form.model_copy(update={"campaign": plan.experiment.name})
    return PlanResponse(
        model=contents.checksum[:12],
        campaign=plan.experiment.name,
        horizon_days=plan.horizon_days,
        min_effect=plan.min_effect,
        treatment_users=plan.table.filter(group="treatment")["user"].n_unique(),
        control_users=plan.table.filter(group="control")["user"].n_unique(),
        domains=[DomainPlan(**row) for row in plan.domains.to_dicts()],
        warnings=[record.getMessage() for record in records],
        command=_format_command(model_path, form),
        file_name=_format_file_name(form),
        file_content=csv.getvalue(),
    ).model_dump_json()


def _check_limits(model: Model, model_path: Path, form: PlanForm) -> None:
    if not model.info.users:
        raise DataError("This model stores no users, so there is nobody to invite.")
    if "*" in form.budgets:
        raise DataError("`budgets` must name each domain.", "budgets")
    hint = f"This command has no such limit: {_format_command(model_path, form)}"
    if sum(form.budgets.values()) > MAX_MESSAGES:
        raise LimitError(f"The console plans at most {MAX_MESSAGES:,} messages. {hint}", "budgets")
    if model.info.users * len(form.budgets) > MAX_PAIRS:
        raise LimitError(f"The console plans at most {MAX_PAIRS:,} pairs of a user and a domain. {hint}", "budgets")


def _save_upload(name: str, content: str, file: IO[bytes]) -> Source:
    try:
        file.write(b64decode(content, validate=True))
    except ValueError as error:
        raise DataError("`exclude_content` is not valid Base64.", "exclude_content") from error
    file.seek(0)
    return Source(name, get_descriptor_path(file))


def _format_file_name(form: PlanForm) -> str:
    return re.sub(r"[^\w.]+", "-", f"campaign-{form.campaign or ''}"[:50]).rstrip("-.") + ".csv"


def _format_command(model_path: Path, form: PlanForm) -> str:
    arguments = ["drip", "plan", _format_path(str(model_path))]
    for keyword, value in form.keywords.items():
        for text in [f"{name}={number}" for name, number in value.items()] if isinstance(value, dict) else [value]:
            arguments += [f"--{_FLAG_NAMES.get(keyword, keyword).replace('_', '-')}", str(text)]
    if form.exclude_content is not None:
        arguments += ["--exclude", _format_path(form.exclude_name)]
    return shlex.join([*arguments, "--device", "cpu", "-o", _format_file_name(form)])


def _format_path(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
