"""Renders the HTML templates."""

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tta_bench.resources import PACKAGE_DATA_DIRECTORY


def render_template(name: str, /, **values: object) -> str:
    """Return the template `name` filled with `values`, which are escaped."""
    environment = Environment(
        loader=FileSystemLoader(PACKAGE_DATA_DIRECTORY / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name).render(**values)
