"""`figures`: converts the SVG figures of a finished directory to PDF and PNG, for print."""

import os
import re
from pathlib import Path
from typing import Any

from imgclf.errors import UserError
from imgclf.runs.description import read_description
from imgclf.runs.directory import CorruptFileError, is_finished

_PNG_DPI = 300
# Without an opaque background, the PNG encoder darkens translucent colors.
_BACKGROUND = '<rect width="100%" height="100%" fill="#fff"/>'


def export_figures(run: Any) -> list[Path]:
    """Writes a PDF and a 300 dpi PNG beside each SVG file in figures/, and returns their paths.

    `run` is a `Run`, or the output directory of any command that writes a report.
    """
    import vl_convert

    directory = Path(run if isinstance(run, str | os.PathLike) else run.folder)
    description = read_description(directory)
    if not is_finished(directory):
        raise UserError(f"{directory} is unfinished; resume it first: {description['command']}")
    if not (svg_paths := sorted((directory / "figures").glob("*.svg"))):
        raise UserError(f"{directory} has no SVG file in figures/. Specify a directory whose report has figures.")
    output_paths = []
    for svg_path in svg_paths:
        try:
            svg = re.sub("<svg[^>]*>", rf"\g<0>{_BACKGROUND}", svg_path.read_text(encoding="utf-8"), count=1)
            documents = {".pdf": vl_convert.svg_to_pdf(svg), ".png": vl_convert.svg_to_png(svg, ppi=_PNG_DPI)}
        except (UnicodeDecodeError, RuntimeError):
            raise CorruptFileError(svg_path) from None
        for suffix, content in documents.items():
            output_paths.append(svg_path.with_suffix(suffix))
            output_paths[-1].write_bytes(content)
    return output_paths
