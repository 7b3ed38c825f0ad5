"""The first section: each dataset's recommended model, its basis, and the next command."""

from collections.abc import Iterator

from harness.analysis.selection import Recommendation
from harness.formatting import format_count, format_list
from harness.records import EventKind
from harness.report.commands import build_predict_command
from harness.report.dataset_report import MAX_EXPANDED_DATASETS, DatasetReport
from harness.report.document import (
    Alert,
    Block,
    BulletList,
    CodeBlock,
    CollapsedSection,
    Footnote,
    Paragraph,
    Section,
    TableRow,
    TextTable,
)
from harness.report.formats import MISSING, format_duration
from harness.report.recommendation import (
    describe_baseline,
    describe_grid_limits,
    describe_recommendation,
    suggest_further_search,
)
from harness.report.sections.leaderboard import build_cell_scores, build_warnings
from harness.report.sections.method import describe_splits
from harness.report.sections.tradeoff import build_best_size_figure
from harness.report.sections.tuning import build_progress_blocks
from harness.report.snippet import generate_estimator_code

_MAX_LISTED_FEATURES = 12
_SELECTION_RULE = (
    "The recommended model is the leaderboard's first row. Its expected score is the one to quote: "
    "the selection is repeated without each fold and scored on that fold, which removes the "
    "advantage of being the best of several."
)
_FORMAT_2_SELECTION_RULE = (
    "The recommended model has the best mean validation score of all algorithms. Its expected "
    "score is the one to quote: each fold repeats that selection on its own validation rows and is "
    "scored on its test rows, so the estimate has no selection bias."
)


def build_summary_section(reports: list[DatasetReport]) -> Section:
    """Return the summary of `reports`, with an overview table if there are several."""
    has_recommendation = any(report.recommendation for report in reports)
    blocks: list[Block] = []
    if len(reports) == 1:
        blocks += _build_dataset_summary(reports[0])
    elif has_recommendation:
        header = [
            "Dataset",
            "Recommended",
            "Hyperparameters",
            "Expected (95% interval)",
            "Training",
        ]
        blocks.append(TextTable(header, list(map(_format_overview_row, reports)), "llllr"))
    if has_recommendation:
        is_first = reports[0].board.recommends_first_entry
        rule = Paragraph(_SELECTION_RULE if is_first else _FORMAT_2_SELECTION_RULE)
        blocks.append(CollapsedSection("How the model is selected", [rule]))
    if len(reports) > 1:
        section_type = CollapsedSection if len(reports) > MAX_EXPANDED_DATASETS else Section
        for report in reports:
            summary = list(_build_dataset_summary(report))
            blocks.append(section_type(report.board.dataset, summary, f"summary-{report.anchor}"))
    return Section("Summary", blocks, "summary")


def _format_overview_row(report: DatasetReport) -> TableRow:
    board, recommendation = report.board, report.recommendation
    if recommendation is None:
        return [board.dataset, MISSING, MISSING, "No score", MISSING]
    return [
        f"{board.dataset} (see its warning)" if board.record.warnings else board.dataset,
        report.create_label(recommendation.cell.algorithm),
        report.format_hyperparameters(recommendation.cell),
        f"{board.metric.label} {report.score_format.format_estimate(recommendation.expected)}",
        format_duration(recommendation.cell.train_time_s),
    ]


def _build_dataset_summary(report: DatasetReport) -> Iterator[Block]:
    board, recommendation = report.board, report.recommendation
    yield from build_warnings(report)
    yield from _build_failure_alerts(report)
    if recommendation:
        lines = describe_recommendation(report.results, board, recommendation)
        yield BulletList([Paragraph(text, label) for label, text in lines])
    elif board.has_model_selection:
        yield Paragraph(f"No algorithm has a test {board.metric.label}.", "No result.")
    else:
        baseline = " ".join(describe_baseline(report.manifest, board))
        yield Paragraph(
            "This sweep has no validation rows, and selecting on test rows would bias the score. "
            f"{baseline}.",
            "No model is selected.",
        )
    if not board.has_model_selection:
        yield from build_cell_scores(report)
    yield from _describe_data(report)
    if figure := build_best_size_figure(report):
        yield figure
    yield from build_progress_blocks(report)
    if recommendation:
        yield from _build_next_steps(report, recommendation)


def _describe_data(report: DatasetReport) -> Iterator[Footnote]:
    record = report.board.record
    task = format_count(len(record.classes), "class", "classes") if record.classes else "numeric"
    features = format_list(record.features, _MAX_LISTED_FEATURES)
    rows = f"{record.n_rows:,}, in {describe_splits(report.manifest, report.board.dataset)}."

    def list_messages(kind: EventKind) -> list[str]:
        return [event.message for event in record.events if event.kind == kind]

    yield Footnote(f"{record.target} ({task}).", "Target:")
    yield Footnote(" ".join([f"{features}.", *list_messages("dropped_columns")]), "Features:")
    yield Footnote(" ".join([rows, *list_messages("dropped_rows")]), "Rows:")
    if decisions := list_messages("user_decision"):
        yield Footnote(" ".join(decisions), "Decided before fitting:")


def _build_next_steps(report: DatasetReport, recommendation: Recommendation) -> Iterator[Block]:
    manifest, dataset = report.manifest, report.board.dataset
    if command := suggest_further_search(manifest, recommendation):
        limits = describe_grid_limits(manifest, recommendation.cell)
        yield Paragraph(f"{limits} To search further:".lstrip(), "Next.")
        yield command
    else:
        yield Paragraph("To predict new rows, where DIR is this report's directory:", "Next.")
        yield build_predict_command(manifest, dataset, "DIR")
    if code := generate_estimator_code(manifest, dataset, recommendation.cell):
        yield CollapsedSection("The recommended model in Python", [CodeBlock(code, "python")])


def _build_failure_alerts(report: DatasetReport) -> Iterator[Alert]:
    board = report.board
    if failed := [cell for cell in board.cells if cell.status in ("failed", "timeout")]:
        names = format_list(dict.fromkeys(cell.algorithm for cell in failed))
        yield Alert(
            f"They belong to {names}, and cannot be selected. “Failed fits” lists the causes.",
            f"{len(failed):,} of {format_count(len(board.cells), 'cell')} did not finish.",
        )
    if unscored := [e.algorithm for e in board.entries if e.status == "ok" and not e.is_scored]:
        yield Alert(
            f"The test {board.metric.label} of {format_list(dict.fromkeys(unscored))} is not "
            "finite: the predictions diverged, or the metric is undefined on the test rows.",
            "Scores are missing.",
        )
