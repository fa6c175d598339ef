"""report.html: one self-contained page."""

from dataclasses import replace

from driprec.evaluation.comparison import EvaluationResults
from driprec.evaluation.plots import iter_plots
from driprec.evaluation.tables import Table, describe_marks
from driprec.metrics import KLD_SMOOTHING
from driprec.models.config import describe_method
from driprec.reporting.pages import render_page


def render_report(results: EvaluationResults, tables: list[Table]) -> str:
    return render_page(
        "driprec.evaluation",
        "report.html",
        results=results,
        tables=[_move_primary_columns_first(table) for table in tables],
        plots=iter_plots(results),
        marks=describe_marks(tables),
        descriptions={name: describe_method(entry) for name, entry in results.registrations.items()},
        smoothing=KLD_SMOOTHING,
    )


def _move_primary_columns_first(table: Table) -> Table:
    """The verdict uses NDCG@20, so a narrow screen must show it without scrolling."""
    order = [0, *sorted(range(1, len(table.header)), key=lambda index: "N@20" not in table.header[index])]
    header, *rows = ([row[index] for index in order] for row in (table.header, *table.rows))
    return replace(table, header=header, rows=rows)
