"""A sweep's results in brief, for the terminal and for MLflow."""

from harness.analysis.leaderboard import Leaderboard, LeaderboardEntry
from harness.analysis.ranking import rank_algorithms
from harness.analysis.selection import recommend_model
from harness.formatting import format_count
from harness.records import LEARNING_RATE, N_ESTIMATORS
from harness.report.dataset_report import DatasetReport, build_dataset_reports
from harness.report.document import RECOMMENDED_SUFFIX
from harness.report.formats import MISSING, ScoreFormat, format_duration, format_param_value
from harness.report.ranking import (
    describe_best_rank,
    describe_exclusions,
    describe_rank_test,
    get_recommended_algorithms,
)
from harness.report.recommendation import (
    create_score_format,
    describe_grid_limits,
    describe_recommendation,
    format_entry_score,
    format_rmse,
    needs_rmse,
    suggest_further_search,
)
from harness.report.sections.halving import show_halvings
from harness.report.sections.tradeoff import describe_slopes, select_best_cells_by_rate
from harness.storage.results import SweepResults
from harness.terminal import Terminal


def build_headline_table(board: Leaderboard) -> list[list[str]]:
    """Return the header, then a row for each entry of `board`, without empty columns."""
    rows = [_format_entry(board, entry) for entry in board.entries]
    if board.has_model_selection and (recommendation := recommend_model(board)):
        for row in rows:
            row["expected on new rows"] = ""
            if row["algorithm"] == recommendation.cell.algorithm:
                row["algorithm"] += f" {RECOMMENDED_SUFFIX}"
                expected = recommendation.expected.mean
                row["expected on new rows"] = create_score_format(board)(expected)
    header = [name for name in rows[0] if any(row[name] != MISSING for row in rows)]
    return [header] + [[row[name] for name in header] for row in rows]


def _format_entry(board: Leaderboard, entry: LeaderboardEntry) -> dict[str, str]:
    # Without model selection the rows are cells, which readers check against published figures.
    score_format = create_score_format(board) if board.has_model_selection else ScoreFormat(7)
    cell = entry.cell
    row = {
        "algorithm": entry.algorithm,
        board.metric.label: score_format(entry.score.mean),
        "95% interval": score_format.format_interval(entry.score),
    }
    if entry.stop_reason:
        row |= {board.metric.label: format_entry_score(board, entry), "95% interval": MISSING}
    if board.has_model_selection and needs_rmse(board):
        row["RMSE"] = format_rmse(board, entry)
    # A tuned score belongs to each fold's own selection, not to one set of hyperparameters.
    if cell and not board.has_model_selection:
        values = cell.hyperparameters.values | {N_ESTIMATORS: cell.n_estimators}
        for axis in [LEARNING_RATE, *board.varied_axes, N_ESTIMATORS]:
            column = "algorithm_" if axis == "algorithm" else axis
            row[column] = format_param_value(values.get(axis, MISSING))
    row["training time"] = format_duration(cell.train_time_s) if cell else MISSING
    row["failed cells"] = str(entry.failed_cells or MISSING)
    return row


def show_results(results: SweepResults, boards: list[Leaderboard], terminal: Terminal) -> None:
    """Print each dataset's trade-off, leaderboard and recommendation, then the overall ranking."""
    further_search, reports = None, build_dataset_reports(results, boards)
    for report in reports:
        _show_tradeoff(report, terminal)
        _show_leaderboard(report, terminal)
        if report.recommendation and (cell := report.recommended_cell):
            lines = describe_recommendation(results, report.board, report.recommendation)
            for index, line in enumerate(lines):
                terminal.print_line(" ".join(line), None if index else "bold")
            if limits := describe_grid_limits(results.manifest, cell):
                terminal.print_line(limits)
            command = suggest_further_search(results.manifest, report.recommendation)
            further_search = further_search or command
        for warning in report.board.record.warnings:
            terminal.warn(warning)
    _show_ranking(boards, terminal)
    show_halvings(reports, terminal)
    if further_search:
        terminal.print_line(f"\nTo search further: {further_search.text}")


def _show_tradeoff(report: DatasetReport, terminal: Terminal) -> None:
    if not (cells := select_best_cells_by_rate(report)):
        return
    board = report.board
    title = f"best n_estimators at each learning_rate, for {cells[0].algorithm}"
    terminal.print_line(f"\n{board.dataset}: {title}", "bold")
    rows = []
    for cell in cells:
        rate = format_param_value(cell.hyperparameters.learning_rate)
        if cell is report.recommended_cell:
            rate += f" {RECOMMENDED_SUFFIX}"
        score, time = report.score_format(cell.selection_score), format_duration(cell.train_time_s)
        rows.append([rate, str(cell.n_estimators), score, time])
    header = [LEARNING_RATE, N_ESTIMATORS, report.selection_label, "training time"]
    terminal.print_table(header, rows)
    if report.tradeoffs:
        terminal.print_line(describe_slopes(report))


def _show_leaderboard(report: DatasetReport, terminal: Terminal) -> None:
    board = report.board
    if not board.has_model_selection:
        scope = "of each cell, without model selection"
    else:
        scope = "when tuned" if report.manifest.is_tuning else "when tuned on this grid"
    splits = format_count(len(board.record.splits), "split")
    terminal.print_line(f"\n{board.dataset}: test {board.metric.label} {scope} ({splits})", "bold")
    header, *rows = build_headline_table(board)
    terminal.print_table(header, rows)


def _show_ranking(boards: list[Leaderboard], terminal: Terminal) -> None:
    if not (ranking := rank_algorithms(boards)):
        return
    terminal.print_line(f"\n{describe_best_rank(ranking)}", "bold")
    recommended = list(get_recommended_algorithms(boards).values())
    rows = [
        [name, f"{rank:.2f}", str(ranking.first_place_counts[name]), str(recommended.count(name))]
        for name, rank in ranking.mean_ranks.items()
    ]
    for name in dict.fromkeys(recommended):
        if name not in ranking.mean_ranks:
            rows.append([name, MISSING, MISSING, str(recommended.count(name))])
    terminal.print_table(["algorithm", "mean rank", "times first", "times recommended"], rows)
    sentences = [describe_rank_test(ranking), *describe_exclusions(ranking, boards)]
    terminal.print_line(" ".join(sentences))
