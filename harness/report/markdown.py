"""Render the report as GitHub-flavored Markdown that links to its figures' files."""

import html
import re
from collections.abc import Iterable, Iterator

from harness.report.document import (
    Alert,
    Block,
    BoldText,
    BulletList,
    CodeBlock,
    CollapsedSection,
    Document,
    Figure,
    FigureTabs,
    Paragraph,
    Section,
    SortableTable,
    TableRow,
    TextTable,
    sanitize_text,
)

FIGURE_DIRECTORY = "figures"

_MARKUP = re.compile(
    r"""
    [\\`*\[\]<>|~$&#]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore inside a word is not emphasis
    | :(?=\S) | (?<=www)\.        # links and emoji
    | ^[-+=]                      # lists and rules
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")


def render_markdown(document: Document) -> str:
    """Return `document` as Markdown."""
    heading = [f"# {escape_markdown(document.title)}", escape_markdown(document.subtitle)]
    return "\n\n".join([*heading, *_render_blocks(document.blocks, 2)]) + "\n"


def get_figure_path(figure: Figure) -> str:
    """Return the path of the SVG file of `figure`, relative to the results directory."""
    return f"{FIGURE_DIRECTORY}/{figure.name}.svg"


def escape_markdown(text: str) -> str:
    """Return `text` as one line that Markdown displays literally."""
    escaped = _MARKUP.sub(r"\\\g<0>", sanitize_text(text).strip())
    return _LIST_NUMBER.sub(r"\1\\\2", escaped)


def _render_blocks(blocks: Iterable[Block], level: int) -> Iterator[str]:
    for block in blocks:
        match block:
            case CollapsedSection():
                yield f"<details><summary>{html.escape(sanitize_text(block.title))}</summary>"
                yield from _render_blocks(block.blocks, level)
                yield "</details>"
            case Section():
                yield f"{'#' * level} {escape_markdown(block.title)}"
                yield from _render_blocks(block.blocks, level + 1)
            case Alert():
                yield f"> {_render_paragraph(block)}"
            case Paragraph():
                yield _render_paragraph(block)
            case BulletList():
                yield "\n".join(f"- {_render_paragraph(item)}" for item in block.items)
            case CodeBlock():
                fence = "`" + max(["``", *re.findall("`+", block.text)], key=len)
                yield f"{fence}{block.language}\n{block.text}\n{fence}"
            case TextTable():
                yield _render_table(block)
            case SortableTable():
                yield f"See {block.file_name}, or sort and filter this table in report.html."
            case Figure():
                yield f"![{escape_markdown(block.title)}]({get_figure_path(block)})"
                yield _render_paragraph(Paragraph(block.caption, f"{block.title}."))
            case FigureTabs():
                yield from _render_blocks(block.main, level)


def _render_paragraph(paragraph: Paragraph) -> str:
    label = f"**{escape_markdown(paragraph.label)}** " if paragraph.label else ""
    return (label + escape_markdown(paragraph.text)).rstrip()


def _render_table(table: TextTable) -> str:
    rule = "".join("|--:" if side == "r" else "|:--" for side in table.alignment) + "|"
    return "\n".join([_render_row(table.header), rule, *map(_render_row, table.rows)])


def _render_row(row: TableRow) -> str:
    entries = []
    for entry in row:
        text = escape_markdown(str(entry))
        entries.append(f"**{text}**" if isinstance(entry, BoldText) else text)
    return f"| {' | '.join(entries)} |"
