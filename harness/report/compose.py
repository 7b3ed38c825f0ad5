"""Arrange the sections into a report."""

from harness.analysis.leaderboard import Leaderboard
from harness.formatting import format_count, format_list
from harness.report.dataset_report import (
    MAX_EXPANDED_DATASETS,
    DatasetReport,
    build_dataset_reports,
)
from harness.report.document import Alert, Block, CollapsedSection, Document, Footnote, Section
from harness.report.sections.across import build_across_section
from harness.report.sections.costs import build_cost_section
from harness.report.sections.curves import build_curves_section
from harness.report.sections.features import build_feature_section
from harness.report.sections.grid import build_grid_section
from harness.report.sections.leaderboard import build_leaderboard_section
from harness.report.sections.method import (
    build_failure_section,
    build_hardware_alert,
    build_method_section,
    describe_splits,
)
from harness.report.sections.predictions import build_prediction_section
from harness.report.sections.segments import build_segment_section
from harness.report.sections.summary import build_summary_section
from harness.report.sections.tradeoff import build_tradeoff_section
from harness.report.sections.tuning import build_tuning_section
from harness.storage.results import SweepResults


def compose_report(results: SweepResults, boards: list[Leaderboard]) -> Document:
    """Return the report on `results`, whose leaderboards are `boards`."""
    manifest, reports = results.manifest, build_dataset_reports(results, boards)
    blocks: list[Block | None] = [build_hardware_alert(results)]
    blocks += [Alert(why, f"{name} could not be used.") for name, why in manifest.refused.items()]
    blocks += [Footnote(notice) for notice in manifest.notices]
    summary, across = build_summary_section(reports), build_across_section(reports)
    failures = build_failure_section(results.cells)
    if len(reports) > MAX_EXPANDED_DATASETS:
        details = [
            CollapsedSection(r.board.dataset, _build_details(r), f"details-{r.anchor}")
            for r in reports
        ]
        blocks += [across, summary, failures, Section("Details", details, "details")]
    else:
        blocks += [summary, across, failures]
        blocks += [
            Section(f"Details: {r.board.dataset}", _build_details(r), f"details-{r.anchor}")
            for r in reports
        ]
    blocks.append(build_method_section(results))

    if manifest.is_tuning:
        search_size = format_count(len(results.cells), "trial")
    else:
        search_size = format_count(sum(len(board.cells) for board in boards), "cell")
    facts = [
        format_count(len(manifest.algorithms), "algorithm"),
        format_count(len(boards), "dataset"),
        search_size,
        describe_splits(manifest),
        f"sweep {manifest.name} {manifest.sweep_id}",
    ]
    title = f"Boosting on {format_list(manifest.datasets, MAX_EXPANDED_DATASETS)}"
    return Document(title, " · ".join(facts), list(filter(None, blocks)))


def _build_details(report: DatasetReport) -> list[Section]:
    sections = [
        build_leaderboard_section(report),
        build_feature_section(report),
        build_prediction_section(report),
        build_segment_section(report),
        build_tuning_section(report) or build_grid_section(report),
        build_curves_section(report),
        build_tradeoff_section(report),
        build_cost_section(report),
    ]
    return list(filter(None, sections))
