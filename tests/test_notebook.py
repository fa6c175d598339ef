"""The example notebook runs, and its results have the forms that docs/scripting.md lists."""

import ast
import json
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import driprec
from driprec.reporting.result import Result

NOTEBOOK = json.loads((Path(__file__).parents[1] / "notebooks/campaign.ipynb").read_text())
CODE_CELLS = [cell for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]


@pytest.fixture(scope="module")
def outputs():
    """The value of each cell's last expression, which Jupyter would display."""
    namespace, values = {}, []
    for cell in CODE_CELLS:
        *statements, last = ast.parse("".join(cell["source"])).body
        exec(compile(ast.Module(statements), cell["id"], "exec"), namespace)
        values.append(eval(compile(ast.Expression(last.value), cell["id"], "eval"), namespace))
    return values


def test_notebook_stores_no_outputs():
    assert not any(cell["outputs"] for cell in CODE_CELLS)


def test_second_wave_beats_the_first(outputs):
    first, second = outputs[-1]["extra_adopters"]
    assert second > first > 0
    assert any(getattr(value, "is_better_than_random", False) for value in outputs)


def test_every_result_has_a_table_a_frame_and_plots(outputs):
    results = [value for value in outputs if isinstance(value, Result)]
    assert {type(result) for result in results} == set(Result.__subclasses__())
    for result in results:
        header, rows = result.format_table()
        assert f"<th>{header[-1]}</th>" in result._repr_html_()
        assert f"<td>{rows[0][1]}</td>" in result._repr_html_()
        assert len(result.to_frame()) > 1
        assert json.loads(json.dumps(result.to_dict()))["summary"] == result.summary
        assert all(result.draw_plot(name).axes[0].has_data() for name in result.plots)


def test_figures_display_without_pyplot(outputs):
    figures = [value for value in outputs if isinstance(value, Figure)]
    assert {figure._repr_png_()[:4] for figure in figures} == {b"\x89PNG"}


def test_html_repr_escapes_names_and_limits_rows():
    rows = [{"user": str(index), "item": str(index), "domain": f"<i>{index % 50}"} for index in range(500)]
    inspection = driprec.inspect_log(rows)
    html = inspection._repr_html_()
    assert "<i>" not in html
    assert html.count("<td>&lt;i&gt;") == 40
    with pytest.raises(driprec.DripError, match="Choose from: domains, overlap"):
        inspection.draw_plot("unknown")
