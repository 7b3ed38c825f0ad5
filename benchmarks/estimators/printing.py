"""Print Markdown tables to standard output."""

from collections.abc import Iterable

Row = dict[str, str]


def print_table(title: str, rows: Iterable[Row]) -> None:
    """Print `rows` as they arrive, under the heading `title`. Print nothing if there are none."""
    for index, row in enumerate(rows):
        if index == 0:
            print(f"\n## {title}\n\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(row.values())} |", flush=True)
