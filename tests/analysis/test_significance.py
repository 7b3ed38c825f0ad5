from dataclasses import replace

import numpy as np
import pytest

from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.significance import compare_pairwise
from tests.analysis.synthetic import build_dataset_record, build_synthetic_sweep


def build_board(**options):
    return build_leaderboards(build_synthetic_sweep(**options))[0]


def list_worse_algorithms(board):
    comparisons = compare_pairwise(board, board.entries[0])
    return [
        comparison.entry.algorithm
        for comparison in comparisons
        if comparison.is_significantly_worse
    ]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_large_difference_is_significant(task):
    board = build_board(datasets={"t": build_dataset_record(task)}, algorithms={"a": 0.2, "b": 0.0})
    assert (board.entries[0].algorithm, list_worse_algorithms(board)) == ("b", ["a"])


def test_an_equal_algorithm_is_not_significantly_worse():
    assert list_worse_algorithms(build_board()) == ["lightgbm"]


def test_one_split_gives_no_interval_and_no_significance():
    board = build_board(
        datasets={"t": build_dataset_record(folds=1)}, algorithms={"a": 0.3, "b": 0.0}
    )
    assert not list_worse_algorithms(board) and np.isnan(board.entries[0].score.low)


def test_the_familywise_error_is_controlled_for_a_leader_selected_afterwards():
    """The errors have the correlation that the corrected t assumes."""
    [board] = build_leaderboards(
        build_synthetic_sweep(
            datasets={"t": build_dataset_record("regression")},
            algorithms=dict.fromkeys("abcdefg", 0),
            rates=(0.1,),
            sizes=(50,),
        )
    )
    rng, rejections = np.random.default_rng(0), []
    for _ in range(1000):
        folds = 10 + rng.normal(size=(7, 5)) + rng.normal(0, np.sqrt(200 / 800), (7, 1))
        folds = folds[np.argsort(folds.mean(axis=1))]
        entries = [replace(e, folds=scores) for e, scores in zip(board.entries, folds, strict=True)]
        rejections.append(bool(list_worse_algorithms(replace(board, entries=entries))))
    assert 0.01 < np.mean(rejections) <= 0.05
