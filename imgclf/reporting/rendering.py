"""Renders the HTML and SVG templates. All values except `Markup` are escaped."""

from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from imgclf import formatting
from imgclf.reporting import metric_text, model_text
from imgclf.reporting.dataset_text import format_dataset_statistics, format_duplicate_kind

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: formatting.escape_unprintable_text(value) if type(value) is str else value,
)
_ENVIRONMENT.globals |= {"metric_text": metric_text, "model_text": model_text}
_ENVIRONMENT.filters |= {name: function for name, function in vars(formatting).items() if name.startswith("format_")}
_ENVIRONMENT.filters |= {
    "format_integer": "{:,}".format,
    "format_dataset_statistics": format_dataset_statistics,
    "format_duplicate_kind": format_duplicate_kind,
    "truncate_text": formatting.truncate_text,
}


def render_template(template_name: str, **context: Any) -> Markup:
    return Markup(_ENVIRONMENT.get_template(template_name).render(context))
