"""Render a table as LaTeX."""

import numpy as np

from harness.report.document import BoldText, TableRow, TextTable, sanitize_text
from harness.report.formats import ScoreFormat

_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # LaTeX would parse a bracket or an asterisk after a row's `\\` as its argument.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "−": "$-$",
        "–": "--",
        "²": "$^2$",
        "∞": r"$\infty$",
        "±": r"$\pm$",
        "µ": r"$\mu$",
        "\N{NO-BREAK SPACE}": "~",
    }
)


def format_spread(folds: np.ndarray, score_format: ScoreFormat, mean: float | None = None) -> str:
    """Format the `mean` (by default that of `folds`) ± the standard deviation of `folds`."""
    text = score_format(folds.mean() if mean is None else mean)
    return f"{text} ± {score_format(folds.std(ddof=1))}" if len(folds) > 1 else text


def render_latex(table: TextTable, has_footer: bool = False) -> bytes:
    """Render `table` with booktabs. If it `has_footer`, a rule separates its last row."""
    body = list(map(_render_row, table.rows))
    if has_footer:
        body.insert(-1, r"\midrule")
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{table.alignment}}}",
        r"\toprule",
        _render_row(table.header),
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return ("\n".join(lines) + "\n").encode()


def _render_row(row: TableRow) -> str:
    entries = []
    for entry in row:
        text = sanitize_text(str(entry)).translate(_ESCAPES)
        entries.append(rf"\textbf{{{text}}}" if isinstance(entry, BoldText) else text)
    return " & ".join(entries) + r" \\"
