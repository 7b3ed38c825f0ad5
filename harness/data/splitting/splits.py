"""Generate and validate the splits. A *unit* is a set of rows that no split separates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from harness.config.schema import SplitSpec
from harness.data.columns.target import Target
from harness.data.messages import format_values, quote_value
from harness.errors import InputError
from harness.formatting import format_count
from harness.records import DataEvent, Split

_MIN_DISTINCT_ROWS_PER_FOLD = 10
_TRAIN, _VALID, _TEST = range(3)
_Subsets = tuple[np.ndarray, np.ndarray, np.ndarray]  # training, validation and test row indexes


@dataclass(frozen=True)
class SplitInput:
    """The properties of a table's rows that constrain its splits.

    Attributes:
        target: The target column.
        duplicate_labels: From 0; equal for rows whose features are identical or nearly so.
        near_duplicate_count: How many of the duplicate rows are not exactly identical.
        groups: Each row's `cv.group`, from 0.
        times: Each row's `cv.time`.
    """

    target: Target
    duplicate_labels: np.ndarray
    near_duplicate_count: int = 0
    groups: np.ndarray | None = None
    times: np.ndarray | None = None


@dataclass(frozen=True)
class SplitConstraints:
    """The input of `make_splits`, with one value for each row.

    Attributes:
        units: The row's unit, from 0.
        classes: The class index to stratify by.
        times: The time. If given, training rows precede validation rows, and those test rows.
        hold_out_units: With `times`, assign the units to folds too. Otherwise only the units that
            first occur in a period are scored, and a panel has none.
    """

    units: np.ndarray
    classes: np.ndarray | None = None
    times: np.ndarray | None = None
    hold_out_units: bool = False


def split_dataset(
    split_input: SplitInput, cv: SplitSpec, seed: int
) -> tuple[tuple[Split, ...], list[DataEvent]]:
    """Split a table, keeping its groups and, if possible, its duplicate rows together.

    Args:
        split_input: The target, duplicate rows, groups and times.
        cv: The requested cross-validation.
        seed: The seed of the random assignment.

    Returns:
        The splits, and events that describe them.

    Raises:
        InputError: A split would have an empty subset, or a constant target or features.
    """
    _validate_request(split_input, cv)
    target, times = split_input.target, split_input.times
    classes = target.y if cv.stratify and target.task == "classification" else None
    has_times_and_groups = times is not None and split_input.groups is not None
    for hold_out_units in (False, True) if has_times_and_groups else (False,):
        for units, duplicates_message in _list_unit_options(split_input, cv):
            rows = SplitConstraints(units, classes, times, hold_out_units)
            splits = make_splits(rows, cv, seed)
            if not (problem := _find_split_problem(splits, split_input, cv)):
                messages = [
                    duplicates_message,
                    _describe_rare_classes(target, cv),
                    _describe_unscored_rows(splits, rows),
                ]
                return splits, [DataEvent("split", message) for message in messages if message]
    raise InputError(f"{problem} {_get_split_advice(split_input, cv)}")


def label_split_units(split_input: SplitInput, cv: SplitSpec) -> np.ndarray:
    """Return each row's unit: its group or set of duplicates in `split_input`, under `cv`."""
    return _list_unit_options(split_input, cv)[0][0]


def make_splits(rows: SplitConstraints, cv: SplitSpec, seed: int) -> tuple[Split, ...]:
    """Return one split of `rows` for each repeat and fold of `cv`, determined by `seed`.

    Raises:
        InputError: `cv.test_size` is too large, or there are too few distinct times.
    """
    row_count = len(rows.units)
    if cv.test_size is not None and _count_test_rows(cv, row_count) >= row_count:
        raise InputError(
            f"cv.test_size={cv.test_size} leaves none of the {row_count:,} rows to train on."
        )
    # RandomState is stable across NumPy releases, and is the generator that scikit-learn uses.
    rng = np.random.RandomState(seed)
    return tuple(
        Split(repeat, fold, train.astype(np.int32), valid.astype(np.int32), test.astype(np.int32))
        for repeat in range(cv.repeats)
        for fold, (train, valid, test) in enumerate(_generate_repeat(rows, cv, rng))
    )


def _validate_request(split_input: SplitInput, cv: SplitSpec) -> None:
    if split_input.times is not None and cv.repeats > 1:
        raise InputError(
            f"cv.time gives the same periods in every repeat; got cv.repeats={cv.repeats}. "
            "Use cv.repeats=1."
        )
    if split_input.duplicate_labels.max() == 0:
        raise InputError("Every feature is constant, so there is nothing to predict from.")
    unit_count, noun = len(split_input.duplicate_labels), "row"
    if split_input.groups is not None:
        unit_count, noun = split_input.groups.max() + 1, "group"
    if cv.test_size is None and split_input.times is None and unit_count < cv.folds:
        raise InputError(
            f"The table has {format_count(unit_count, noun)}, too few for {cv.folds} folds. "
            "Lower cv.folds."
        )


def _list_unit_options(split_input: SplitInput, cv: SplitSpec) -> list[tuple[np.ndarray, str]]:
    """Return (units, message about duplicate rows) pairs, in order of preference."""
    labels, groups = split_input.duplicate_labels, split_input.groups
    row_count, distinct_count = len(labels), labels.max() + 1
    base_units = np.arange(row_count) if groups is None else groups
    if distinct_count == row_count:
        return [(base_units, "")]
    summary = (
        f"Duplicate rows: {row_count - distinct_count:,} with the same features as an earlier row"
    )
    if split_input.near_duplicate_count:
        summary += f", including {format_count(split_input.near_duplicate_count, 'near-duplicate')}"
    if not cv.group_duplicates:
        return [
            (base_units, f"{summary}. They are split independently (cv.group_duplicates=false).")
        ]
    basis = "row" if groups is None else "group only"
    fallback = (
        base_units,
        f"{summary}. Too few rows are distinct to keep them together, so splits are by {basis}.",
    )
    if distinct_count < min(_MIN_DISTINCT_ROWS_PER_FOLD * cv.folds, row_count / 2):
        return [fallback]
    message = f"{summary}. They stay on one side of every split"
    if groups is not None:
        units = _merge_linked_groups(groups, labels)
        if np.bincount(units).max() > max(row_count / cv.folds, 2 * int(np.bincount(groups).max())):
            return [fallback]
        return [(units, f"{message}."), fallback]
    # A unit that is larger than a fold would give the folds different distributions.
    is_frequent = (np.bincount(labels) > row_count / min(cv.folds, 5))[labels]
    if is_frequent.any():
        message += f", except {is_frequent.sum():,} copies of rows too frequent for one fold"
    units = pd.factorize(np.where(is_frequent, distinct_count + base_units, labels))[0]
    return [(units, f"{message}."), fallback]


def _merge_linked_groups(groups: np.ndarray, duplicate_labels: np.ndarray) -> np.ndarray:
    """Return units in which groups that share a duplicate row are merged."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    group_count = groups.max() + 1
    node_count = group_count + duplicate_labels.max() + 1
    edges = (groups, group_count + duplicate_labels)
    graph = coo_array((np.ones(len(groups), bool), edges), shape=(node_count, node_count))
    return pd.factorize(connected_components(graph, directed=False)[1][groups])[0]


def _find_split_problem(splits: tuple[Split, ...], split_input: SplitInput, cv: SplitSpec) -> str:
    """Return a sentence on the first split that cannot be fitted or scored; empty if none."""
    for split in splits:
        subsets = {"training": split.train, "validation": split.valid, "test": split.test}
        for subset, rows in subsets.items():
            if not len(rows) and (subset != "validation" or cv.valid_size):
                return f"Fold {split.fold} would have no {subset} rows."
        if _is_constant(split_input.target.y, split.train):
            return _describe_constant_target(split_input.target, split)
        if _is_constant(split_input.duplicate_labels, split.train):
            return f"No feature varies in the training rows of fold {split.fold}."
    return ""


def _is_constant(values: np.ndarray, rows: np.ndarray) -> bool:
    return np.ptp(values[rows[:100]]) == 0 and np.ptp(values[rows]) == 0


def _describe_constant_target(target: Target, split: Split) -> str:
    value = target.y[split.train[0]]
    if target.classes:
        content = f"one class, {quote_value(target.classes[value])}"
    else:
        content = f"one value, {value:g}"
    return (
        f"In the training rows of fold {split.fold}, the target {quote_value(target.name)} has "
        f"{content}; the whole table has {format_count(np.sum(target.y != value), 'other row')}."
    )


def _get_split_advice(split_input: SplitInput, cv: SplitSpec) -> str:
    key = "cv.folds" if cv.test_size is None else "cv.test_size"
    if split_input.times is not None and split_input.groups is not None:
        return (
            "With cv.time and cv.group, a fold tests later rows of groups that it did not train "
            f"on. Change {key} or cv.valid_size, or use only one of cv.time and cv.group."
        )
    if split_input.times is not None:
        return f"The earliest rows are too few or too similar: lower {key} or cv.valid_size."
    noun = "rows" if split_input.groups is None else "groups"
    return f"Add more {noun}, or change {key} or cv.valid_size."


def _describe_rare_classes(target: Target, cv: SplitSpec) -> str:
    if not target.classes or cv.test_size is not None:
        return ""
    rare = [target.classes[index] for index in np.flatnonzero(np.bincount(target.y) < cv.folds)]
    if not rare:
        return ""
    return f"Classes with fewer rows than folds, which some folds lack: {format_values(rare)}."


def _describe_unscored_rows(splits: tuple[Split, ...], rows: SplitConstraints) -> str:
    if rows.hold_out_units:
        scored_count = sum(len(split.test) for split in splits)
        return (
            "Each fold tests one period of held-out groups, and trains on the earlier rows of "
            f"other groups: {format_count(scored_count, 'test row')} in all."
        )
    last = splits[-1]
    unscored_count = len(rows.units) - len(last.train) - len(last.valid) - len(last.test)
    if not unscored_count:
        return ""
    return (
        "A row is not scored if its group or a duplicate occurs earlier in time: "
        f"{format_count(unscored_count, 'row')} in the last fold."
    )


def _generate_repeat(
    rows: SplitConstraints, cv: SplitSpec, rng: np.random.RandomState
) -> Iterator[_Subsets]:
    if rows.times is not None and rows.hold_out_units:
        return _generate_panel_splits(rows, rows.times, cv, rng)
    if rows.times is not None:
        return _generate_forward_splits(rows.times, rows.units, cv)
    is_unconstrained = rows.classes is None and rows.units.max() + 1 == len(rows.units)
    if cv.test_size is not None and is_unconstrained:
        return _generate_shuffled_holdout(len(rows.units), cv, rng)
    return _generate_stratified_splits(rows, cv, rng)


def _count_test_rows(cv: SplitSpec, row_count: int) -> int:
    assert cv.test_size is not None
    return cv.test_size if isinstance(cv.test_size, int) else math.ceil(cv.test_size * row_count)


def _get_validation_size(cv: SplitSpec, available_count: int) -> int:
    return max(1, round(cv.valid_size * available_count)) if cv.valid_size else 0


def _generate_shuffled_holdout(
    row_count: int, cv: SplitSpec, rng: np.random.RandomState
) -> Iterator[_Subsets]:
    """Yield the rows that `train_test_split` gives, in its order."""
    test, remaining = np.split(rng.permutation(row_count), [_count_test_rows(cv, row_count)])
    valid, train = np.split(remaining, [_get_validation_size(cv, len(remaining))])
    yield train, valid, test


def _generate_stratified_splits(
    rows: SplitConstraints, cv: SplitSpec, rng: np.random.RandomState
) -> Iterator[_Subsets]:
    """Sort the units by class and size, and assign them to the folds round-robin."""
    unit_order, strata = _sort_units(rows, rng)
    unit_ranks = np.empty_like(unit_order)
    unit_ranks[unit_order] = np.arange(len(unit_order))
    row_ranks = unit_ranks[rows.units]
    stratum_starts = np.flatnonzero(np.diff(strata, prepend=-1))
    for test_ranks in _select_test_units(len(unit_order), len(rows.units), cv, rng):
        subsets = np.full(len(unit_order), _TRAIN, np.int8)
        subsets[test_ranks] = _TEST
        is_available = subsets == _TRAIN
        valid_count = _get_validation_size(cv, int(np.count_nonzero(is_available)))
        for stratum in np.split(is_available, stratum_starts[1:]):
            if np.count_nonzero(stratum) == 1:  # the last unit of a class is used for training
                stratum[:] = False
        available = np.flatnonzero(is_available)
        selected = _sample_systematically(len(available), min(valid_count, len(available)), rng)
        subsets[available[selected]] = _VALID
        subsets = subsets.take(row_ranks)
        train, valid, test = (np.flatnonzero(subsets == code) for code in (_TRAIN, _VALID, _TEST))
        yield train, valid, test


def _sort_units(
    rows: SplitConstraints, rng: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """Return the units and their strata: by stratum, then by decreasing size, then at random."""
    sizes, strata = np.bincount(rows.units), _assign_strata(rows)
    order = rng.permutation(len(sizes))
    if sizes.min() < sizes.max():  # the noise mixes units of similar size, so that repeats differ
        magnitudes = (2 * np.log2(sizes) + rng.uniform(size=len(sizes))).astype(np.int8)
        order = order[np.argsort(-magnitudes[order], kind="stable")]
    order = order[np.argsort(strata[order], kind="stable")]
    return order, strata[order]


def _select_test_units(
    unit_count: int, row_count: int, cv: SplitSpec, rng: np.random.RandomState
) -> list[slice] | list[np.ndarray]:
    """Return, for each fold, the indexes of its test units among the sorted units."""
    if cv.test_size is None:
        return [slice(fold, None, cv.folds) for fold in range(cv.folds)]
    test_count = round(_count_test_rows(cv, row_count) * unit_count / row_count)
    return [_sample_systematically(unit_count, max(test_count, 1), rng)]


def _assign_strata(rows: SplitConstraints) -> np.ndarray:
    """Return the frequency rank of each unit's rarest class, which spreads rare classes evenly."""
    if rows.classes is None:
        return np.zeros(rows.units.max() + 1, np.int16)
    ranks = np.argsort(np.argsort(np.bincount(rows.classes), kind="stable")).astype(np.int16)
    strata = np.full(rows.units.max() + 1, len(ranks), np.int16)  # int16 sorts in linear time
    np.minimum.at(strata, rows.units, ranks[rows.classes])
    return strata


def _sample_systematically(length: int, count: int, rng: np.random.RandomState) -> np.ndarray:
    """Return `count` evenly spaced indexes below `length`, from a random offset."""
    if not count:
        return np.empty(0, np.intp)
    return (np.arange(count) * length + rng.randint(length)) // count


def _generate_forward_splits(
    times: np.ndarray, units: np.ndarray, cv: SplitSpec
) -> Iterator[_Subsets]:
    """Yield an expanding window, without the rows whose unit occurs in an earlier subset."""
    order = np.argsort(times, kind="stable")
    row_count = len(order)
    boundaries = np.flatnonzero(times[order][1:] != times[order][:-1]) + 1
    if cv.test_size is None:
        ideal_starts = [row_count * fold // (cv.folds + 1) for fold in range(1, cv.folds + 1)]
    else:
        ideal_starts = [row_count - _count_test_rows(cv, row_count)]
    reserved_count = int(cv.valid_size > 0)  # the first fold's validation rows need a boundary
    if len(boundaries) < len(ideal_starts) + reserved_count:
        raise InputError(
            f"The cv.time column has {len(boundaries) + 1} distinct times; these splits need "
            f"{len(ideal_starts) + reserved_count + 1}. Lower cv.folds, or use a finer time column."
        )
    test_starts = _snap_to_boundaries(ideal_starts, boundaries[reserved_count:])
    for test_start, test_end in zip(test_starts, [*test_starts[1:], row_count], strict=True):
        valid_start = test_start
        if reserved_count:
            ideal_start = test_start - _get_validation_size(cv, test_start)
            [valid_start] = _snap_to_boundaries([ideal_start], boundaries[boundaries < test_start])
        valid, test = order[valid_start:test_start], order[test_start:test_end]
        yield (
            order[:valid_start],
            valid[~np.isin(units[valid], units[order[:valid_start]])],
            test[~np.isin(units[test], units[order[:test_start]])],
        )


def _generate_panel_splits(
    rows: SplitConstraints, times: np.ndarray, cv: SplitSpec, rng: np.random.RandomState
) -> Iterator[_Subsets]:
    """Yield the intersection, subset by subset, of a forward split and a split by unit."""
    forward_splits = _generate_forward_splits(times, np.arange(len(times)), cv)
    unit_splits = _generate_stratified_splits(rows, cv, rng)
    for by_time, by_unit in zip(forward_splits, unit_splits, strict=True):
        train, valid, test = (a[np.isin(a, b)] for a, b in zip(by_time, by_unit, strict=True))
        yield train, valid, test


def _snap_to_boundaries(indexes: list[int], boundaries: np.ndarray) -> list[int]:
    """Return the nearest of `boundaries` for each of `indexes`, strictly increasing."""
    snapped, first = [], 0
    for used_count, index in enumerate(indexes, start=1):
        available = boundaries[first : len(boundaries) - (len(indexes) - used_count)]
        first += int(np.abs(available - index).argmin()) + 1
        snapped.append(int(boundaries[first - 1]))
    return snapped
