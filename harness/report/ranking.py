"""The ranking across datasets as sentences, a table, and CSV and LaTeX files."""

from math import nan

import pandas as pd

from harness.analysis.leaderboard import Leaderboard
from harness.analysis.ranking import MIN_DATASETS_TO_TEST, Ranking, rank_algorithms
from harness.analysis.selection import recommend_model
from harness.analysis.statistics import ALPHA
from harness.formatting import format_count, format_list
from harness.report.document import BoldText, TableRow, TextTable
from harness.report.formats import MISSING, format_number, format_p_value
from harness.report.latex import format_spread, render_latex
from harness.report.recommendation import create_score_format
from harness.storage.spreadsheet import to_csv

RANKING_FILES = ("ranking.csv", "scores.csv", "scores.tex")
RECOMMENDED_MARK = "★"


def get_recommended_algorithms(boards: list[Leaderboard]) -> dict[str, str]:
    """Return the recommended algorithm of each dataset in `boards` that has one."""
    return {
        board.dataset: recommendation.cell.algorithm
        for board in boards
        if (recommendation := recommend_model(board))
    }


def describe_best_rank(ranking: Ranking) -> str:
    """Return a sentence that names the algorithms with the best mean rank."""
    best = min(ranking.mean_ranks.values())
    names = [name for name, rank in ranking.mean_ranks.items() if rank == best]
    return (
        f"Over {format_count(len(ranking.datasets), 'dataset')}, {format_list(names)} "
        f"{'has' if len(names) == 1 else 'share'} the best mean rank, {best:.2f}."
    )


def describe_rank_test(ranking: Ranking) -> str:
    """Return the outcome of the Friedman and Nemenyi tests, or why they were not run."""
    test = ranking.friedman
    if test is None:
        return (
            f"The Friedman test needs at least {MIN_DATASETS_TO_TEST} datasets; "
            f"got {len(ranking.datasets)}."
        )
    p_value = format_p_value(test.p_value)
    relation = p_value if p_value.startswith("<") else f"= {p_value}"
    statistics = f"χ² = {format_number(test.statistic)}, p {relation}"
    if test.p_value >= ALPHA:
        return f"The Friedman test finds no significant difference ({statistics})."
    (first, best), *others = ranking.mean_ranks.items()
    if tied := [name for name, rank in others if rank - best <= test.critical_difference]:
        outcome = f"does not differ significantly from {format_list(tied)}"
    else:
        outcome = "is ahead of all others"
    return (
        f"The Friedman test finds differences ({statistics}); "
        f"by the Nemenyi test, {first} {outcome}."
    )


def describe_exclusions(ranking: Ranking, boards: list[Leaderboard]) -> list[str]:
    """Return sentences that name the algorithms and the datasets of `boards` not in `ranking`."""
    unscored = [board.dataset for board in boards if board.dataset not in ranking.datasets]
    reasons = {
        "Not ranked, because they were not tuned on every dataset": ranking.unranked,
        "Not counted, because they have no tuned score": unscored,
    }
    return [f"{reason}: {format_list(names)}." for reason, names in reasons.items() if names]


def build_score_table(
    ranking: Ranking,
    boards: list[Leaderboard],
    recommended: dict[str, str],
    with_spread: bool = False,
) -> TextTable:
    """Return a row of test scores for each dataset, then the mean ranks.

    Args:
        ranking: The algorithms and datasets to list.
        boards: The scores. Those that print the same as a dataset's best are bold.
        recommended: For each dataset, the algorithm to mark.
        with_spread: Whether to add the standard deviation over the splits.
    """
    rows: list[TableRow] = []
    names = list(dict.fromkeys([*ranking.algorithms, *recommended.values()]))  # with an ensemble
    for board, scores in _gather_scores(ranking, boards, names).items():
        score_format = create_score_format(board)
        best = score_format(min(scores, key=board.metric.to_loss))
        row = [board.dataset, board.metric.label]
        folds = {entry.algorithm: entry.folds for entry in board.scored}
        for algorithm, score in zip(names, scores, strict=True):
            text = score_format(score)
            is_best = text == best != MISSING
            if with_spread and algorithm in folds:
                text = format_spread(folds[algorithm], score_format, score)
            if recommended.get(board.dataset) == algorithm:
                text = f"{RECOMMENDED_MARK} {text}"
            row.append(BoldText(text) if is_best else text)
        rows.append(row)
    ranks = [f"{rank:.2f}" for rank in ranking.mean_ranks.values()]
    rows.append([BoldText("Mean rank"), "", *ranks] + [MISSING] * (len(names) - len(ranks)))
    return TextTable(["Dataset", "Metric", *names], rows, "ll" + "r" * len(names))


def render_ranking_files(boards: list[Leaderboard]) -> dict[str, bytes]:
    """Return the content of each of `RANKING_FILES`; empty if `boards` has too little to rank."""
    ranking = rank_algorithms(boards)
    if ranking is None:
        return {}
    ranks = pd.DataFrame(
        [
            (name, rank, ranking.first_place_counts[name], len(ranking.datasets))
            for name, rank in ranking.mean_ranks.items()
        ],
        columns=["algorithm", "mean_rank", "datasets_led", "datasets"],
    )
    # The header has users' names too, so it is written as a data row, which escapes formulas.
    header = [["dataset", "metric", *ranking.algorithms]]
    body = [
        [board.dataset, board.metric.name, *scores]
        for board, scores in _gather_scores(ranking, boards, ranking.algorithms).items()
    ]
    frames = (pd.DataFrame(rows).rename(columns=str) for rows in (header, body))
    scores_csv = b"".join(to_csv(frame).partition(b"\n")[2] for frame in frames)
    latex = render_latex(build_score_table(ranking, boards, {}, with_spread=True), has_footer=True)
    return dict(zip(RANKING_FILES, [to_csv(ranks), scores_csv, latex], strict=True))


def _gather_scores(
    ranking: Ranking, boards: list[Leaderboard], names: list[str]
) -> dict[Leaderboard, list[float]]:
    gathered = {}
    for board in boards:
        if board.dataset in ranking.datasets:
            scores = {entry.algorithm: entry.score.mean for entry in board.scored}
            gathered[board] = [scores.get(name, nan) for name in names]
    return gathered
