"""Formats a table of strings, whose first row is the header, as Markdown and LaTeX."""

import re
from collections.abc import Iterable, Sequence

from imgclf.formatting import UNDEFINED, escape_unprintable_text, join_lines

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # LaTeX parses `[` and `*` after a line break as arguments of `\\`.
    "*": "{*}",
    "−": "$-$",
    "×": r"$\times$",
    "±": r"$\pm$",
    UNDEFINED: "--",
}


def format_markdown_table(rows: Sequence[Sequence[str]], paragraphs: Iterable[str]) -> str:
    header, *body = ([escape_markdown(name), *cells] for name, *cells in rows)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] + ["--:"] * (len(header) - 1), *body)]
    return "\n\n".join(["\n".join(lines), *map(escape_markdown, paragraphs)])


def format_latex_table(rows: Sequence[Sequence[str]], caption: str) -> str:
    escapes = str.maketrans(_LATEX_ESCAPES)
    header, *body = (
        " & ".join(escape_unprintable_text(cell).translate(escapes) for cell in row) + r" \\" for row in rows
    )
    return join_lines(
        r"% Requires \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{escape_unprintable_text(caption).translate(escapes)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    )


def escape_markdown(text: str) -> str:
    # An underscore between alphanumeric characters is not markup.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape_unprintable_text(text))
