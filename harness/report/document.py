"""The report's content, independent of the output format. All text is plain, never markup."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from harness.report.charts import Spec, serialize_chart
from harness.report.colors import Style

RECOMMENDED_SUFFIX = "(recommended)"

# Characters that XML forbids, that break a line, or that reverse the text direction.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def sanitize_text(text: str) -> str:
    """Return `text` with line breaks and control characters replaced by spaces."""
    return _UNPRINTABLE.sub(" ", text)


def capitalize_first_letter(text: str) -> str:
    """Capitalize `text` without lowercasing the rest, which preserves "ROC AUC"."""
    return text[:1].upper() + text[1:]


def make_slug(text: str) -> str:
    """Return a form of `text` that is safe in a file name or URL. It may not be unique."""
    return re.sub("[^a-z0-9_]+", "-", text.lower())[:40].strip("-")


@dataclass(frozen=True)
class Paragraph:
    """`text`, after an optional bold `label`."""

    text: str
    label: str = ""


@dataclass(frozen=True)
class Alert(Paragraph):
    """A warning that affects how far the scores can be trusted."""


@dataclass(frozen=True)
class Footnote(Paragraph):
    """Secondary text in a small font."""


@dataclass(frozen=True)
class BulletList:
    """An unordered list of `items`."""

    items: Sequence[Paragraph]


@dataclass(frozen=True)
class CodeBlock:
    """Source `text` in the given `language`."""

    text: str
    language: str


@dataclass(frozen=True)
class AlgorithmLabel:
    """A table entry with an algorithm's `name`, the marker of its `style`, and its status."""

    name: str
    style: Style
    is_recommended: bool = False

    def __str__(self) -> str:
        return f"{self.name} {RECOMMENDED_SUFFIX}" if self.is_recommended else self.name


class BoldText(str):
    """A table entry in bold."""


type TableRow = Sequence[str | AlgorithmLabel]


@dataclass(frozen=True)
class TextTable:
    """A `header` and `rows`; `alignment` has "l" or "r" for each column."""

    header: Sequence[str]
    rows: Sequence[TableRow]
    alignment: str


@dataclass(frozen=True)
class SortableTable:
    """A long table that the HTML page sorts and filters.

    Attributes:
        table: The displayed text.
        sort_keys: A key for each entry; NaN and None sort last.
        search_terms: For each row, the space-separated terms that the filter matches.
        file_name: The data file to which Markdown refers instead.
    """

    table: TextTable
    sort_keys: Sequence[Sequence[float | str | None]]
    search_terms: Sequence[str]
    file_name: str


@dataclass(frozen=True)
class Figure:
    """A Vega-Lite `chart` with its `title` and `caption`; `name` is a unique file name stem."""

    name: str
    title: str
    caption: str
    chart: Spec

    @cached_property
    def specification(self) -> str:
        """The complete Vega-Lite specification as JSON."""
        return serialize_chart(self.chart)


@dataclass(frozen=True)
class FigureTabs:
    """Figures that the page shows one at a time. Markdown has `main`, and omits `page_only`."""

    main: Sequence[Figure]
    page_only: Sequence[Figure]


@dataclass(frozen=True)
class Section:
    """`blocks` under a `title`. The table of contents lists the sections with an `anchor`."""

    title: str
    blocks: Sequence[Block]
    anchor: str = ""


@dataclass(frozen=True)
class CollapsedSection(Section):
    """A section whose blocks are hidden until the reader expands it."""


type Block = (
    Paragraph | BulletList | CodeBlock | TextTable | SortableTable | Figure | FigureTabs | Section
)


@dataclass(frozen=True)
class Document:
    """A whole report: its `title`, `subtitle` and `blocks`."""

    title: str
    subtitle: str
    blocks: Sequence[Block]


def iter_main_figures(blocks: Iterable[Block]) -> Iterator[Figure]:
    """Yield the figures in `blocks` that are also written as files."""
    for block in blocks:
        match block:
            case Figure():
                yield block
            case FigureTabs():
                yield from block.main
            case Section():
                yield from iter_main_figures(block.blocks)
