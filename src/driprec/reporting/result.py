"""The base class of results, which gives each the same forms for terminals, scripts and notebooks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from driprec.errors import build_unknown_name_error
from driprec.utils.text import escape_controls

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

    from driprec.reporting.plots import Plot

type TextTable = tuple[Sequence[str], Sequence[Sequence[str]]]
"""A header and rows of formatted cells."""

_MAX_NOTEBOOK_ROWS = 40
# The classes keep Jupyter from reading dollar signs in users' text as TeX.
_NOTEBOOK_TEMPLATE = """<div class="tex2jax_ignore mathjax_ignore">
<pre style="white-space: pre-wrap">{{ summary }}</pre>
<table><thead><tr>{% for cell in header %}<th>{{ cell }}</th>{% endfor %}</tr></thead><tbody>
{% for row in rows[:limit] %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</tbody></table>
{% if rows | length > limit %}<p>The first {{ limit }} of {{ rows | length }} rows. to_frame() has all.</p>{% endif %}
</div>"""


class Result(ABC):
    @property
    @abstractmethod
    def summary(self) -> str:
        """The main conclusions, as lines of text."""

    @property
    @abstractmethod
    def plots(self) -> Mapping[str, Plot]:
        """The plots by name, the main one first."""

    @abstractmethod
    def to_frame(self) -> pl.DataFrame:
        """Return the figures as a table."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the fields that the corresponding command prints with `--json`."""

    def format_table(self) -> TextTable:
        frame = self.to_frame()
        return frame.columns, [[format_cell(value) for value in row] for row in frame.iter_rows()]

    def draw_plot(self, name: str | None = None) -> Figure:
        """Return the plot `name` of `plots`, by default the first, as a Matplotlib figure."""
        plots = self.plots
        name = next(iter(plots), "") if name is None else name
        if name not in plots:
            raise build_unknown_name_error("plot", name, plots, "name")
        figure = plots[name].draw_figure()
        figure.axes[0].set_title(plots[name].title, loc="left", parse_math=False)
        return figure

    def _repr_html_(self) -> str:
        from jinja2 import Template

        header, rows = self.format_table()
        template = Template(_NOTEBOOK_TEMPLATE, autoescape=True)
        return template.render(summary=self.summary, header=header, rows=rows, limit=_MAX_NOTEBOOK_ROWS)

    def __repr__(self) -> str:
        return f"{self.to_frame()}\n{self.summary}"


def format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "" if value is None else escape_controls(str(value))


def format_rows(frame: pl.DataFrame, templates: Mapping[str, str]) -> TextTable:
    """Format each row with each column's template in `templates`. A cell that refers to a null is empty."""

    def fill_template(template: str, row: dict[str, Any]) -> str:
        try:
            return template.format_map(row)
        except KeyError:
            return ""

    rows = ({key: value for key, value in row.items() if value is not None} for row in frame.iter_rows(named=True))
    return list(templates), [[fill_template(template, row) for template in templates.values()] for row in rows]
