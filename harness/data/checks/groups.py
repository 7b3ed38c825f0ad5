"""Detect groups of dependent rows, such as one patient's visits, that a model can recognize."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from harness.data.checks.context import CheckContext
from harness.data.checks.probe_model import ProbeSample, ProbeScore, get_probe_size
from harness.data.checks.time_order import is_calendar_number
from harness.data.columns.features import is_entity_name
from harness.data.columns.roles import read_groups
from harness.data.columns.schema import CategoryReader
from harness.errors import InputError

_SCREENED_ROWS = 20_000
_MAX_SCREENED_COLUMNS = 50
_MAX_PROBED_COLUMNS = 3
_PROBED_ROWS = 3000
_MIN_PROBED_GROUPS = 100
_MIN_GROUPS = 20  # a column with fewer values is a category, unless each value has one label
_MIN_LABELED_GROUPS = 8
_MIN_PAIRS = 15
# Similarity of two rows of one group: 0 is that of unrelated rows, and 1 is equality.
_MIN_TARGET_SIMILARITY = 0.15
_MIN_ATTRIBUTE_SIMILARITY = 0.7
_MIN_ATTRIBUTE_SIMILARITY_FEW_GROUPS = 0.9
_SAME_CLASS_SIMILARITY = 0.85
_SAME_VALUE_SIMILARITY = 0.98
_MIN_BASELINE_SHARE = 0.1
_MIN_BASELINE_SHARE_MEASUREMENT = 0.25  # a measurement is seldom an identifier
_MAX_EXACT_INTEGER = 2**53
# Kinds of column, from the least to the most likely to be an identifier.
_MEASUREMENT, _CALENDAR_NUMBER, _INTEGER, _LABEL = range(4)


@dataclass(frozen=True)
class GroupCandidate:
    """A column whose values may identify groups.

    Attributes:
        column: Its index in the source table.
        attributes: The features that are nearly constant within a group, the most constant first.
        has_constant_target: Whether the target is nearly constant within a group.
        identifier_features: The features that are this column, or a relabeling of it.
        is_measurement: Whether it has fractional values.
        priority: Candidates with a higher value are probed first.
    """

    column: int
    attributes: list[int]
    has_constant_target: bool
    identifier_features: list[int]
    is_measurement: bool
    priority: float


@dataclass(frozen=True)
class GroupDependence:
    """A candidate whose `grouped` score is materially worse than its `shuffled` score.

    Attributes:
        candidate: The group column.
        groups: Each row's group, from 0; -1 where it is missing.
        grouped: The score on unseen groups.
        shuffled: The score on random folds.
        is_identifier_only: True if the column determines the target and no other feature
            identifies the groups. The data then cannot distinguish an identifier from a leak.
    """

    candidate: GroupCandidate
    groups: np.ndarray
    grouped: ProbeScore
    shuffled: ProbeScore
    is_identifier_only: bool = False


def find_group_dependence(
    context: CheckContext, leak_features: Collection[int], time_columns: Collection[int]
) -> GroupDependence | None:
    """Return the most likely column whose groups score materially worse when they are held out.

    Args:
        context: The table.
        leak_features: Features that are suspected of leaking the target.
        time_columns: Columns to skip, because the time check covers them.
    """
    candidates = [c for c in _find_candidates(context) if c.column not in time_columns]
    candidates.sort(key=lambda candidate: -candidate.priority)
    for candidate in candidates[:_MAX_PROBED_COLUMNS]:
        if dependence := _probe_candidate(context, candidate, leak_features):
            return dependence
    return None


def sample_whole_groups(context: CheckContext, groups: np.ndarray) -> np.ndarray:
    """Return the row indexes of a random sample of `groups`.

    Rows that are sampled individually from a long table would seldom share a group.
    """
    rows = context.probe_rows[groups[context.probe_rows] >= 0]
    row_count = min(_PROBED_ROWS, get_probe_size(context))
    sizes = np.bincount(groups[rows])
    order = np.random.default_rng(0).permutation(len(sizes))
    group_count = max(sizes[order].cumsum().searchsorted(row_count) + 1, _MIN_PROBED_GROUPS)
    return rows[np.isin(groups[rows], order[:group_count])][:row_count]


def _probe_candidate(
    context: CheckContext, candidate: GroupCandidate, leak_features: Collection[int]
) -> GroupDependence | None:
    groups = read_groups(context.create_interpreter(), candidate.column)
    rows, identifiers = sample_whole_groups(context, groups), candidate.identifier_features
    required_features = [*identifiers, *candidate.attributes[:10]]
    full_sample = ProbeSample.from_rows(context, rows, required_features)
    min_share = _MIN_BASELINE_SHARE_MEASUREMENT if candidate.is_measurement else _MIN_BASELINE_SHARE
    # A leak hides the difference, but an attribute of the groups can be mistaken for a leak.
    samples = [full_sample]
    if leak_features:
        samples.insert(0, full_sample.drop_features(leak_features))
    for sample in samples:
        # What a model learns from the identifier itself is an ordinary categorical effect.
        anonymous = sample.drop_features(identifiers)
        grouped, shuffled = anonymous.score_shuffled(groups[rows]), anonymous.score_shuffled()
        # A numeric identifier, such as a height, may also be predictive for unseen groups.
        if grouped.is_worse_than(shuffled, min_share) and (
            not identifiers
            or sample.score_shuffled(groups[rows]).is_worse_than(shuffled, min_share)
        ):
            random_rows = context.probe_rows[groups[context.probe_rows] >= 0][: len(rows)]
            if len(np.unique(groups[random_rows])) > 2 * len(np.unique(groups[rows])):
                # The sample has few of the table's groups, which understates the grouped score.
                random_sample = ProbeSample.from_rows(context, random_rows, required_features)
                scores = (
                    random_sample.drop_features(
                        set(random_sample.features) - set(variant.features)
                    ).score_shuffled(groups[random_rows])
                    for variant in (anonymous, sample)
                )
                grouped = min(scores, key=lambda score: score.relative_loss)
            if grouped.relative_loss > shuffled.relative_loss + min_share:
                return GroupDependence(candidate, groups, grouped, shuffled)
    if candidate.has_constant_target and identifiers:
        for sample in samples:
            encoded = sample.encode_categories(identifiers)
            grouped, shuffled = encoded.score_shuffled(groups[rows]), encoded.score_shuffled()
            if grouped.is_worse_than(shuffled, min_share):
                return GroupDependence(candidate, groups, grouped, shuffled, True)
    return None


@dataclass(frozen=True)
class _RowPairs:
    """Rows, each paired with a row of its own group and with one of an adjacent value's group."""

    first: np.ndarray
    same_group: np.ndarray
    adjacent_group: np.ndarray
    group_count: int

    @classmethod
    def from_values(cls, values: np.ndarray) -> _RowPairs | None:
        """Return None if `values` have too few groups, a dominant group or many missing values."""
        order = np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))]
        _, starts, sizes = np.unique(values[order], return_index=True, return_counts=True)
        ties = np.flatnonzero(values[order][1:] == values[order][:-1])
        if len(sizes) < _MIN_LABELED_GROUPS or len(ties) < _MIN_PAIRS:
            return None
        if 3 * sizes.max() > len(order) or len(order) < 0.8 * len(values):
            return None
        next_groups = starts.searchsorted(ties, side="right")
        next_groups[next_groups == len(starts)] -= 2
        adjacent = starts[next_groups] + ties % sizes[next_groups]
        return cls(order[ties], order[ties + 1], order[adjacent], len(sizes))

    def compute_similarities(self, X: np.ndarray, is_categorical: np.ndarray) -> np.ndarray:
        """Return, for each column of `X`, 1 - (distance within) / (distance between groups).

        The groups compared are adjacent, so a column that is only correlated gets about 0.
        """
        subset = slice(None, None, len(self.first) // 2000 + 1)
        first, adjacent = X[self.first[subset]], X[self.adjacent_group[subset]]
        within = _compute_distance(first, X[self.same_group[subset]], is_categorical)
        between = _compute_distance(first, adjacent, is_categorical)
        has_support = np.count_nonzero(first != adjacent, axis=0) >= max(10, len(first) / 10)
        return np.where(has_support, 1 - within / np.where(between > 0, between, 1), 0)


@dataclass(frozen=True)
class _ScreenedColumn:
    """A column whose groups have similar targets, with its `values` in the screened rows."""

    column: int
    values: np.ndarray
    pairs: _RowPairs
    target_similarity: float
    is_text: bool
    kind: int

    def is_attribute_of(self, other: _ScreenedColumn) -> bool:
        """Return True if this is a number, such as a year, that the identifier `other` fixes."""
        if self.kind == _LABEL or other._sort_key <= self._sort_key:
            return False
        first, second = self.values[other.pairs.first], self.values[other.pairs.same_group]
        return bool(np.mean((first < second) | (first > second)) < 0.02)

    @property
    def _sort_key(self) -> tuple[int, int, int]:
        return self.kind, self.pairs.group_count, -self.column


def _find_candidates(context: CheckContext) -> Iterator[GroupCandidate]:
    """Yield the columns within whose groups other features, or the target, are constant."""
    rows = context.shuffled_rows[: max(context.get_sample_size(_SCREENED_ROWS), 2000)]
    rows = rows[~pd.Series(context.units[rows]).duplicated()]  # duplicates agree in every feature
    X, y = context.X[rows], context.y[rows]
    target = y if context.is_classification else pd.Series(y).rank().to_numpy()
    screened_columns = _screen_columns(context, rows, target)
    if not screened_columns:
        return
    is_categorical = np.isin(np.arange(X.shape[1]), context.features.categorical)
    ranks = pd.DataFrame(X).rank().fillna(0).to_numpy()
    feature_columns = np.array(context.features.column_indexes)
    for screened in screened_columns:
        if any(map(screened.is_attribute_of, screened_columns)):
            continue
        similarities = screened.pairs.compute_similarities(ranks, is_categorical)
        is_own = feature_columns == screened.column
        identifiers = [
            int(feature)
            for feature in np.flatnonzero(is_own | (similarities == 1))
            if is_own[feature]
            or _is_relabeling(X[:, feature], screened.values, is_categorical[feature])
        ]
        similarities[identifiers] = 0
        has_many_groups = screened.pairs.group_count >= _MIN_GROUPS
        threshold = (
            _MIN_ATTRIBUTE_SIMILARITY if has_many_groups else _MIN_ATTRIBUTE_SIMILARITY_FEW_GROUPS
        )
        attribute_count = np.sum(similarities >= threshold)
        attributes = np.argsort(-similarities, kind="stable")[:attribute_count].tolist()
        has_constant_target = _has_constant_target(screened, target, context.is_classification)
        if sum([has_many_groups, bool(attributes), has_constant_target]) >= 2:
            is_measurement = screened.kind == _MEASUREMENT
            priority = screened.target_similarity + similarities[attributes].sum()
            priority += screened.is_text / 2 - is_measurement
            yield GroupCandidate(
                screened.column,
                attributes,
                has_constant_target,
                identifiers,
                is_measurement,
                priority,
            )


def _screen_columns(
    context: CheckContext, rows: np.ndarray, target: np.ndarray
) -> list[_ScreenedColumn]:
    """Return the columns whose groups have the most similar `target` (classes or ranks)."""
    is_classification = context.is_classification
    random_distance = _compute_distance(target, np.roll(target, 1), is_classification)
    if not random_distance:
        return []
    screened_columns = []
    for column, values in _generate_repeating_columns(context, rows):
        pairs = _RowPairs.from_values(values)
        if pairs is None:
            continue
        within, between = (
            1 - _compute_distance(target[pairs.first], target[others], is_classification)
            / random_distance
            for others in (pairs.same_group, pairs.adjacent_group)
        )  # fmt: skip
        # A numeric target that is a smooth function of the column: a leak, dropped or not.
        is_leak = not is_classification and within >= _SAME_VALUE_SIMILARITY and between >= 0.9
        if within >= _MIN_TARGET_SIMILARITY and not is_leak:
            is_text = _is_text_column(context, column)
            kind = _classify_column(context.get_column_name(column), values, is_text)
            screened_columns.append(
                _ScreenedColumn(column, values, pairs, float(within), is_text, kind)
            )
    screened_columns.sort(key=lambda screened: -screened.target_similarity)
    return screened_columns[:_MAX_SCREENED_COLUMNS]


def _generate_repeating_columns(
    context: CheckContext, rows: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (column, its values in `rows`) for features and dropped columns that have ties."""
    X, unparsed_columns = context.X[rows], list(context.dropped_columns)
    sorted_X = np.sort(X, axis=0)
    tie_counts = (sorted_X[1:] == sorted_X[:-1]).sum(axis=0)
    value_counts = (sorted_X[1:] > sorted_X[:-1]).sum(axis=0) + 1
    for feature in np.flatnonzero(tie_counts >= _MIN_PAIRS):
        column = context.features.column_indexes[feature]
        if abs(sorted_X[len(X) // 2, feature]) >= _MAX_EXACT_INTEGER:  # float64 merges such ids
            unparsed_columns.append(column)
        elif value_counts[feature] >= _MIN_LABELED_GROUPS:
            yield column, X[:, feature]
    for column in unparsed_columns:
        cells = context.columns.get_cells(column)
        if not cells.is_text and column in context.dropped_columns:
            values = cells.to_floats()[rows]
            if not (np.abs(values) >= _MAX_EXACT_INTEGER).any():
                yield column, values
                continue
        with suppress(InputError, NotImplementedError):  # a type that Arrow cannot count
            if cells.is_encoded or pc.count_distinct(cells.column.take(rows)).as_py() < len(rows):
                yield column, _read_dropped_column(context, column)[rows]


def _read_dropped_column(context: CheckContext, column: int) -> np.ndarray:
    """Return the numbers that a text column spells, or else a code for each of its labels."""
    interpreter = context.create_interpreter()
    groups = read_groups(interpreter, column)
    with suppress(InputError):
        parsed = interpreter.read_numeric(column, interpreter.get_cells(column))
        if parsed and not (np.abs(parsed.values) >= _MAX_EXACT_INTEGER).any():
            return parsed.values
    return np.where(groups < 0, np.nan, groups)


def _is_text_column(context: CheckContext, column: int) -> bool:
    if reader := context.features.schema.readers.get(context.get_column_name(column)):
        return isinstance(reader, CategoryReader)
    return context.columns.get_cells(column).is_text


def _classify_column(name: str, values: np.ndarray, is_text: bool) -> int:
    distinct = np.unique(values[np.isfinite(values)])
    if (distinct % 1).any():
        return _MEASUREMENT
    is_numbering = distinct[0] in (0, 1) and distinct[-1] <= len(distinct)
    if is_text or is_numbering or is_entity_name(name):
        return _LABEL
    return _CALENDAR_NUMBER if is_calendar_number(distinct) else _INTEGER


def _has_constant_target(
    screened: _ScreenedColumn, target: np.ndarray, is_classification: bool
) -> bool:
    threshold = _SAME_CLASS_SIMILARITY if is_classification else _SAME_VALUE_SIMILARITY
    if screened.target_similarity < threshold:
        return False
    # In a number that is merely predictive, adjacent values have equally similar targets.
    [similarity] = screened.pairs.compute_similarities(target[:, None], np.array(is_classification))
    return screened.is_text or bool(similarity > 0.5)


def _compute_distance(
    first: np.ndarray, second: np.ndarray, is_categorical: bool | np.ndarray
) -> np.ndarray:
    """Return each column's mismatch rate if it is categorical, else its mean squared distance."""
    return np.where(is_categorical, first != second, (first - second) ** 2).mean(axis=0)


def _is_relabeling(attribute: np.ndarray, groups: np.ndarray, is_categorical: bool) -> bool:
    """Return True if `attribute`, constant within `groups`, is just their name or number."""
    distinct = np.unique(attribute[np.isfinite(attribute)])
    if len(distinct) != len(np.unique(groups[~np.isnan(groups)])):
        return False
    return is_categorical or ((distinct % 1 == 0).all() and np.ptp(distinct) < 1.5 * len(distinct))
