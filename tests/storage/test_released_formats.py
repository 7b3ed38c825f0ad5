"""Directories as a released version wrote them. Never regenerate one: add another."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer

from harness.cli.main import main
from harness.fingerprint import get_package_version
from harness.search.plan import SweepPlan
from harness.storage.manifest import restore_sweep_config
from harness.storage.migrations import migrate_manifest
from harness.storage.results import read_results, write_results
from tests.sweeps import run_fits, select_scores
from tests.tracking.stores import count_runs, create_client

HERE = Path(__file__).parent
ROW_COUNTS = {
    "format_1/one_depth": (16, 32),
    "format_1/two_depths": (40, 80),
    "format_2/grid": (32, 128),
    "format_2/tuning": (16, 0),
}
SELECTION_COLUMNS = ["learning_rate", "n_estimators", "max_depth", "params", "recommended"]


def copy_sweep(name, tmp_path):
    return shutil.copytree(HERE / name, tmp_path / "sweep")


def has_stored_versions(manifest):
    return all(get_package_version(p) == manifest.versions[p] for p in ("lightgbm", "scikit-learn"))


@pytest.mark.parametrize("name", ROW_COUNTS)
def test_a_released_format_opens_whole_and_keeps_its_summary(tmp_path, name):
    directory = copy_sweep(name, tmp_path)
    results, stored = read_results(directory), pd.read_csv(directory / "summary.csv")
    assert (len(results.cells), len(results.curves)) == ROW_COUNTS[name]
    assert main(["report", str(directory)]) == 0
    assert "lightgbm" in (directory / "report.html").read_text(encoding="utf-8")
    summary = pd.read_csv(directory / "summary.csv")[stored.columns]
    if results.manifest.format_version == 2:  # its predictions allow for heavy tails in an interval
        upper_bounds = ["ci_high", "expected_high"]
        assert not (summary[upper_bounds] < stored[upper_bounds] * (1 - 1e-12)).any(axis=None)
        summary[upper_bounds] = stored[upper_bounds]
    pd.testing.assert_frame_equal(summary, stored)
    for file in "cells.csv", "curves.parquet", "manifest.json":
        assert (directory / file).read_bytes() == (HERE / name / file).read_bytes()


@pytest.mark.parametrize("name", ROW_COUNTS)
def test_a_released_format_loads_the_same_rows(tmp_path, name):
    manifest = read_results(HERE / name).manifest
    plan = SweepPlan(restore_sweep_config(tmp_path / "sweep", manifest, {}), stored=manifest)
    for dataset, record in manifest.datasets.items():
        assert plan.load_dataset(dataset).fingerprint == record.fingerprint


@pytest.mark.parametrize("name", ["grid", "tuning"])
def test_format_2_predicts_the_labels_that_its_release_did(tmp_path, name):
    directory, features = (
        copy_sweep(f"format_2/{name}", tmp_path),
        load_breast_cancer(as_frame=True).data,
    )
    rows = features[:200] * 0.5 + features[200:400].reset_index(drop=True) * 0.5
    rows.to_csv(path := tmp_path / "new.csv", index=False)
    output = tmp_path / "out.csv"
    assert (
        main(["predict", str(directory), str(path), "dataset=breast_cancer", f"to={output}"]) == 0
    )
    expected = pd.read_csv(HERE / f"format_2/{name}_predictions.csv")["prediction"]
    agreement = (pd.read_csv(output)["prediction"] == expected).mean()
    assert agreement >= (1 if has_stored_versions(read_results(directory).manifest) else 0.95)


def test_reading_does_not_depend_on_which_metrics_exist(tmp_path):
    """The sweep lacks the columns of one known metric, and is ranked by an unknown one."""
    directory = copy_sweep("format_2/grid", tmp_path)
    expected = pd.read_csv(directory / "summary.csv")

    def rename_metric(table):
        kept = table.drop(columns=table.filter(like="_lift").columns)
        return kept.rename(columns=lambda name: name.replace("_f1", "_jaccard"))

    rename_metric(pd.read_csv(directory / "cells.csv")).to_csv(directory / "cells.csv", index=False)
    rename_metric(pd.read_parquet(directory / "curves.parquet")).to_parquet(
        directory / "curves.parquet"
    )
    manifest = json.loads((directory / "manifest.json").read_text().replace('"f1"', '"jaccard"'))
    (directory / "manifest.json").write_text(json.dumps(manifest))
    assert main(["report", str(directory)]) == 0
    summary = pd.read_csv(directory / "summary.csv")
    assert summary["metric"][0] == "jaccard"
    columns = ["algorithm", "score", *SELECTION_COLUMNS]
    pd.testing.assert_frame_equal(summary[columns], expected[columns])


@pytest.mark.parametrize("name", ["format_1/two_depths", "format_2/grid", "format_2/tuning"])
@pytest.mark.slow
def test_a_released_format_is_reproduced(tmp_path, capsys, name):
    directory = copy_sweep(name, tmp_path)
    manifest, status = (
        read_results(directory).manifest,
        main(["reproduce", str(directory), "workers=1"]),
    )
    output = capsys.readouterr().out
    assert status == 0 or "differ" in output
    if has_stored_versions(manifest) and "hardware" not in output.lower():
        assert status == 0  # on other hardware, the last digit of a logarithm may differ


def test_format_1_is_compared_with_a_new_sweep(tmp_path, capsys):
    directory = copy_sweep("format_1/two_depths", tmp_path)
    stored = read_results(directory)
    write_results(new := run_fits(tmp_path, *stored.manifest.arguments, "workers=1"))
    assert main(["diff", str(directory), str(new.directory)]) == 0
    assert "20 cells that both" in capsys.readouterr().out
    if has_stored_versions(stored.manifest):
        old_scores, new_scores = (
            select_scores(each.cells.query("algorithm == 'lightgbm'")) for each in (stored, new)
        )
        pd.testing.assert_frame_equal(new_scores, old_scores, check_like=True, rtol=1e-12)


@pytest.mark.slow
def test_format_1_is_published_and_exported(tmp_path, monkeypatch, capsys):
    directory = copy_sweep("format_1/two_depths", tmp_path)
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)  # as inside someone's `mlflow run`
    assert main(["publish", str(directory)]) == 0
    assert main(["export", str(directory), "dataset=iris", "algorithm=lightgbm"]) == 0
    assert "lightgbm learning_rate=" in capsys.readouterr().out
    counts = count_runs(create_client(directory.parent), "quick")
    assert {level: n for (level, _), n in counts.items()} == {
        "cell": 20,
        "curve": 10,
        "summary": 1,
        "model": 1,
    }


def test_an_earlier_gradient_boosting_classifier_is_refitted_without_a_step_limit():
    manifest = json.loads((HERE / "format_2/grid/manifest.json").read_bytes())
    manifest["recipes"][0]["estimator"] = "algorithms.GradientBoostingClassifier"
    first, *others = migrate_manifest(manifest)["recipes"]
    assert first["params"]["max_step"] is None
    assert not any("max_step" in recipe["params"] for recipe in others)
