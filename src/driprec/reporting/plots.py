"""Matplotlib figures in the reports' style."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from driprec.utils.text import escape_controls

COLORS = ("#0b62a4", "#e07b00", "#2a9d55", "#c8354a", "#7b5bb5", "#8c564b", "#d267b4", "#6b6b6b")
MUTED_COLOR = "#aab7c4"
WIDE_INCHES, NARROW_INCHES = 8.5, 4.2
_MARKERS = "osD^vP"
_LEGEND_COLUMN_INCHES = 2
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "driprec",  # the same plot gives the same bytes
    "text.parse_math": False,  # dollar signs in names are not TeX
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9.5,
    "axes.edgecolor": MUTED_COLOR,
    **dict.fromkeys(("axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), "#3d4a56"),
    **dict.fromkeys(("xtick.color", "ytick.color"), MUTED_COLOR),
}
_PAGE_FONT = "<style>text { font-family: system-ui, sans-serif !important; }</style>"


class _NotebookFigure(Figure):
    """A notebook displays it without pyplot."""

    def _repr_png_(self) -> bytes:
        with _use_style():
            self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


@dataclass(frozen=True)
class Plot:
    """A figure that can be drawn at any width. Each of `panels` fills one axes; they share the y axis."""

    title: str
    caption: str
    panels: Sequence[Callable[[Axes], None]]
    height: float = 3.8

    def draw_figure(self, width: float = WIDE_INCHES) -> Figure:
        with _use_style():
            figure = _NotebookFigure(figsize=(width, self.height), layout="constrained")
            axes_row = figure.subplots(1, len(self.panels), squeeze=False, sharey=True)[0]
            for draw_panel, axes in zip(self.panels, axes_row, strict=True):
                draw_panel(axes)
            handles, labels = axes_row[0].get_legend_handles_labels()
            if len(labels) > 1:
                legend = figure.legend(
                    handles, labels, loc="outside upper center", ncols=int(width // _LEGEND_COLUMN_INCHES)
                )
                figure.set_figheight(self.height + legend.get_window_extent().height / figure.dpi)
        return figure

    def render_svg(self, width: float = WIDE_INCHES) -> str:
        with _use_style():
            self.draw_figure(width).savefig(buffer := io.StringIO(), format="svg", metadata={"Date": None})
        return buffer.getvalue().replace("</svg>", f"{_PAGE_FONT}</svg>")


def get_series_style(index: int) -> dict[str, Any]:
    """Return `Axes.plot` keywords that distinguish a series by both color and marker."""
    return {"color": COLORS[index % len(COLORS)], "marker": _MARKERS[index % len(_MARKERS)], "markersize": 5}


def format_label(name: str, max_length: int = 24) -> str:
    """Return a user-supplied name as a tick label that is valid in XML and has a bounded length."""
    label = escape_controls(name)
    return label if len(label) <= max_length else label[: max_length - 1] + "…"


@contextmanager
def _use_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield
