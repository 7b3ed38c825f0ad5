"""A file of new rows gives the same rows and line numbers in blocks of any size."""

import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest

from harness.config.schema import DataSpec
from harness.data import new_rows
from harness.data.new_rows import build_column_profiles, iterate_new_rows, read_new_rows
from harness.data.readers import text
from harness.data.readers.files import iterate_file
from harness.data.table import TableOrigin
from harness.errors import InputError
from tests.data.tables import load_table

ORIGIN = TableOrigin(("a", "b", "c"))
CELLS = ["1", "", "x y", "Zürich", 'say "hi"', "one\ntwo", "p,q", '"\n"\n']


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", 64)


def read_blocks(path, block_bytes, **keys):
    tables = list(iterate_file(str(path), DataSpec(**keys), ORIGIN, block_bytes))
    assert len(tables) > 2
    rows = [list(r) for t in tables for r in zip(*(c.to_pylist() for c in t.columns), strict=True)]
    return rows, [t.get_line_number(row) for t in tables for row in range(t.row_count)]


@pytest.mark.parametrize("seed", range(18))
def test_blocks_end_between_records(seed, tmp_path):
    random, newline = np.random.default_rng(seed), ["\n", "\r\n", "\r"][seed % 3]
    encoding = ["utf-8-sig", "utf-16", "cp1252"][seed // 3 % 3]
    csv.writer(stream := io.StringIO(), lineterminator=newline).writerow(ORIGIN.names)
    rows, lines = [], []
    for number in range(150):
        row = [str(number), *map(str, random.choice(CELLS, 2))]
        lines.append(len(stream.getvalue().splitlines()) + 1)
        if random.random() < 0.1:  # a stray quote, in a field that is not quoted
            row[1:] = '5" pipe', "z"
            stream.write(",".join(row) + newline)
        else:
            csv.writer(stream, lineterminator=newline).writerow(row)
        rows.append(row)
    (path := tmp_path / "rows.csv.gz").write_bytes(
        gzip.compress(stream.getvalue().encode(encoding))
    )
    assert read_blocks(path, random.integers(200, 500), encoding=encoding) == (rows, lines)


def test_late_line_is_named_and_can_be_skipped(tmp_path):
    lines = ["a,b,c", *(f"{number},1,2" for number in range(200))]
    lines[150] = '"unclosed,1'
    (path := tmp_path / "rows.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="Line 151 "):
        read_blocks(path, 200)
    rows, numbers = read_blocks(path, 200, skip_lines=(151,))
    assert len(rows) == 199 and numbers == [*range(2, 151), *range(152, 202)]


def test_parquet_rows_keep_their_numbers(tmp_path):
    pd.DataFrame({"a": range(1, 101), "b": 0, "c": "x"}).to_parquet(path := tmp_path / "t.parquet")
    rows, numbers = read_blocks(path, 400, skip_lines=(70,))
    assert [row[0] for row in rows] == numbers == [*range(1, 70), *range(71, 101)]


def test_drift_is_judged_on_the_whole_file(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.uniform(1, 9, 3000).round(2), "y": random.normal(size=3000)})
    dataset, path = load_table(frame), tmp_path / "rows.csv"
    arguments = path, dataset.schema, build_column_profiles(dataset.schema, dataset.X)
    monkeypatch.setattr(new_rows, "_BLOCK_BYTES", 4000)

    def read_file(a):
        frame.assign(a=a).to_csv(path, index=False)
        return list(iterate_new_rows(*arguments))

    blocks = read_file(frame.a.mask(frame.index < 600))  # the first blocks have no value
    np.testing.assert_array_equal(np.vstack([b.X for b in blocks]), read_new_rows(*arguments).X)
    assert len(blocks) > 10 and "of the 3,000 rows: Column 'a' has" in blocks[-1].notes[-1]
    with pytest.raises(InputError, match="Use the same unit"):
        read_file(frame.a * 1000)
    with pytest.raises(InputError, match="no percentages"):
        read_file(frame.a.astype(str).mask(frame.index == 1500, "5%"))
