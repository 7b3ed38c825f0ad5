"""Generated tables, and the steps that tests of features share."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from harness.config.schema import DataSpec, SplitSpec
from harness.data.loading import load_dataset
from harness.data.new_rows import build_column_profiles, read_new_rows
from harness.features.feature_set import generate_features
from harness.records import FeaturePlan

WORDS = [f"{first}{second}" for first in "abcdefgh" for second in ("ka", "lo", "mi", "nu", "po")]


def make_sentences(rng, row_count):
    return [" ".join(words) for words in rng.choice(WORDS, (row_count, 5))]


def make_mixed_frame(row_count=1200, seed=0):
    """Return a table whose target `y` gives every kind of generator something to find."""
    rng = np.random.default_rng(seed)
    shop, desk = rng.integers(150, size=row_count), rng.integers(6, size=(2, row_count))
    a, b = rng.uniform(1, 9, (2, row_count))
    frame = pd.DataFrame(
        {
            "note": make_sentences(rng, row_count),
            "day": pd.Timestamp("2022-01-01")
            + pd.to_timedelta(rng.integers(700, size=row_count), "D"),
            "bay": [f"{'ABC'[n % 3]}/{n}" for n in rng.integers(60, size=row_count)],
            "shop": [f"shop{n}" for n in shop],
            "row": [f"r{n}" for n in desk[0]],
            "seat": [f"s{n}" for n in desk[1]],
            "a": a,
            "b": b,
        }
    )
    frame["y"] = 2 * frame["note"].str.contains("aka|blo|cmi") + np.sin(shop * 7.0) + a / b
    frame["y"] += np.sin(desk[0] * 11.0 + desk[1] ** 2) + rng.normal(0, 0.2, row_count)
    frame.loc[::50, ["note", "day", "bay", "a"]] = None
    return frame


def load_frame(frame, features="auto", **cv):
    spec, splits = DataSpec(target="y"), SplitSpec(**cv)
    return load_dataset("table", spec, splits, 0, Path(), frame, False, features=features)


def fit_features(dataset, *kinds, excluded=()):
    """Return all rows of `dataset` with the basic kinds and `kinds`."""
    data = dataset.to_training_data()
    plan = FeaturePlan((*data.feature_plan.kinds, *kinds), excluded)
    return generate_features(replace(data, feature_plan=plan), np.arange(len(data.y)))


def transform_frame(dataset, features, frame):
    """Return the generated columns of the new rows `frame`, by name."""
    rows = read_new_rows(frame, dataset.schema, build_column_profiles(dataset.schema, dataset.X))
    return pd.DataFrame(
        features.transform(rows.X, rows.texts), columns=[*dataset.features, *features.names]
    )


def list_overrides(frame, directory):
    """Write `frame`, and return the arguments of a small sweep on it."""
    frame.to_csv(path := directory / "table.csv", index=False)
    return (
        f"data.path={path}",
        "data.target=y",
        "algorithms=[scratch_gbm]",
        "learning_rate=[0.1]",
        "n_estimators=[100]",
        "cv.folds=3",
        "cv.independent=true",
        "features=auto",
    )
