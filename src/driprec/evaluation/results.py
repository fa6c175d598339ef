"""The result of `driprec.evaluate`, and its output files."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from driprec.errors import log_warning
from driprec.evaluation.comparison import EvaluationResults
from driprec.evaluation.tables import Table, build_tables
from driprec.io.files import check_output, is_same_file_as_any, make_directory, write_text
from driprec.io.writer import write_table
from driprec.reporting.result import Result, TextTable

if TYPE_CHECKING:
    from driprec.reporting.plots import Plot

_OUTPUT_FILES = ("results.csv", "audiences.csv", "report.html", "tables.md", "tables.tex")


@dataclass(frozen=True, repr=False)
class Evaluation(EvaluationResults, Result):
    split: pl.DataFrame | None
    """Columns: user, domain, part. None for a backtest or a launch."""
    inputs: tuple[Path, ...]

    @cached_property
    def results(self) -> pl.DataFrame:
        """Columns: method, seed, task, metric, value. A backtest's values are pooled over its dates."""
        rows = [
            (run.method, run.seed, task, metric, value)
            for run in self.runs
            for task, values in run.values.items()
            for metric, value in values.items()
        ]
        schema = {"method": pl.String, "seed": pl.Int64, "task": pl.String, "metric": pl.String, "value": pl.Float64}
        return pl.DataFrame(rows, pl.Schema(schema), orient="row")

    @cached_property
    def tables(self) -> list[Table]:
        return build_tables(self)

    @property
    def report(self) -> str:
        """A self-contained HTML page."""
        from driprec.evaluation.report import render_report  # Matplotlib is slow to import

        return render_report(self, self.tables)

    @property
    def summary(self) -> str:
        return "\n".join(self.verdict)

    @property
    def plots(self) -> dict[str, Plot]:
        from driprec.evaluation.plots import iter_plots

        return {plot.title.lower().replace(" ", "_"): plot for plot in iter_plots(self)}

    def to_frame(self) -> pl.DataFrame:
        return self.results

    def to_dict(self) -> dict[str, Any]:
        audiences = self.audiences.drop("gains", strict=False).to_dicts()
        fields = {"summary": self.summary, "notes": self.notes, "methods": self.methods, "failures": self.failures}
        return fields | {"results": self.results.to_dicts(), "audiences": audiences}

    def format_table(self) -> TextTable:
        return self.tables[0].header, self.tables[0].rows

    def save(self, directory: str | os.PathLike[str]) -> None:
        directory = Path(directory)
        prepare_output_directory(directory, self.inputs)
        write_table(self.results, directory / "results.csv")
        audiences = self.audiences.drop("gains") if len(self.audiences) else None
        for table, path in ((self.split, directory / "split.csv"), (audiences, directory / "audiences.csv")):
            if table is not None and not is_same_file_as_any(path, self.inputs):
                write_table(table, path)
            elif table is None and path.exists():  # not deleted, because it may be the only copy of a split
                log_warning(f"{path} is not from this evaluation.")
        write_text(directory / "tables.md", "\n".join(table.format_markdown() for table in self.tables))
        write_text(directory / "tables.tex", "\n".join(table.format_latex() for table in self.tables))
        write_text(directory / "report.html", self.report)

    def __repr__(self) -> str:
        return "\n".join([self.tables[0].format_markdown(), *self.verdict])


def prepare_output_directory(directory: Path, inputs: tuple[Path, ...]) -> None:
    make_directory(directory)
    for name in _OUTPUT_FILES:
        check_output(directory / name, inputs)
