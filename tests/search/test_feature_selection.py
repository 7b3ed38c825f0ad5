"""`features=auto` in a sweep: the kept kinds, the scores and the importances."""

import numpy as np
import pandas as pd
import pytest

from harness.features.encoding import InputCapabilities
from harness.search.feature_selection import prepare_features
from harness.training.trainer import Fold
from harness.training.worker import run_feature_task
from tests.features.tables import list_overrides, make_mixed_frame, make_sentences
from tests.sweeps import build_plan, run_fits, run_fits_in_process


def prepare_frame(frame, directory, *overrides, time_limit_s=np.inf):
    (problem,) = build_plan(*list_overrides(frame, directory), *overrides).problems.values()
    preparation, results = prepare_features(problem, time_limit_s), None
    with pytest.raises(StopIteration) as stop:
        while tasks := preparation.send(results):
            results = [run_feature_task(task, problem.data) for task in tasks]
    return stop.value.value.data


def make_skewed_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(size=(1500, 6))).add_prefix("x")
    return frame.assign(y=100 * np.exp(frame.sum(axis=1) + rng.normal(0, 0.1, 1500)))


def test_noise_labels_stay_at_chance(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"note": make_sentences(rng, 1500), "y": rng.integers(2, size=1500)})
    frame["shop"], frame["x"] = (
        [f"shop{n}" for n in rng.integers(400, size=1500)],
        rng.normal(size=1500),
    )
    cells = run_fits_in_process(build_plan(*list_overrides(frame, tmp_path))).cells
    assert cells["test_roc_auc"].mean() == pytest.approx(0.5, abs=0.04)


def test_useful_kinds_are_kept_and_importance_is_by_the_users_columns(tmp_path):
    overrides = list_overrides(frame := make_mixed_frame(), tmp_path)
    results = run_fits(tmp_path / "output", *overrides, "workers=1")
    basic = run_fits_in_process(build_plan(*overrides, "features=basic"))
    plan = results.manifest.datasets["table"].feature_plan
    assert "text" in plan.kinds
    assert all(gain.is_kept == (gain.kind in plan.kinds) for gain in plan.gains)
    assert results.cells["test_mse"].mean() < 0.7 * basic.cells["test_mse"].mean()
    importance = results.importance.set_index("feature")["importance"]
    assert set(importance.index) == set(frame.columns) - {"y"}
    assert importance[["note", "a", "b"]].min() > 5 * importance[["day", "bay"]].max()
    effect = results.effects.query("feature == 'b'")["prediction"].to_numpy()
    assert effect[0] > effect[-1] + 2  # y falls as 1 / b


def test_a_log_target_is_kept_only_under_the_default_loss(tmp_path):
    options = prepare_frame(make_skewed_frame(), tmp_path).options
    assert options.log_target
    assert 1 < options.log_correction < 1.1
    assert not prepare_frame(make_skewed_frame(), tmp_path, "loss=poisson").options.log_target


def test_a_splits_log_correction_does_not_use_its_test_targets(tmp_path):
    data = prepare_frame(make_skewed_frame(), tmp_path)
    split, corrections = data.splits[2], data.options.split_log_corrections
    fold = Fold.from_split(data, split, InputCapabilities())
    assert fold.training.target_transform.log_correction == corrections[2]
    outlier = np.intersect1d(data.splits[0].valid, split.test)[0]
    frame = make_skewed_frame()
    frame.loc[outlier, "y"] *= 20
    changed = prepare_frame(frame, tmp_path).options
    assert changed.log_correction > data.options.log_correction + 0.01
    assert changed.split_log_corrections[2] < corrections[2] + 0.001  # the outlier is left out


def test_kinds_without_time_are_reported_as_not_tried(tmp_path):
    data = prepare_frame(make_skewed_frame(), tmp_path, time_limit_s=0)
    assert {gain.gain for gain in data.feature_plan.gains} == {None}
    assert not data.feature_plan.kinds


def test_a_table_of_text_alone_is_classified(tmp_path):
    notes = pd.Series(make_sentences(np.random.default_rng(0), 600))
    frame = pd.DataFrame({"note": notes, "y": notes.str.contains("aka|blo|cmi|dnu")})
    cells = run_fits_in_process(build_plan(*list_overrides(frame, tmp_path))).cells
    assert cells["test_accuracy"].mean() > 0.9


def test_text_that_states_the_target_gets_a_warning(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=600), "y": rng.choice(["kept", "lost"], 600)})
    frame["note"] = frame["y"] + " " + make_sentences(rng, 600)
    manifest = run_fits_in_process(build_plan(*list_overrides(frame, tmp_path))).manifest
    (warning,) = manifest.datasets["table"].warnings
    assert "leakage: the text in 'note'" in warning
