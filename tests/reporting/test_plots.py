from xml.etree import ElementTree

from driprec.reporting.plots import Plot, format_label


def test_names_stay_text_in_svg():
    name = "$a_$ <b>\x00"
    plot = Plot("Title", "Caption", [lambda axes: axes.barh([format_label(name)], [1])])
    assert "$a_$ <b>\\x00" in list(ElementTree.fromstring(plot.render_svg()).itertext())


def test_figure_displays_in_a_notebook():
    figure = Plot("Title", "Caption", [lambda axes: axes.plot([1, 2])]).draw_figure()
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_same_plot_gives_same_svg():
    plot = Plot("Title", "Caption", [lambda axes: axes.plot([[1, 2], [3, 4]], label=["first", "second"])])
    assert plot.render_svg() == plot.render_svg()
