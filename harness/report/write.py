"""Write a sweep's summary tables and report into its results directory."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from harness.analysis.leaderboard import Leaderboard, build_leaderboards
from harness.analysis.selection import build_summary_table
from harness.report.compose import compose_report
from harness.report.document import Document, iter_main_figures
from harness.report.figures import SvgRenderer
from harness.report.markdown import FIGURE_DIRECTORY, get_figure_path, render_markdown
from harness.report.page import render_page
from harness.report.ranking import RANKING_FILES, render_ranking_files
from harness.storage.files import write_atomically
from harness.storage.results import SweepResults
from harness.storage.spreadsheet import to_csv


def write_report(results: SweepResults, with_pdf: bool = False) -> Path:
    """Analyze `results`, call `write_report_files`, and return the path of report.html."""
    with closing(SvgRenderer()) as renderer:
        renderer.warm_up()
        return write_report_files(results, build_leaderboards(results), renderer, with_pdf)


def write_report_files(
    results: SweepResults, boards: list[Leaderboard], renderer: SvgRenderer, with_pdf: bool = False
) -> Path:
    """Write summary.csv, the ranking files, the figures, report.md and report.html.

    Args:
        results: The sweep, whose directory receives the files.
        boards: Its leaderboards.
        renderer: Renders the figures. Warm it up early to hide its start-up time.
        with_pdf: Whether to write each figure as PDF too. Existing PDFs are always updated.

    Returns:
        The path of report.html.
    """
    tables = {"summary.csv": to_csv(build_summary_table(boards)), **render_ranking_files(boards)}
    for name in set(RANKING_FILES) - tables.keys():
        (results.directory / name).unlink(missing_ok=True)
    document = compose_report(results, boards)
    return write_document(document, results.directory, tables, renderer, with_pdf)


def write_document(
    document: Document,
    directory: Path,
    tables: Mapping[str, bytes],
    renderer: SvgRenderer,
    with_pdf: bool = False,
) -> Path:
    """Write `document` and the files `tables` into `directory`, as `write_report_files` does."""
    charts = {
        directory / get_figure_path(figure): figure.specification
        for figure in iter_main_figures(document.blocks)
    }
    if with_pdf or any(path.with_suffix(".pdf").exists() for path in charts):
        charts |= {path.with_suffix(".pdf"): chart for path, chart in charts.items()}
    renderer.submit_charts(charts)

    for name, content in tables.items():
        write_atomically(directory / name, content)
    markdown = render_markdown(document)
    page = render_page(document, renderer.collect_script())

    (directory / FIGURE_DIRECTORY).mkdir(exist_ok=True)
    for path, content in renderer.collect_files().items():
        write_atomically(path, content)
    for stale in set((directory / FIGURE_DIRECTORY).glob("*.svg")) - charts.keys():
        stale.unlink(missing_ok=True)
        stale.with_suffix(".pdf").unlink(missing_ok=True)
    write_atomically(directory / "report.md", markdown.encode())
    # Written last: its presence marks a complete report.
    write_atomically(directory / "report.html", page.encode())
    return directory / "report.html"
