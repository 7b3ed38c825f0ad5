"""Terminal output. Rich markup is disabled, since names come from the user's data."""

from collections.abc import Iterable, Sequence
from math import inf
from time import monotonic

from rich import box, progress
from rich.console import Console
from rich.table import Table

_STATUS_INTERVAL_S = 10


class Terminal:
    """Prints lines, tables and progress to standard output, unless `quiet`."""

    def __init__(self, quiet: bool = False) -> None:
        # Rich's own notebook output needs ipywidgets, so treat a notebook as a terminal.
        self._console = Console(
            markup=False,
            emoji=False,
            highlight=False,
            quiet=quiet,
            force_jupyter=False,
            force_terminal=Console().is_jupyter or None,
        )
        if not self._console.is_terminal:
            self._console.width = 200  # do not wrap tables in a log

    def print_line(self, text: str = "", style: str | None = None) -> None:
        """Print `text` without wrapping, in the Rich `style`."""
        self._console.print(text, style=style, soft_wrap=True)

    def warn(self, text: str) -> None:
        """Print `text` highlighted as a warning."""
        self.print_line(text, "bold yellow")

    def print_table(
        self, header: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1
    ) -> None:
        """Print `rows` under `header`; only the first `text_column_count` are left-aligned."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for index, title in enumerate(header):
            table.add_column(
                title, justify="left" if index < text_column_count else "right", overflow="fold"
            )
        for row in rows:
            table.add_row(*row)
        self._console.print(table)

    def create_progress_bar(self) -> ProgressBar:
        """Return a progress bar that draws on this terminal."""
        return ProgressBar(self._console)


class ProgressBar:
    """A progress bar that appears at its first update."""

    def __init__(self, console: Console) -> None:
        self._last_status, self._last_status_time = "", -inf
        self._bar = progress.Progress(
            "Fitting",
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            "elapsed,",
            progress.TimeRemainingColumn(),
            "remaining",
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
            speed_estimate_period=24 * 3600,  # fit times vary widely, so average over all
            disable=console.quiet,
        )

    def update(self, done: float, total: float) -> None:
        """Set the progress to `done` out of `total`."""
        if not self._bar.tasks:
            self._bar.add_task("", total=total, completed=int(done))
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def set_status(self, text: str) -> None:
        """Show `text` beside the bar. In a log, print it at most every `_STATUS_INTERVAL_S`."""
        for task in self._bar.task_ids:
            self._bar.update(task, description=text)
        should_stop_early = (
            text != self._last_status and monotonic() > self._last_status_time + _STATUS_INTERVAL_S
        )
        if should_stop_early and not self._bar.console.is_terminal:
            self._bar.console.print(text)
            self._last_status, self._last_status_time = text, monotonic()

    def complete(self) -> None:
        """Set the progress to 100%."""
        for task in self._bar.tasks:
            self._bar.update(task.id, completed=task.total)

    def close(self) -> None:
        """Stop refreshing the bar."""
        if self._bar.tasks:
            self._bar.stop()
