"""Finds the HTML reports that driprec wrote under one directory. No other file is listed or read out."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from pydantic import BaseModel, Field

from driprec.server.schema import RequestBody

MAX_SCANNED_FILES, MAX_REPORT_BYTES = 20_000, 20_000_000
_HEAD_CHARACTERS = 32_768
_SIGNATURE = re.compile(
    r'<!doctype html>\s*<html[^>]*>\s*<head>\s*<meta [^>]*>\s*<meta name="generator" content="driprec">'
)
_TITLE = re.compile(r"<h1>([^<]*)</h1>")
_VERDICT = re.compile(r'<div class="(?:verdict|failure)">\s*<p>([^<]*)</p>')


class ReportQuery(RequestBody):
    name: str = Field(max_length=4096)


class ReportSummary(BaseModel):
    name: str = Field(description="The path below the reports directory.")
    title: str
    verdict: str
    modified_at: datetime


class ReportList(BaseModel):
    has_directory: bool
    reports: list[ReportSummary]


class ReportContent(ReportSummary):
    html: str


def list_reports(directory: Path | None) -> ReportList:
    summaries = filter(None, (_summarize_file(name, path) for name, path in _find_pages(directory)))
    reports = sorted(summaries, key=lambda report: (report.modified_at, report.name), reverse=True)
    return ReportList(has_directory=directory is not None, reports=reports)


def read_report(directory: Path | None, name: str) -> ReportContent | None:
    """`name` is only compared with the names found, so it cannot select a path outside `directory`."""
    if (path := dict(_find_pages(directory)).get(name)) and (summary := _summarize_file(name, path)):
        with suppress(OSError):
            return ReportContent(**summary.model_dump(), html=path.read_text("utf-8", "replace"))
    return None


def _find_pages(directory: Path | None) -> Iterator[tuple[str, Path]]:
    if directory is not None:
        for path in islice(_walk_visible_files(directory), MAX_SCANNED_FILES):
            if path.suffix.lower() == ".html" and (name := path.relative_to(directory).as_posix()).isprintable():
                yield name, path


def _walk_visible_files(directory: Path) -> Iterator[Path]:
    for parent, directories, files in directory.walk():
        directories[:] = sorted(name for name in directories if not name.startswith("."))
        yield from (parent / name for name in files if not name.startswith("."))


def _summarize_file(name: str, path: Path) -> ReportSummary | None:
    try:
        if not path.is_file(follow_symlinks=False) or (status := path.stat()).st_size > MAX_REPORT_BYTES:
            return None
        with path.open(encoding="utf-8", errors="replace") as file:
            head = file.read(_HEAD_CHARACTERS)
    except OSError:
        return None
    if not (_SIGNATURE.match(head) and (title := _TITLE.search(head))):
        return None
    verdict = _VERDICT.search(head)
    return ReportSummary(
        name=name,
        title=html.unescape(title[1]),
        verdict=html.unescape(verdict[1]) if verdict else "",
        modified_at=datetime.fromtimestamp(status.st_mtime, UTC),
    )
