"""HTML rendering, shared by the reports on scans and on studies."""

import base64
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import jinja2

from tomoscope import __version__
from tomoscope.rendering.formatting import format_timestamp

MAX_PANEL_COUNT = 12
TABLE_DIGITS = 4


def render_page(template_name: str, **context: Any) -> str:
    """Render a template with autoescaping, and with a footer that names the date and the software versions."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tomoscope.workflows.report"),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "torch"))
    software = f"tomoscope {__version__} (Python {platform.python_version()}, {libraries})"
    provenance = f"{format_timestamp(datetime.now(UTC))}, by {software}"
    return environment.get_template(template_name).render(provenance=provenance, **context)


def encode_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
