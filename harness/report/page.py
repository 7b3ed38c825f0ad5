"""Render the report as one HTML file that needs no network."""

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined

from harness.report.colors import BACKGROUND, BORDER, DARK_THEME_COLORS, FOREGROUND, MUTED
from harness.report.document import RECOMMENDED_SUFFIX, Document, SortableTable, sanitize_text

_MARKER_GLYPHS = {
    "circle": "●",
    "square": "■",
    "diamond": "◆",
    "plus": "✚",
    "cross": "✖",
    "star": "★",
    "triangle": "▲",
    "triangle-down": "▼",
    "triangle-left": "◀",
    "triangle-right": "▶",
    "hexagon": "⬢",
    "pentagon": "⬟",
    "diamond-tall": "⧫",
}
_CSS_COLORS = {"foreground": FOREGROUND, "muted": MUTED, "border": BORDER, "background": BACKGROUND}


def render_page(document: Document, vega_script: str) -> str:
    """Return `document` as HTML with `vega_script`, the bundled Vega libraries, embedded."""
    environment = Environment(
        loader=PackageLoader("harness.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "get_type_name": lambda value: type(value).__name__,
        "sanitize": sanitize_text,
        "apply_theme": _apply_theme,
        "escape_script": _escape_script,
        "serialize_table": _serialize_table,
    }
    return environment.get_template("report.html.jinja").render(
        document=document,
        vega_script=vega_script,
        marker_glyphs=_MARKER_GLYPHS,
        chart_colors=DARK_THEME_COLORS,
        css_colors=_CSS_COLORS,
        recommended_suffix=RECOMMENDED_SUFFIX,
    )


def _escape_script(json: str) -> str:
    """Escape `json` so that no text in it can close a script element."""
    return json.replace("<", "\\u003c")


def _serialize_table(sortable: SortableTable) -> str:
    columns = zip(sortable.table.rows, sortable.sort_keys, sortable.search_terms, strict=True)
    rows = [
        {"texts": [sanitize_text(str(entry)) for entry in row], "keys": keys, "terms": terms}
        for row, keys, terms in columns
    ]
    return msgspec.json.encode(rows).decode()


def _apply_theme(color: str) -> str:
    if color not in DARK_THEME_COLORS:
        return color
    return f"light-dark({color}, {DARK_THEME_COLORS[color]})"
