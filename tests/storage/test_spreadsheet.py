import csv

import numpy as np
import pandas as pd

from harness.storage.spreadsheet import read_csv, to_csv


def test_text_stays_text_and_reads_back_exactly(tmp_path):
    names = ["=SUM(A1)", "+1", "-x", "@a", "'=quoted", "'plain", "NA", "007", "", 'a,"b"']
    numbers = np.random.default_rng(0).lognormal(0, 20, len(names))
    numbers[:3] = np.nan, np.inf, -1.5
    table = pd.DataFrame({"name": names, "score": numbers})
    (path := tmp_path / "t.csv").write_bytes(to_csv(table))
    with path.open() as stream:
        assert not any(row["name"].startswith(tuple("=+-@")) for row in csv.DictReader(stream))
    pd.testing.assert_frame_equal(read_csv(path, ["name"]), table, check_exact=True)
