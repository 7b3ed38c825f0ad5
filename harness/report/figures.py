"""Run vl-convert in child processes: it renders the figures and bundles the page's script."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from harness.execution.process import ChildProcess
from harness.storage.files import write_atomically

# Starting a process costs about as much as rendering this many charts.
_MIN_CHARTS_PER_PROCESS = 8
_MAX_PROCESSES = 4
# vl-convert maps a system font's file for every glyph that it measures, which nearly doubles a
# chart's cost. Its bundled font is in memory, and covers Latin, Greek, Cyrillic and our symbols.
_NO_SYSTEM_FONTS = {"FONTCONFIG_FILE": str(Path(__file__).with_name("templates") / "fonts.conf")}
_OUTSIDE_BUNDLED_FONT = re.compile("[^\0-\u017f\u0384-\u03ce\u0400-\u045f–−†…∞]")


class SvgRenderer:
    """Renders Vega-Lite specifications as SVG or PDF while its caller does other work."""

    def __init__(self) -> None:
        self._bundler: ChildProcess | None = None
        self._workers: list[ChildProcess] = []

    def warm_up(self) -> None:
        """Start the processes that any report needs, without waiting for them."""
        if self._bundler is None and not _get_script_path().exists():
            self._bundler = ChildProcess()
            self._bundler.send(load_vega_script)
        self._start_workers(2)

    def submit_charts(self, charts: Mapping[Path, str]) -> None:
        """Start rendering `charts`: JSON specifications by their ".svg" or ".pdf" paths."""
        self._start_workers(max(min(len(charts) // _MIN_CHARTS_PER_PROCESS, _MAX_PROCESSES), 1))
        # A specification's length predicts its cost, so this order balances the workers.
        items = sorted(charts.items(), key=lambda item: len(item[1]))
        needs_fonts = {path: chart for path, chart in items if _OUTSIDE_BUNDLED_FONT.search(chart)}
        items = [(path, chart) for path, chart in items if path not in needs_fonts]
        for index, worker in enumerate(self._workers):
            worker.send(_render_charts, dict(items[index :: len(self._workers)]))
        if needs_fonts:
            self._workers.append(worker := ChildProcess())
            worker.send(_render_charts, needs_fonts)

    def collect_files(self) -> dict[Path, bytes]:
        """Wait for the submitted charts, and return each file's content by its path."""
        return {path: file for worker in self._workers for path, file in worker.wait().items()}

    def collect_script(self) -> str:
        """Return the result of `load_vega_script`."""
        return self._bundler.wait() if self._bundler else load_vega_script()

    def close(self) -> None:
        """Stop the processes."""
        for process in filter(None, [self._bundler, *self._workers]):
            process.close()

    def _start_workers(self, count: int) -> None:
        while len(self._workers) < min(count, os.process_cpu_count() or 1):
            self._workers.append(worker := ChildProcess(environment=_NO_SYSTEM_FONTS))
            worker.send(_render_charts, {Path("warm-up.svg"): '{"mark": "point"}'})


def load_vega_script() -> str:
    """Return Vega, Vega-Lite and Vega-Embed as one script. Bundling is slow, so it is cached."""
    path = _get_script_path()
    with suppress(OSError):
        return path.read_bytes().decode()
    import vl_convert

    script = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    with suppress(OSError):  # the installation may be read-only
        write_atomically(path, script.encode())
    return script


def _get_script_path() -> Path:
    return Path(__file__).with_name("__pycache__") / f"vega-{version('vl-convert-python')}.js"


def _render_charts(charts: Mapping[Path, str]) -> dict[Path, bytes]:
    import vl_convert

    return {
        path: vl_convert.vegalite_to_pdf(chart, allowed_base_urls=[])
        if path.suffix == ".pdf"
        else vl_convert.vegalite_to_svg(chart, allowed_base_urls=[]).encode()
        for path, chart in charts.items()
    }
