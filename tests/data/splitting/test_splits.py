from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from tests.data.tables import get_load_error, join_messages, load_table, make_noise_frame

RNG = np.random.default_rng(0)


def get_subsets(split):
    return split.train, split.valid, split.test


def are_units_intact(dataset, units):
    sides = (
        [set(np.asarray(units)[rows]) for rows in get_subsets(split)] for split in dataset.splits
    )
    return all(not (a & b or a & c or b & c) for a, b, c in sides)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    counts=st.lists(st.integers(5, 80), min_size=2, max_size=5),
    folds=st.integers(2, 7),
    seed=st.integers(0, 2**32 - 1),
)
def test_folds_cover_the_rows_and_balance_the_classes(counts, folds, seed):
    y = np.repeat(np.arange(len(counts)), counts)
    dataset = load_table(
        make_noise_frame(len(y), y=y), {"folds": folds}, seed, task="classification"
    )
    tested = np.concatenate([split.test for split in dataset.splits])
    assert sorted(tested) == list(range(len(y)))
    for split in dataset.splits:
        assert sorted(np.concatenate(get_subsets(split))) == list(range(len(y)))
        assert abs(len(split.valid) - (len(y) - len(split.test)) / 5) < 1
        in_test = np.bincount(y[split.test], minlength=len(counts))
        assert np.abs(in_test - np.array(counts) / folds).max() < 1
        assert len(set(y[split.train])) == len(counts)


def test_the_seed_determines_the_splits_and_repeats_differ():
    def list_test_rows(seed):
        return [
            tuple(split.test)
            for split in load_table(make_noise_frame(), {"repeats": 2}, seed).splits
        ]

    assert list_test_rows(0) == list_test_rows(0)
    assert len({*list_test_rows(0), *list_test_rows(1)}) == 20


@pytest.mark.parametrize("test_size", [0.25, 120])
def test_a_plain_holdout_is_train_test_split(test_size):
    cv = {"test_size": test_size, "valid_size": 0, "stratify": False, "group_duplicates": False}
    [split] = load_table(None, cv, 28, loader="sklearn.datasets.load_iris").splits
    train, test = train_test_split(np.arange(150), test_size=test_size, random_state=28)
    assert [rows.tolist() for rows in get_subsets(split)] == [train.tolist(), [], test.tolist()]


def test_a_stratified_holdout_for_each_repeat():
    dataset = load_table(make_noise_frame(y=[0] * 150 + [1] * 50), {"test_size": 40, "repeats": 3})
    assert [np.bincount(dataset.y[split.test]).tolist() for split in dataset.splits] == [
        [30, 10]
    ] * 3


@pytest.mark.parametrize("cv", [{"repeats": 2}, {"test_size": 0.3}])
def test_identical_rows_stay_on_one_side_whatever_their_targets(cv):
    source = RNG.integers(0, 200, 500)
    frame = (
        make_noise_frame(sparse=np.resize([np.nan, 0], 200))
        .iloc[source]
        .assign(y=RNG.integers(0, 2, 500))
    )
    dataset = load_table(frame, cv)
    assert are_units_intact(dataset, source)
    assert f"Duplicate rows: {500 - len(set(source))} " in join_messages(dataset)


def test_a_table_of_few_distinct_rows_is_split_by_row():
    dataset = load_table(make_noise_frame(a=RNG.integers(0, 2, 200), b=RNG.integers(0, 4, 200)))
    assert [len(split.test) for split in dataset.splits] == [40] * 5
    assert "splits are by row" in join_messages(dataset)


def test_a_frequent_row_does_not_overfill_a_fold():
    source = np.concatenate([np.zeros(300, int), np.arange(1, 101).repeat(2)])
    dataset = load_table(make_noise_frame().iloc[source].assign(y=RNG.normal(size=500)))
    assert max(len(split.test) for split in dataset.splits) <= 105
    assert are_units_intact(dataset, np.where(source == 0, -np.arange(500), source))


def test_groups_stay_together_and_are_not_a_feature():
    groups = RNG.geometric(0.1, 300)
    frame = make_noise_frame(300, clinic=[f"c{n}" for n in groups], y=RNG.integers(0, 2, 300))
    dataset = load_table(frame, {"group": "clinic", "repeats": 2})
    assert are_units_intact(dataset, groups)
    assert dataset.features == ("a", "b")
    assert "clinic" in load_table(frame, {"group": "clinic"}, keep=["clinic"]).features


def test_identical_rows_in_different_groups_stay_together():
    source, groups = np.r_[np.arange(180), np.arange(0, 200, 10)], np.arange(200) // 2
    dataset = load_table(make_noise_frame().iloc[source].assign(g=groups), {"group": "g"})
    assert are_units_intact(dataset, groups)
    assert are_units_intact(dataset, source)


@pytest.mark.parametrize("cv", [{}, {"test_size": 0.2}])
@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%G-W%V"])
def test_training_precedes_validation_and_test_in_time(cv, date_format):
    weeks = RNG.integers(0, 60, 200)
    dates = pd.Timestamp("2023-06-05") + pd.to_timedelta(weeks * 7, "D")
    dataset = load_table(make_noise_frame(when=dates.strftime(date_format)), cv | {"time": "when"})
    assert len(dataset.splits) == (1 if cv else 5)
    for split in dataset.splits:
        assert weeks[split.train].max() < weeks[split.valid].min()
        assert weeks[split.valid].max() < weeks[split.test].min()
    assert sum(map(len, get_subsets(dataset.splits[-1]))) == 200


def test_time_and_groups_together():
    times, groups = np.arange(200), np.arange(200) // 7
    dataset = load_table(make_noise_frame(t=times, g=groups), {"time": "t", "group": "g"})
    assert are_units_intact(dataset, groups)
    assert all(split.valid.max() < split.test.min() for split in dataset.splits)


@pytest.mark.parametrize("cv", [{}, {"folds": 2}, {"test_size": 0.25}, {"valid_size": 0}])
@pytest.mark.parametrize("is_classification", [False, True])
def test_a_panel_tests_later_times_of_held_out_groups(cv, is_classification):
    times, groups = np.divmod(np.arange(24 * 40), 40)
    frame = make_noise_frame(len(times), t=times, g=groups)
    if is_classification:
        frame["y"] = frame.y > 0
    dataset = load_table(frame, cv | {"time": "t", "group": "g"})
    assert are_units_intact(dataset, groups)
    for split in dataset.splits:
        subsets = [rows for rows in get_subsets(split) if len(rows)]
        assert len(subsets) == (2 if "valid_size" in cv else 3)
        assert all(times[a].max() < times[b].min() for a, b in pairwise(subsets))
    tested = np.concatenate([split.test for split in dataset.splits])
    assert len(set(tested)) == len(tested)
    assert len(set(groups[tested])) == (10 if "test_size" in cv else 40)


def test_a_class_with_fewer_rows_than_folds_is_trained_on_whenever_it_is_not_tested():
    dataset = load_table(make_noise_frame(y=["rare"] * 2 + ["usual"] * 198))
    assert all(0 in dataset.y[split.train] for split in dataset.splits)
    assert "fewer rows than folds" in join_messages(dataset)


@pytest.mark.parametrize(
    ("columns", "cv", "cause"),
    [
        ({"y": [1] + [0] * 199}, {}, "has one class"),
        ({"y": [0] * 100 + [1] * 100, "t": range(200)}, {"time": "t"}, "The earliest rows"),
        ({"g": np.arange(200) % 3}, {"group": "g"}, "3 groups, too few for 5 folds"),
        ({"g": np.arange(200) % 2}, {"group": "g", "folds": 2}, "no validation rows"),
        ({"t": np.arange(200) % 4}, {"time": "t"}, "4 distinct times"),
        ({"t": ["early", "late"] * 100}, {"time": "t"}, "needs dates or numbers"),
        ({"t": range(200)}, {"time": "t", "repeats": 2}, "cv.repeats=1"),
        ({}, {"test_size": 200}, "leaves none"),
        ({}, {"group": "y"}, "names the target"),
        ({}, {"group": "aa"}, "cv.group=a"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_splits_that_cannot_be_fitted_are_refused(columns, cv, cause):
    assert cause in get_load_error(make_noise_frame(**columns), cv)
