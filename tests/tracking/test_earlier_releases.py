"""Publishing to a store that release 0.3.0 filled must find its runs and views, not add copies."""

import shutil
from hashlib import sha256
from pathlib import Path

import pytest

from harness.analysis.leaderboard import build_leaderboards
from harness.records import HyperparameterConfig
from harness.storage.results import read_results
from harness.tracking.records import DESCRIPTION_TAG
from harness.tracking.runs import build_runs, compute_run_key
from harness.tracking.views import build_views
from tests.tracking.stores import create_client, get_summary, publish_results, search_runs

STORAGE = Path(__file__).parent.parent / "storage"
# Digests of the `place_id` tags and of the view keys that release 0.3.0 logged. Never update them.
RELEASED_KEYS = {
    "format_1/one_depth": ("b45eb250c0c4748b", "8d110f3dae155151"),
    "format_1/two_depths": ("f03ef462ca1170d7", "3934f6e8ac8a982b"),
    "format_2/grid": ("0be940c8c6432fdb", "da1fb7c0b31db23c"),
    "format_2/tuning": ("842373844db47cc5", "0e43ec252c00ccc3"),
}


def digest_keys(keys):
    return sha256(" ".join(sorted(keys)).encode()).hexdigest()[:16]


@pytest.mark.parametrize("path", RELEASED_KEYS)
def test_run_and_view_keys_are_those_of_release_0_3(path):
    results = read_results(STORAGE / path)
    boards = build_leaderboards(results)
    run_keys = [run.key for run in build_runs(results, boards)]
    view_keys = [
        view.key
        for view in build_views(results.manifest, boards)
        if "hyperparameters against score" not in view.name  # added in a later release
    ]
    assert (digest_keys(run_keys), digest_keys(view_keys)) == RELEASED_KEYS[path]


def test_tuning_and_early_stopping_keys_are_those_of_release_0_3():
    values = {"learning_rate": 0.05, "max_depth": 4, "reg_lambda": 1.5}
    config = HyperparameterConfig.from_values("xgboost", values)
    assert compute_run_key("trial", "größe", config, (0, 1, 7)) == "03bf83e68ef6d425"
    assert compute_run_key("cell", "iris", config, "tuned") == "96a521e97bd5dc59"
    assert compute_run_key("cell", "iris", config, "auto") == "13a3b30e011f7d21"
    assert compute_run_key("curve", "iris", HyperparameterConfig("xgboost")) == "730263331bcd4f1f"


def test_summary_of_release_0_3_keeps_its_description(local_tracking, tmp_path):
    results = read_results(shutil.copytree(STORAGE / "format_1/one_depth", tmp_path / "sweep"))
    name, description = results.manifest.name, "**Use** lightgbm: rate 0.1. I agree."
    experiment = local_tracking.call("experiment.open_experiment", name)
    client = create_client(local_tracking.destination.output)
    tags = {"sweep_id": results.manifest.sweep_id, "level": "summary", "content_id": "0" * 32}
    run_id = client.create_run(
        experiment.experiment_id, tags=tags | {DESCRIPTION_TAG: description}
    ).info.run_id
    for _ in range(2):
        publish_results(local_tracking, results)
    summary = get_summary(client, name)
    assert (summary.info.run_id, summary.data.tags[DESCRIPTION_TAG]) == (run_id, description)
    assert len(search_runs(client, name)) == 13
