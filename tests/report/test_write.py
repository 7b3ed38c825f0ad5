import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest
import vl_convert
from markdown_it import MarkdownIt

from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.selection import summarize_results
from harness.cli.main import main
from harness.report.document import iter_main_figures
from harness.report.figures import SvgRenderer, load_vega_script
from harness.report.markdown import render_markdown
from harness.report.page import render_page
from harness.report.write import write_report
from harness.storage.results import read_results, write_results
from harness.storage.spreadsheet import read_csv, to_csv
from tests.analysis.synthetic import mark_failed
from tests.report.sweeps import EDGE_CASES, MARKUP_NAMES, build_small_sweep, compose_document

pytestmark = pytest.mark.filterwarnings("error")

REDRAW_SCRIPT = """
import pathlib, sys
from harness.report.write import write_report
from harness.storage.results import read_results
write_report(read_results(pathlib.Path(sys.argv[1])))
assert not {"vl_convert", "sklearn"} & set(sys.modules)
"""


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def edge_cases(tmp_path_factory):
    sweeps = {case: build(tmp_path_factory.mktemp("edge")) for case, build in EDGE_CASES.items()}
    return {case: (results, compose_document(results)) for case, results in sweeps.items()}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_case_report_is_complete_and_equal_after_reading(case, edge_cases):
    results, document = edge_cases[case]
    write_results(results)
    page = render_page(document, "")
    assert page == render_page(compose_document(read_results(results.directory)), "")
    assert not re.search(r"\b(nan|inf|None)\b", page.split("</main>")[0])


def test_every_edge_case_chart_renders(edge_cases):
    documents = (document for _, document in edge_cases.values())
    # Further datasets only repeat the first one's charts.
    figures = [f for d in documents for f in iter_main_figures(d.blocks) if f.name[0] in "1cs"]
    charts = {figure.specification for figure in figures}
    with closing(SvgRenderer()) as renderer:
        renderer.submit_charts({Path(f"{index}.svg"): chart for index, chart in enumerate(charts)})
        images = renderer.collect_files().values()
    assert len(images) == len(charts)
    for image in images:
        assert ElementTree.fromstring(image).find(".//{*}text") is not None
        assert not re.search(rb"NaN|Infinity|undefined|<script|<img", image)


@pytest.mark.slow
def test_another_user_redraws_a_moved_directory_byte_for_byte(tmp_path):
    first, second, home = tmp_path / "first", tmp_path / "second", tmp_path / "home"
    results = mark_failed(build_small_sweep(first), "learning_rate == 1 and fold == 1")
    write_results(results)
    shutil.copytree(first, second)
    write_report(results)
    home.mkdir()
    environment = {"HOME": str(home), "TZ": "Asia/Tokyo", "LC_ALL": "C", "PYTHONHASHSEED": "7"}
    command = [sys.executable, "-c", REDRAW_SCRIPT, second]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True)
    assert process.stdout + process.stderr == b""
    assert read_files(first) == read_files(second)
    assert not read_files(home)


def test_the_images_are_those_that_the_markdown_shows(tmp_path):
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/stale.svg").touch()
    assert write_report(build_small_sweep(tmp_path)) == tmp_path / "report.html"
    files = read_files(tmp_path)
    shown = re.findall(r"\]\((figures/[\w-]+\.svg)\)", files["report.md"].decode())
    assert sorted(shown) == sorted(name for name in files if name.startswith("figures/"))
    labels = ElementTree.fromstring(files["figures/1-table-heatmaps.svg"]).itertext()
    (board,) = build_leaderboards(build_small_sweep(tmp_path))
    means = [cell.selection_score for cell in board.cells]
    assert {f"{score:.3f}" for score in means} <= set(labels)


@pytest.mark.slow
def test_figures_come_as_pdf_on_request_and_are_then_kept_up_to_date(tmp_path, capsys):
    grid = {"rates": [0.1], "sizes": [10]}
    write_results(build_small_sweep(tmp_path, algorithms=["xgboost"], **grid))
    assert main(["report", str(tmp_path), "figures=png"]) == 2
    assert "png" in capsys.readouterr().err
    assert main(["report", str(tmp_path), "figures=pdf"]) == 0
    first = read_files(tmp_path / "figures")
    images = [name for name in first if name.endswith(".svg")]
    assert images and all(first[name[:-3] + "pdf"].startswith(b"%PDF") for name in images)
    write_report(build_small_sweep(tmp_path, algorithms=["lightgbm"], **grid))
    assert read_files(tmp_path / "figures")["1-table-front.pdf"] != first["1-table-front.pdf"]


def test_text_outside_the_bundled_font_is_measured_with_system_fonts():
    def build_chart(text):
        return json.dumps({"mark": {"type": "text", "text": text}}, ensure_ascii=False)

    charts = {Path("latin.svg"): build_chart("größe"), Path("other.svg"): build_chart("ა" * 20)}
    with closing(SvgRenderer()) as renderer:
        renderer.submit_charts(charts)
        files = renderer.collect_files()
    assert files.keys() == charts.keys()
    expected = vl_convert.vegalite_to_svg(charts[Path("other.svg")])
    assert files[Path("other.svg")].decode() == expected


def test_no_host_or_directory_is_named(tmp_path):
    error = r"OSError: /home/ann/lib/tree.cc:12 and C:\Users\ann\x.dll failed at 1/2"
    write_report(mark_failed(build_small_sweep(tmp_path), "learning_rate == 1", error=error))
    all_text = b"".join(read_files(tmp_path).values()).decode().replace(load_vega_script(), "")
    assert "OSError: tree.cc:12 and x.dll failed at 1/2" in all_text
    assert not re.search(rf"secret-host|\bann\b|{tmp_path.name}", all_text)


def test_names_stay_text_in_markdown_and_csv(edge_cases, tmp_path):
    results, document = edge_cases["markup"]
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    blocks = parser.parse(render_markdown(document))
    inlines = [child for block in blocks for child in block.children or []]
    assert {token.type for token in inlines} == {"text", "strong_open", "strong_close", "image"}
    assert not {block.type for block in blocks} & {"ordered_list_open", "hr"}
    collapsed = [block.content for block in blocks if block.type == "html_block"]
    assert all(
        re.fullmatch("(<details><summary>[^<>]*</summary>|</details>)\n", f) for f in collapsed
    )
    sources = [token.attrs["src"] for token in inlines if token.type == "image"]
    assert all(re.fullmatch(r"figures/[a-z0-9_-]+\.svg", source) for source in sources)
    assert len(set(sources)) == len(sources)
    assert set(MARKUP_NAMES) <= {token.content for token in inlines}
    summary = tmp_path / "summary.csv"
    summary.write_bytes(to_csv(summarize_results(results)))
    assert not re.search("(^|,)=", summary.read_text(encoding="utf-8"), re.MULTILINE)
    assert set(read_csv(summary, ["dataset"])["dataset"]) == set(MARKUP_NAMES)
