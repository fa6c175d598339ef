"""Self-contained HTML pages: escaped text, inline style and plots, no scripts and no requests."""

from base64 import b64encode

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from driprec.reporting.plots import NARROW_INCHES, WIDE_INCHES, Plot


def render_page(package: str, template: str, /, **context: object) -> str:
    """Render `template` from the `templates` directory of `package`. It can extend page.html and import macros.html."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("driprec.reporting")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["data_url"] = _encode_plot
    return environment.get_template(template).render(context)


def _encode_plot(plot: Plot, is_narrow: bool = False) -> str:
    svg = plot.render_svg(NARROW_INCHES if is_narrow else WIDE_INCHES)
    return f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
