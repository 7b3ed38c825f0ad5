"""Select the feature columns: drop identifiers, empty columns and unused text; parse the rest."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
import pyarrow.compute as pc

from harness.data.columns.ambiguous_values import MultipleColumnsError
from harness.data.columns.compound_values import count_distinct_parts, find_part_pattern
from harness.data.columns.dates import is_date_token
from harness.data.columns.inference import ColumnInterpreter, ParsedColumn
from harness.data.columns.numerals import find_common_unit, is_numeric_token
from harness.data.columns.schema import (
    CategoryReader,
    DateReader,
    NumberReader,
    Reader,
    Schema,
    TextReader,
)
from harness.data.columns.target import find_target
from harness.data.columns.tokens import Cells, Tokens
from harness.data.dataset import FeatureMatrix, build_matrix
from harness.data.messages import format_append_override, format_values
from harness.data.table import TableOrigin
from harness.errors import InputError
from harness.formatting import format_count
from harness.records import DataEvent, Texts

# The reasons to drop a column, as messages give them.
_EMPTY, _IDENTIFIER, _FREE_TEXT = "empty", "row identifiers", "free text"

_HEAD_ROWS = slice(1000)
_MAX_CODE_ROWS = 20_000  # the first rows show whether a column holds codes or words
_MAX_ORIGIN_TOKENS = 1000
_MIN_DISTINCT_SHARE = 0.9  # below 1, because duplicate rows duplicate their identifiers
_MIN_PHRASE_LEVELS = 50
_MIN_PHRASE_WORDS = 2.5  # on average
_MIN_UNSPACED_TEXT_LENGTH = 6  # characters
# The scripts that are written without spaces between words.
_UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_ID_WORDS = {"id", "uid", "uuid", "guid", "pk", "rowid", "rowname", "rownames"}
_INDEX_NAMES = {"", "#", "index", "idx", "row", "row index", "index level 0", "level 0"}
# These suffixes also occur in the names of measurements: Reynolds number, uric acid.
_POSSIBLE_ID_NAME = re.compile(r".*(id|\b(no|nr|num|number|code|key|serial|ref))")
_MEASUREMENT_WORD = re.compile(
    "age|year|yr|month|week|day|date|hour|minute|second|time|period|cycle|step|epoch|dose|depth"
    "|distance|length|height|size|weight|temp|temperature|speed|angle|count|score|rank|price"
    "|experience|tenure|duration|quantity|amount|income|salary|cost|mileage|elevation|altitude"
    "|area|volume|pressure|width|mass|load|mm|cm|km|mg|kg|ml|sqft|percent"
)


@dataclass(frozen=True)
class Features:
    """The parsed feature columns.

    Attributes:
        matrix: Their values.
        column_indexes: The index of each in the table.
        schema: Their readers.
        events: Their counts and types, and the columns that were dropped.
        texts: The strings to which `matrix` refers.
    """

    matrix: FeatureMatrix
    column_indexes: tuple[int, ...]
    schema: Schema
    events: tuple[DataEvent, ...]
    texts: Texts

    @property
    def categorical(self) -> tuple[int, ...]:
        """The indexes of the categorical features."""
        readers = enumerate(self.schema.readers.values())
        return tuple(feature for feature, reader in readers if isinstance(reader, CategoryReader))

    def drop_free_text(self) -> Features:
        """Return the features without the columns of free text, which are the last ones."""
        count = len(self.column_indexes) - len(self.schema.text_columns)
        X, missing_counts = self.matrix.X[:, :count], self.matrix.missing_counts[:count]
        return replace(
            self,
            matrix=replace(self.matrix, X=X, missing_counts=missing_counts),
            column_indexes=self.column_indexes[:count],
            schema=replace(self.schema, readers=dict(islice(self.schema.readers.items(), count))),
        )


def read_features(
    columns: ColumnInterpreter, reserved: set[int], source_row_count: int
) -> Features:
    """Parse every column that can be a feature.

    Args:
        columns: The table's interpreter.
        reserved: The indexes of the columns with another role, such as the target.
        source_row_count: The number of rows before any were dropped, to detect row numbers.

    Raises:
        InputError: No feature remains, or some columns cannot be read. All are named.
    """
    table, spec = columns.table, columns.spec
    dropped = table.find_columns(spec.drop, "data.drop")
    kept = table.find_columns(spec.keep, "data.keep")
    if conflicts := sorted(dropped & kept):
        names = format_values([table.names[index] for index in conflicts])
        raise InputError(f"Both data.drop and data.keep name {names}. Remove it from one of them.")
    kept |= columns.declared_categories
    parsed: dict[int, ParsedColumn] = {}
    indexes_by_reason: defaultdict[str, list[int]] = defaultdict(list)
    errors = []
    for index in sorted(set(range(len(table.names))) - reserved - dropped):
        try:
            result = _read_feature(columns, index, index in kept, source_row_count)
            if columns.features != "none":
                result = _refine_feature(columns, index, result)
        except InputError as error:
            errors.append(error)
            continue
        if isinstance(result, str):
            indexes_by_reason[result].append(index)
            columns.discard_events(index)
        else:
            parsed[index] = result
    if errors:
        raise MultipleColumnsError(errors)
    events = _describe_dropped_columns(columns, indexes_by_reason)
    if not parsed:
        messages = ["The table has no feature column left.", *(event.message for event in events)]
        if dropped_names := [table.names[index] for index in sorted(dropped - reserved)]:
            messages.append(f"Dropped by data.drop: {format_values(dropped_names)}.")
        raise InputError(" ".join(messages))
    parsed = dict(sorted(parsed.items(), key=lambda item: isinstance(item[1].reader, TextReader)))
    readers = {table.names[index]: column.reader for index, column in parsed.items()}
    matrix = build_matrix([column.get_values for column in parsed.values()], table.row_count)
    schema = Schema(readers, columns.missing, _build_origin(columns, readers))
    indexes = tuple(parsed)
    texts = dict(schema.get_level_texts()) | {
        feature: columns.get_cells(indexes[feature]).labels.distinct.to_pylist()
        for feature in schema.text_columns
    }
    return Features(matrix, indexes, schema, (*_describe_features(readers, matrix), *events), texts)


def is_entity_name(name: str) -> bool:
    """Return True if the column name `name` starts or ends with a word such as "id"."""
    words = _split_name(name)
    return bool(words) and bool(_ID_WORDS & {words[0], words[-1]})


def _read_feature(
    columns: ColumnInterpreter, index: int, is_kept: bool, source_row_count: int
) -> ParsedColumn | str:
    """Return the parsed column, or the reason to drop it."""
    cells, name = columns.get_cells(index), columns.table.header[index]
    if durations := columns.read_durations(index, cells):
        return durations
    if not is_kept and index not in columns.declared_numbers:
        # Before parsing, which is slow, and which one letter in an identifier would abort.
        reason = _classify_text_sample(cells)
        if not reason and cells.is_text and is_entity_name(name):
            reason = _classify_text(cells.labels)
        if reason:
            return reason
    is_categorical = columns.is_declared_category(index, cells)
    parsed = None if is_categorical else columns.read_numeric(index, cells)
    if is_kept:
        return parsed or columns.read_categories(index, cells)
    if parsed is None:
        if not len(cells.labels.distinct):
            return _EMPTY
        return _classify_text(cells.labels) or columns.read_categories(index, cells)
    if np.isnan(head := parsed.get_values(_HEAD_ROWS)).all() and np.isnan(parsed.values).all():
        return _EMPTY
    if not name and index == 0 and any(columns.table.header[:-1]):
        name = "index"  # pandas and R save the index without a name
    # The first rows rule out most columns cheaply.
    has_distinct_integers = not (np.floor(head) < head).any() and 2 * len(np.unique(head)) >= len(
        head
    )
    is_candidate = isinstance(parsed.reader, NumberReader) and has_distinct_integers
    if is_candidate and _is_numeric_identifier(name, parsed.values, source_row_count):
        return _IDENTIFIER
    return parsed


def _refine_feature(
    columns: ColumnInterpreter, index: int, result: ParsedColumn | str
) -> ParsedColumn | str:
    """Mark compound codes and, under `features=auto`, text in the `result` of `_read_feature`."""
    is_category = isinstance(result, ParsedColumn) and isinstance(result.reader, CategoryReader)
    cells, name = columns.get_cells(index), columns.table.header[index]
    if not (cells.is_text and (is_category or result in (_IDENTIFIER, _FREE_TEXT))):
        return result
    is_auto = columns.features == "auto"
    head = Cells(cells.column[:_MAX_CODE_ROWS], cells.missing).labels
    may_be_text = is_auto and index not in columns.declared_categories and _has_phrases(head)
    if may_be_text and (not is_category or _classify_text(cells.labels)):
        return ParsedColumn(TextReader(), TextReader().read(cells).__getitem__)
    if result == _IDENTIFIER and not is_entity_name(name) and _are_attribute_codes(head):
        result = columns.read_categories(index, cells)
    if isinstance(result, str) or not isinstance(reader := result.reader, CategoryReader):
        return result
    pattern = "" if reader.parsed_decimal else find_part_pattern(reader.levels)
    has_phrases = is_auto and len(reader.levels) >= _MIN_PHRASE_LEVELS and _has_phrases(head)
    return replace(result, reader=replace(reader, part_pattern=pattern, has_phrases=has_phrases))


def _has_phrases(labels: Tokens) -> bool:
    """Return True if `labels` have several words on average."""
    if not len(sample := labels.get_sample()):
        return False
    word_count = pc.mean(pc.list_value_length(pc.utf8_split_whitespace(sample))).as_py()
    character_count = pc.mean(pc.count_substring_regex(sample, _UNSPACED_SCRIPT)).as_py()
    return word_count >= _MIN_PHRASE_WORDS or character_count >= _MIN_UNSPACED_TEXT_LENGTH


def _are_attribute_codes(labels: Tokens) -> bool:
    """Return True for compound codes of which every part repeats, unlike a serial number."""
    levels = labels.distinct.to_pylist()
    pattern = find_part_pattern(levels)
    return bool(pattern) and 2 * max(count_distinct_parts(levels, pattern)) <= len(levels)


def _is_numeric_identifier(name: str, values: np.ndarray, source_row_count: int) -> bool:
    """Return True if a numeric column only identifies rows. Being sorted is not evidence."""
    words = _split_name(name)
    # Case matters: "X" is R's name for saved row numbers.
    is_measurement = name in ("x", "t") or any(
        _MEASUREMENT_WORD.fullmatch(word.removesuffix("s")) for word in words
    )
    if is_measurement and not is_entity_name(name):
        return False
    present = values[np.isfinite(values)]
    distinct = np.sort(present)
    distinct = distinct[np.diff(distinct, prepend=-np.inf) > 0]
    if len(distinct) < _MIN_DISTINCT_SHARE * len(present) or 2 * len(present) < len(values):
        return False
    if (distinct % 1 != 0).any():
        return False
    if is_entity_name(name) or (name and " ".join(words) in _INDEX_NAMES):
        return True
    is_dense = distinct[-1] - distinct[0] < 1.05 * source_row_count
    if _POSSIBLE_ID_NAME.fullmatch(" ".join(words)):
        has_fixed_length = distinct[0] >= 10_000 and distinct[-1] < 10 * distinct[0]
        return is_dense or (has_fixed_length and len(distinct) == len(present))
    if len(distinct) < 30:  # so few values can be distinct by chance
        return distinct[0] in (0, 1) and bool((np.diff(present) == 1).all())
    return is_dense and (distinct[0] in (0, 1) or len(distinct) >= 200)


def _classify_text(labels: Tokens) -> str | None:
    """Return `_IDENTIFIER` or `_FREE_TEXT` for a text column whose values rarely repeat."""
    distinct_count, present_count = len(labels.distinct), labels.counts.sum()
    if present_count < min(30, len(labels.rows) / 2) or distinct_count < 0.5 * present_count:
        return None
    is_nearly_unique = distinct_count >= _MIN_DISTINCT_SHARE * present_count
    word_counts = pc.list_value_length(pc.utf8_split_whitespace(labels.get_sample()))
    if pc.mean(word_counts).as_py() >= (3 if is_nearly_unique else 5):
        return _FREE_TEXT
    return _IDENTIFIER if is_nearly_unique and 2 * present_count >= len(labels.rows) else None


def _classify_text_sample(cells: Cells) -> str | None:
    """Apply `_classify_text` to a sample of a long column, which is slow to dictionary-encode."""
    row_count = len(cells.column)
    if row_count < 100_000 or not cells.is_text or cells.is_encoded:
        return None
    # If a tenth of the rows were duplicates, a sample of this size would hold about ten pairs.
    rows = np.random.default_rng(0).choice(row_count, int(10 * row_count**0.5), replace=False)
    labels = Cells(cells.column.take(rows), cells.missing).labels
    if len(labels.distinct) < len(rows):
        return None
    sample = labels.get_sample()
    if is_numeric_token(sample).any() or is_date_token(sample).any() or find_common_unit(sample):
        return None
    return _classify_text(labels)


def _split_name(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", spaced.casefold())


def _build_origin(columns: ColumnInterpreter, readers: dict[str, Reader]) -> TableOrigin:
    table, target_index = columns.table, find_target(columns.table, columns.spec)
    levels = (
        reader.levels[:_MAX_ORIGIN_TOKENS]
        for reader in readers.values()
        if isinstance(reader, CategoryReader)
    )
    non_ascii_tokens = (token for token in chain(table.names, *levels) if not token.isascii())
    return TableOrigin(
        table.names,
        target_index,
        has_header=any(name for index, name in enumerate(table.header) if index != target_index),
        separator=table.separator,
        encoding=table.encoding,
        sheet=table.sheet,
        non_ascii_tokens=tuple(islice(non_ascii_tokens, _MAX_ORIGIN_TOKENS)),
    )


def _describe_dropped_columns(
    columns: ColumnInterpreter, indexes_by_reason: dict[str, list[int]]
) -> list[DataEvent]:
    table, events = columns.table, []
    for reason, indexes in indexes_by_reason.items():
        if reason == _EMPTY:  # a trailing separator makes an unnamed empty column: omit it
            names, advice = tuple(table.names[i] for i in indexes if table.header[i]), ""
        else:
            names = tuple(table.names[index] for index in indexes)
            references = map(table.get_column_reference, indexes[:8])
            advice = f" ({format_append_override(columns.spec, 'keep', *references)} undoes that)"
        if names:
            message = f"Dropped as {reason}: {format_values(names)}{advice}."
            events.append(DataEvent("dropped_columns", message, names))
    return events


def _describe_features(readers: dict[str, Reader], matrix: FeatureMatrix) -> list[DataEvent]:
    message = f"{format_count(len(matrix.X), 'row')} and {format_count(len(readers), 'feature')}"
    phrases = {
        CategoryReader: "categories in",
        DateReader: "dates, as numbers, in",
        TextReader: "text in",
    }
    for kind, phrase in phrases.items():
        if names := [name for name, reader in readers.items() if isinstance(reader, kind)]:
            message += f"; {phrase} {format_values(names)}"
    events = [DataEvent("shape", f"{message}.")]
    counts = matrix.missing_counts
    if incomplete := tuple(name for name, count in zip(readers, counts, strict=True) if count):
        message = f"{format_count(counts.sum(), 'missing value')}, in {format_values(incomplete)}."
        events.append(DataEvent("shape", message, incomplete))
    return events
