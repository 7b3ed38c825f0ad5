"""The errors for unparsable or ambiguous columns, and their combination into one message."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import structs

from harness.config.schema import DataSpec
from harness.data.columns.numerals import MAX_ORDINAL_LEVELS, is_numeric_token
from harness.data.columns.tokens import Tokens
from harness.data.messages import build_append_override, format_overrides, quote_value
from harness.data.table import Table
from harness.errors import AmbiguousInputError, InputError, Overrides

_MAX_INVALID_SHARE = 0.15  # of the rows; a column with more text is categorical
_MAX_INVALID_SHARE_IF_ORDINAL = 0.05
_MAX_PLACEHOLDERS = 5
_MAX_LISTED_DATES = 50


class InvalidValuesError(AmbiguousInputError):
    """A column has values that cannot be parsed. The first resolution is a safe default."""


class MultipleColumnsError(InputError):
    """Several columns cannot be read. `errors` has the error of each."""

    def __init__(self, errors: Sequence[InputError]) -> None:
        super().__init__("\n".join(map(str, errors)))
        self.errors = errors


@dataclass(frozen=True)
class FlaggedTokens:
    """Some tokens of one column, with the errors that can be raised about them.

    Attributes:
        table: The table.
        spec: The `data` keys, which the suggested overrides extend.
        index: The index of the column.
        tokens: The column's tokens as the source spells them.
        mask: Which of the distinct tokens are flagged.
    """

    table: Table
    spec: DataSpec
    index: int
    tokens: Tokens
    mask: np.ndarray

    @property
    def row_count(self) -> int:
        """The number of rows with a flagged token."""
        return int(self.tokens.counts[self.mask].sum())

    def are_errors(self, kind: str) -> bool:
        """Return True if the tokens are errors among `kind` (numbers or dates), not levels."""
        total_rows = self.tokens.counts.sum()
        invalid_count, valid_count = self.mask.sum(), (~self.mask).sum()
        # An ordinal column such as 1, 2, 3, many.
        is_ordinal = valid_count <= MAX_ORDINAL_LEVELS and self.row_count > 2 * invalid_count
        max_share = _MAX_INVALID_SHARE_IF_ORDINAL if is_ordinal else _MAX_INVALID_SHARE
        if self.row_count <= max(max_share * total_rows, 2) and 2 * self.row_count < total_rows:
            return True
        has_many_values = valid_count > max(MAX_ORDINAL_LEVELS, 4 * invalid_count)
        if invalid_count <= _MAX_PLACEHOLDERS and has_many_values:
            return True
        # Numbers with the other decimal mark.
        flagged = self.tokens.distinct.filter(self.mask)
        return kind == "numbers" and bool(is_numeric_token(flagged).all())

    def build_invalid_error(self, kind: str) -> InvalidValuesError:
        """Return the error for tokens that are not `kind`, such as "numbers" or "dates"."""
        row, _ = self.tokens.find_first(self.mask)
        details = f" (one of {self.row_count:,} such cells)" if self.row_count > 1 else ""
        if row == 0 and self.table.separator and not any(self.table.header):
            details += ". If that line holds the column names, add data.header=true to say so"
        max_count = _MAX_LISTED_DATES if kind == "dates" else _MAX_PLACEHOLDERS
        flagged = self.tokens.distinct.filter(self.mask)[: max_count + 1].to_pylist()
        can_list = len(flagged) <= max_count and all(map(str.isprintable, flagged))
        effect = "count such cells as missing"
        if can_list and set(flagged).isdisjoint(self.spec.not_missing):
            default = build_append_override(self.spec, "missing", *dict.fromkeys(flagged))
        elif kind == "dates":
            default, effect = self._add_column_to("drop"), "drop the column"
        else:
            default = self._add_column_to("numbers")
        skip = build_append_override(self.spec, "skip_lines", self.table.get_line_number(row))
        categories = self._add_column_to("categories")
        return InvalidValuesError(
            f"{self._describe_first()} among its {kind}{details}. Correct it, or add "
            f"{format_overrides(default)} to {effect}, {format_overrides(skip)} to skip that "
            f"{self.table.line_noun}, or {format_overrides(categories)} if the column is "
            "categorical.",
            [default, skip, categories] if self.row_count == 1 else [default, categories],
        )

    def build_multiplier_error(self) -> InvalidValuesError:
        """Return the error for a column that mixes 950, 1.2k and 3M."""
        numbers, categories, drop = map(self._add_column_to, ("numbers", "categories", "drop"))
        return InvalidValuesError(
            f"{self._describe_first()} among numbers that k, M or B may multiply. Add "
            f"{format_overrides(numbers)} to read those as thousands, millions and billions, "
            f"{format_overrides(categories)} if the column is categorical, or "
            f"{format_overrides(drop)} to drop it.",
            [numbers, categories, drop],
        )

    def build_currency_error(self) -> AmbiguousInputError:
        """Return the error for a column with several currencies."""
        numbers, drop = map(self._add_column_to, ("numbers", "drop"))
        return AmbiguousInputError(
            f"{self._describe_first()} among another currency. Convert them, add "
            f"{format_overrides(numbers)} to ignore the signs, or add {format_overrides(drop)} "
            "to drop the column.",
            [numbers, drop],
        )

    def build_decimal_error(self, mark: str) -> AmbiguousInputError:
        """Return the error for a `mark` that may separate decimals or thousands."""
        return AmbiguousInputError(
            f"{self._describe_first()}, where {mark!r} could mark decimals or thousands. Add "
            "data.decimal=point or data.decimal=comma to name the decimal mark.",
            [{"data.decimal": "point"}, {"data.decimal": "comma"}],
        )

    def build_date_order_error(self, *orders: str) -> AmbiguousInputError:
        """Return the error for dates that are valid under each of `orders`."""
        resolutions = [{"data.date_order": order} for order in orders]
        fields = " or the ".join(order.removesuffix("_first") for order in orders)
        return AmbiguousInputError(
            f"{self._describe_first()}, and no date there shows whether the {fields} comes first. "
            f"Add {' or '.join(map(format_overrides, resolutions))} to say which.",
            resolutions,
        )

    def build_format_error(self, reason: str) -> InvalidValuesError:
        """Return the error for a column that must be reformatted, as `reason` explains."""
        drop = self._add_column_to("drop")
        return InvalidValuesError(
            f"{self._describe_first()} {reason}, or add {format_overrides(drop)} to drop the "
            "column.",
            [drop],
        )

    def _add_column_to(self, key: str) -> Overrides:
        return build_append_override(self.spec, key, self.table.get_column_reference(self.index))

    def _describe_first(self) -> str:
        row, token = self.tokens.find_first(self.mask)
        name = quote_value(self.table.names[self.index])
        return f"On {self.table.describe_row(row)}, column {name} has {quote_value(token)}"


@dataclass
class ErrorCollector:
    """Accumulates a table's errors over several attempts to read it.

    One error can hide another, so each attempt applies the first resolution of every earlier error.

    Attributes:
        spec: The user's `data` keys.
        errors: The errors so far.
        options: For each error its resolutions, whose lists hold only the items that they add.
        is_resolvable: Whether overrides can resolve every error.
    """

    spec: DataSpec
    errors: list[InputError] = field(default_factory=list)
    options: list[list[Overrides]] = field(default_factory=list)
    is_resolvable: bool = True

    @property
    def resolved_spec(self) -> DataSpec:
        """`spec` with the first resolution of each error applied."""
        changes = {
            key.removeprefix("data."): tuple(value) if isinstance(value, list) else value
            for key, value in self._merge_overrides(self._defaults).items()
            if key.startswith("data.")
        }
        return structs.replace(self.spec, **changes)

    def add_error(self, error: InputError) -> bool:
        """Record `error`, and return True if an attempt with `resolved_spec` can get further."""
        previous_spec, applied = self.resolved_spec, self._defaults
        errors = error.errors if isinstance(error, MultipleColumnsError) else [error]
        new_options = [
            [_subtract_spec(resolution, previous_spec) for resolution in item.resolutions]
            if isinstance(item, AmbiguousInputError)
            else []
            for item in errors
        ]
        all_options = [option for options in new_options for option in options]
        for item, options in zip(errors, new_options, strict=True):
            if options and (options[0] in applied or [] in options[0].values()):
                self.is_resolvable = False  # the resolution is already applied, without effect
                if self.errors:
                    continue
            self.is_resolvable &= bool(options)
            self.errors.append(item)
            # Prefer an option that several columns share, such as skipping a row of units.
            self.options.append(sorted(options, key=lambda option: all_options.count(option) == 1))
        return self.is_resolvable and self.resolved_spec != previous_spec

    def build_error(self, name: str) -> InputError:
        """Return one error that lists all errors of the dataset `name` and resolves them together.

        Its first resolution has the first option of each error. An error without a safe default
        adds a resolution for each of its other options.
        """
        if len(self.errors) == 1:
            return self.errors[0] if self.is_resolvable else InputError(str(self.errors[0]))
        lines = [f"Found {len(self.errors)} problems in {name}:"]
        lines += ["- " + str(error).replace("\n", "\n  ") for error in self.errors]
        if not self.is_resolvable:
            return InputError("\n".join(lines))
        defaults = self._defaults
        resolutions, labels = [self._merge_overrides(defaults)], ["Apply the suggested overrides"]
        for index, (error, options) in enumerate(zip(self.errors, self.options, strict=True)):
            if isinstance(error, InvalidValuesError) or not isinstance(error, AmbiguousInputError):
                continue
            if error.labels:
                labels[0] += f". {error.labels[0]}"
            for number, option in enumerate(options[1:], start=1):
                others = [*defaults[:index], *defaults[index + 1 :]]
                if (resolution := self._merge_overrides([*others, option])) not in resolutions:
                    resolutions.append(resolution)
                    default_label = f"Or, with {format_overrides(option)}"
                    labels.append(error.labels[number] if error.labels else default_label)
        lines.append(f"To resolve all of them, add {format_overrides(resolutions[0])}")
        return AmbiguousInputError("\n".join(lines), resolutions, labels)

    @property
    def _defaults(self) -> list[Overrides]:
        return [options[0] for options in self.options if options]

    def _merge_overrides(self, options: Iterable[Overrides]) -> Overrides:
        """Combine `options`: lists extend those of `spec`, and the last scalar value wins."""
        merged: dict[str, Any] = {}
        for option in options:
            for key, value in option.items():
                if isinstance(value, list):
                    items = merged.get(key, _get_list(self.spec, key))
                    value = list(dict.fromkeys([*items, *value]))
                merged[key] = value
        return merged


def _subtract_spec(overrides: Overrides, spec: DataSpec) -> Overrides:
    """Return `overrides` without the list items that `spec` already has."""
    result = dict(overrides)
    for key, value in overrides.items():
        if isinstance(value, list):
            result[key] = [item for item in value if item not in _get_list(spec, key)]
    return result


def _get_list(spec: DataSpec, key: str) -> tuple[object, ...]:
    return getattr(spec, key.removeprefix("data."), ())
