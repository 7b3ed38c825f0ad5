"""Infer whether a column holds numbers, dates or categories, and parse it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.config.schema import DataSpec
from harness.data.columns import dates, numerals
from harness.data.columns.ambiguous_values import FlaggedTokens
from harness.data.columns.compound_values import are_durations, parse_durations
from harness.data.columns.schema import CategoryReader, DateReader, NumberReader, Reader
from harness.data.columns.tokens import ALL_ROWS, Cells, MissingTokens, Tokens, match_pattern
from harness.data.messages import format_append_override, format_values, quote_value
from harness.data.table import Table
from harness.errors import InputError
from harness.formatting import format_count
from harness.records import DataEvent, FeatureMode


@dataclass(frozen=True)
class ParsedColumn:
    """A training column after type inference.

    Attributes:
        reader: Parses the same column in new rows.
        get_values: Returns the values for a slice of the rows, without copying the whole column.
    """

    reader: Reader
    get_values: Callable[[slice], np.ndarray]

    @cached_property
    def values(self) -> np.ndarray:
        """The values of all rows."""
        return self.get_values(ALL_ROWS)


class ColumnInterpreter:
    """Parses the columns of one table, and records an event for each inference worth reporting.

    Args:
        table: The raw table.
        spec: The user's `data` keys.
        parse_bounds: Whether bounds such as ">20" are numbers, and not text.
        features: The sweep's `features`. Unless it is "none", durations are numbers.
    """

    def __init__(
        self,
        table: Table,
        spec: DataSpec,
        parse_bounds: bool = True,
        features: FeatureMode = "none",
    ) -> None:
        self.table, self.spec, self.parse_bounds = table, spec, parse_bounds
        self.features = features
        self.missing = MissingTokens.from_spec(spec)
        self.declared_categories = table.find_columns(spec.categories, "data.categories")
        self.declared_numbers = table.find_columns(spec.numbers, "data.numbers")
        self._columns_by_template: defaultdict[str, list[str]] = defaultdict(list)

    def get_cells(self, index: int) -> Cells:
        """Return the cells of column `index`."""
        return Cells(self.table.columns[index], self.missing)

    def get_raw_cells(self, index: int) -> Cells:
        """Return column `index` as the source spells it, which may read the file again."""
        cells = self.get_cells(index)
        is_unparsed = cells.is_text and self.table.separator
        return cells if is_unparsed else Cells(self.table.get_raw_column(index), self.missing)

    def flag_tokens(self, index: int, tokens: Tokens, mask: np.ndarray) -> FlaggedTokens:
        """Return the distinct `tokens` of column `index` where `mask` is true, to report them."""
        return FlaggedTokens(self.table, self.spec, index, tokens, mask)

    def get_events(self) -> list[DataEvent]:
        """Return the parsing events so far. Columns with the same message share one event."""
        return [
            DataEvent("parsing", template.replace("{}", format_values(names), 1), tuple(names))
            for template, names in self._columns_by_template.items()
            if names
        ]

    def discard_events(self, index: int) -> None:
        """Remove column `index`, which has been dropped, from the events."""
        for names in self._columns_by_template.values():
            names[:] = [name for name in names if name != self.table.names[index]]

    def read_numeric(
        self, index: int, cells: Cells, allow_bounds: bool = True
    ) -> ParsedColumn | None:
        """Parse the `cells` of column `index` as numbers or dates.

        Args:
            index: The index of the column.
            cells: Its cells.
            allow_bounds: False where the exact value matters, as in a target or a weight.

        Returns:
            The parsed column, or None if it is categorical.

        Raises:
            InputError: Some cells are invalid or ambiguous.
        """
        if index in self.declared_categories:
            return None
        parse_bounds = self.parse_bounds and allow_bounds
        if not cells.is_text:
            reader = DateReader() if cells.is_date else NumberReader(self.table.decimal or ".")
            return ParsedColumn(reader, cells.to_floats)
        tokens = cells.numeric_tokens
        if index in self.declared_numbers:
            return self._read_numbers(index, tokens, parse_bounds)
        if not len(tokens.distinct):
            if len(cells.labels.distinct):
                return None
            return ParsedColumn(NumberReader(), np.full(len(tokens.rows), np.nan).__getitem__)
        if pattern := self.table.date_patterns.get(self.table.header[index]):
            return self._read_dates(index, tokens, pattern)
        sample = tokens.get_sample()
        if not np.isnan(numerals.parse_booleans(sample)).any():
            values = numerals.parse_booleans(tokens.distinct)
            if np.isnan(values).any():
                return None
            return ParsedColumn(NumberReader(), partial(tokens.expand_to_rows, values))
        number_count = numerals.is_numeric_token(sample).sum()
        if dates.is_date_token(sample).sum() > number_count:
            return self._read_dates(index, tokens)
        if number_count or numerals.find_common_unit(sample):
            return self._read_numbers(index, tokens, parse_bounds)
        return None

    def read_durations(self, index: int, cells: Cells) -> ParsedColumn | None:
        """Parse the `cells` of column `index` as durations such as "2h 30m"; None if they are not.

        Raises:
            InputError: A few cells among durations are invalid.
        """
        if self.features == "none" or not cells.is_text or index in self.declared_categories:
            return None
        if not are_durations((tokens := cells.numeric_tokens).get_sample()):
            return None
        seconds, is_lenient = parse_durations(tokens.distinct), index in self.declared_numbers
        invalid = self.flag_tokens(index, tokens, np.isnan(seconds))
        if invalid.row_count and not is_lenient:
            self._check_invalid_tokens(invalid, "durations")
            return None
        self._add_event(index, "Read as durations, in seconds: {}.")
        reader = NumberReader(is_lenient=is_lenient, is_duration=True)
        return ParsedColumn(reader, partial(tokens.expand_to_rows, seconds))

    def is_declared_category(self, index: int, cells: Cells) -> bool:
        """Return True if the source types the `cells` of column `index` as categorical.

        The columns of a text file are dictionary-encoded only for speed.
        """
        return cells.is_encoded and not self.table.separator and index not in self.declared_numbers

    def read_categories(self, index: int, cells: Cells) -> ParsedColumn:
        """Convert the `cells` of column `index` to category codes."""
        reader = CategoryReader.fit(cells.labels, is_literal=index in self.declared_categories)
        if not cells.is_text:
            reader = replace(reader, parsed_decimal=self.table.decimal or ".")
        if reader.aliases:
            alias, level = next(iter(reader.aliases.items()))
            reference = self.table.get_column_reference(index)
            override = format_append_override(self.spec, "categories", reference)
            self._add_event(
                index,
                f"Spellings of one label are merged in {{}}, such as {quote_value(alias)} and "
                f"{quote_value(level)} ({override} keeps them apart).",
            )
        codes = reader.encode_labels(cells.labels)
        return ParsedColumn(reader, partial(cells.labels.expand_to_rows, codes))

    def _add_event(self, index: int, template: str) -> None:
        """Record an event for column `index`. The `{}` in `template` stands for column names."""
        self._columns_by_template[template].append(self.table.names[index])

    def _read_numbers(self, index: int, raw: Tokens, parse_bounds: bool) -> ParsedColumn | None:
        is_lenient = index in self.declared_numbers
        unit, has_multipliers = self._infer_unit(index, raw)
        if has_multipliers:
            tokens = numerals.expand_multipliers(raw)
        else:
            tokens = numerals.strip_unit(raw, unit)
        directions = np.zeros(len(tokens.distinct))
        if parse_bounds and not _are_signed_grades(tokens.get_sample()):
            tokens, directions = numerals.split_bounds(tokens)
        decimal, values = self._parse_numbers(index, tokens)
        invalid = self.flag_tokens(index, raw, np.isnan(values))
        kind = f"numbers of {quote_value(unit)}" if unit else "numbers"
        if invalid.row_count and not is_lenient:
            if unit:
                raise invalid.build_invalid_error(kind)
            self._check_invalid_tokens(invalid, kind)
            return None
        if invalid.row_count:
            if invalid.mask.all():
                raise InputError(
                    f"Column {quote_value(self.table.names[index])} holds no numbers, only text "
                    f"like {format_values(raw.distinct[:3].to_pylist())}. "
                    "Remove it from data.numbers."
                )
            cell_count = format_count(invalid.row_count, "cell")
            self._add_event(index, f"Counted as missing: {cell_count} of {{}} without {kind}.")
        if not is_lenient and (is_foreign := numerals.find_other_currencies(tokens)).any():
            raise self.flag_tokens(index, raw, is_foreign).build_currency_error()
        if has_multipliers:
            self._add_event(index, "In {}, k, M and B are thousands, millions and billions.")
        elif unit:
            self._add_event(index, f"Read as {kind}: {{}}.")
        bound_offset = numerals.compute_bound_offset(values, directions)
        values = numerals.shift_bounds(values, directions, bound_offset)
        if (is_bound := (directions != 0) & ~invalid.mask).any():
            example = quote_value(raw.find_first(is_bound)[1])
            self._add_event(
                index, f"In {{}}, a bound such as {example} is a number just beyond its limit."
            )
        values[np.isin(values, self.missing.numbers)] = np.nan
        signs = numerals.extract_currency_signs(tokens.get_sample()).drop_null().to_pylist()
        reader = NumberReader(
            decimal,
            is_lenient,
            has_thousands=_has_substring(tokens.distinct, numerals.OTHER_MARK[decimal]),
            unit=unit,
            has_multipliers=has_multipliers,
            is_percent=_has_substring(tokens.distinct, "%"),
            currency=signs[0] if signs and not is_lenient else "",
            parses_bounds=parse_bounds,
            bound_offset=bound_offset,
        )
        return ParsedColumn(reader, partial(tokens.expand_to_rows, values))

    def _infer_unit(self, index: int, tokens: Tokens) -> tuple[str, bool]:
        """Return the unit of the numbers, and whether they have multipliers instead."""
        sample, is_declared = tokens.get_sample(), index in self.declared_numbers
        unit, units = numerals.find_common_unit(sample), numerals.count_units(sample)
        if is_declared:
            if not unit and 2 * units.total() > len(sample):
                unit = units.most_common(1)[0][0]
            units = units or numerals.count_units(tokens.distinct)
        is_numeric_column = is_declared or len(sample) > numerals.MAX_ORDINAL_LEVELS
        if not (is_numeric_column and numerals.are_multipliers(units)):
            return unit, False
        # One multiplier throughout only scales the column, so it is treated as a unit.
        is_bare = numerals.is_numeric_token(tokens.distinct)
        has_unit = numerals.is_numeric_token(numerals.strip_unit(tokens, unit).distinct)
        has_unit &= ~is_bare | match_pattern(tokens.distinct, "0")
        expanded = numerals.expand_multipliers(tokens)
        has_other_scale = ~has_unit & numerals.is_numeric_token(expanded.distinct)
        if not has_other_scale.any() or 2 * (has_unit | has_other_scale).sum() <= len(has_unit):
            return unit, False
        if is_declared:
            return "", True
        if not unit and (has_other_scale & ~is_bare).any():
            has_other_scale &= ~is_bare
        raise self.flag_tokens(index, tokens, has_other_scale).build_multiplier_error()

    def _parse_numbers(self, index: int, tokens: Tokens) -> tuple[str, np.ndarray]:
        """Return the column's decimal mark, and the value of each distinct token under it."""
        if decimal := numerals.detect_decimal_mark(tokens.get_sample()):
            return decimal, numerals.parse_numbers(tokens.distinct, decimal)
        by_point, by_comma = (numerals.parse_numbers(tokens.distinct, mark) for mark in ".,")
        point_failures, comma_failures = np.isnan(by_point).sum(), np.isnan(by_comma).sum()
        is_ambiguous = np.isfinite(by_point) & np.isfinite(by_comma) & (by_point != by_comma)
        if point_failures != comma_failures:
            decimal = "." if point_failures < comma_failures else ","
        elif is_ambiguous.any() and 2 * point_failures < len(is_ambiguous):
            decimal = self._resolve_decimal_mark(index, tokens, is_ambiguous)
        else:
            decimal = self.spec.decimal_mark or self.table.decimal or "."
        return decimal, by_point if decimal == "." else by_comma

    def _resolve_decimal_mark(self, index: int, tokens: Tokens, is_ambiguous: np.ndarray) -> str:
        """Return the decimal mark of a column like 1,234 that is valid under both marks."""
        if self.spec.decimal_mark:
            return self.spec.decimal_mark
        mark = "," if "," in tokens.distinct[is_ambiguous.argmax()].as_py() else "."
        decimal = self.table.decimal or numerals.infer_decimal_mark(self._sample_text_columns())
        has_integers = match_pattern(tokens.distinct, r"-?[1-9]\d{0,2}").any()
        if has_integers and match_pattern(tokens.distinct, r".*[.,]\d\d0").any():
            # A format that writes 987.000 as 987 would not keep the trailing zero of 1.230.
            decimal = None if decimal == mark else numerals.OTHER_MARK[mark]
        elif decimal == mark and match_pattern(tokens.distinct, r"[1-9]\d\d").any():
            decimal = None
        should_report = (mark, decimal) != (".", ".")
        if mark == "." and is_ambiguous.all() and (not decimal or self.table.separator == ","):
            decimal = mark  # only the scale is affected, and other CSV parsers do the same
        if not decimal:
            raise self.flag_tokens(index, tokens, is_ambiguous).build_decimal_error(mark)
        if should_report:
            role = "the decimal mark" if mark == decimal else "separating thousands"
            self._add_event(
                index,
                f"In {{}}, {mark!r} is read as {role} "
                f"(data.decimal={'comma' if decimal == '.' else 'point'} says otherwise).",
            )
        return decimal

    def _sample_text_columns(self) -> list[pa.Array]:
        heads = (Cells(column[:1000], self.missing) for column in self.table.columns)
        return [cells.numeric_tokens.distinct for cells in heads if cells.is_text]

    def _read_dates(self, index: int, tokens: Tokens, pattern: str = "") -> ParsedColumn | None:
        flag, text = partial(self.flag_tokens, index, tokens), tokens.distinct
        first_year = dates.find_first_year(text, pattern)
        by_day, by_month = dates.parse_dates(text, first_year or dates.DEFAULT_FIRST_YEAR, pattern)
        day_first = {"day_first": True, "month_first": False}.get(self.spec.date_order or "")
        is_order_declared = day_first is not None or bool(pattern)
        if np.isnan(by_day).sum() != np.isnan(by_month).sum():
            day_first = bool(np.isnan(by_day).sum() < np.isnan(by_month).sum())
        values = by_day if day_first else by_month
        if np.isnan(values).any():
            self._check_invalid_tokens(flag(np.isnan(values)), "dates")
            return None
        all_dates = flag(np.isfinite(values))
        if not is_order_declared and dates.is_year_first(text):
            raise all_dates.build_format_error(
                "where the year seems to come first. Write the dates as YYYY-MM-DD, "
                "set data.date_order if the year comes last"
            )
        if not pattern and dates.is_month_and_day(text):
            raise all_dates.build_format_error(
                "where the number could be a day or a year. Write the years in full"
            )
        if (lacks_hours := dates.find_times_without_hours(text)).any():
            raise flag(lacks_hours).build_format_error(
                "among times with seconds, so it may lack its hours. Write them all as H:MM:SS"
            )
        if first_year is None:
            raise all_dates.build_format_error(
                "among two-digit years that span a century. Write the years in full"
            )
        if day_first is None and (is_ambiguous := np.abs(by_day - by_month) > 0).any():
            raise flag(is_ambiguous).build_date_order_error("day_first", "month_first")
        if first_year != dates.DEFAULT_FIRST_YEAR:
            century = f"{first_year} to {first_year + 99}"
            self._add_event(index, f"Two-digit years in {{}} are read as {century}.")
        reader = DateReader(day_first, first_year, pattern)
        return ParsedColumn(reader, partial(tokens.expand_to_rows, values))

    def _check_invalid_tokens(self, invalid: FlaggedTokens, kind: str) -> None:
        """Raise if the `invalid` tokens are errors. Otherwise the column is categorical."""
        if invalid.are_errors(kind):
            raise invalid.build_invalid_error(kind)
        if 2 * invalid.row_count <= invalid.tokens.counts.sum():
            self._add_event(invalid.index, f"Read as categories, having text among {kind}: {{}}.")


def _are_signed_grades(tokens: pa.Array) -> bool:
    """Return True for grades like 2-, 2 and 2+, in which "2+" is not a bound."""
    return bool(match_pattern(tokens, r"\d+-").any() and match_pattern(tokens, r"\d+\+").any())


def _has_substring(tokens: pa.Array, substring: str) -> bool:
    return bool(pc.any(pc.match_substring(tokens, substring)).as_py())
