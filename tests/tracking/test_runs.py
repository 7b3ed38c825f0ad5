"""The runs of a tuning sweep whose trials cover several folds."""

from dataclasses import replace

import pytest
from msgspec import structs

from harness.analysis.leaderboard import build_leaderboards
from harness.storage.manifest import ENSEMBLE, ModelSelection
from harness.tracking.records import DESCRIPTION_TAG
from tests.sweeps import build_plan, run_fits_in_process
from tests.tracking.stores import create_client, get_summary, publish_results, search_runs


def test_trials_ensemble_and_stopped_algorithm(local_tracking, tmp_path):
    overrides = (
        "+sweep=tune",
        "datasets=diabetes",
        "name=ensembled",
        "features=none",
        "cv.folds=2",
    )
    search = ("algorithms=[xgboost,lightgbm,sklearn_hist_gbm]", "search.trials=3", "max_trees=20")
    results = run_fits_in_process(build_plan(*overrides, *search, f"output={tmp_path}"))
    tuned = dict(results.manifest.tuned["diabetes"])
    members = tuple(
        structs.replace(tuned[n].members[0], weight=0.5) for n in ("xgboost", "lightgbm")
    )
    tuned[ENSEMBLE] = structs.replace(tuned["xgboost"], members=members)
    tuned["sklearn_hist_gbm"] = structs.replace(
        tuned["sklearn_hist_gbm"], stop_reason="behind", fold_scores={}
    )
    manifest = structs.replace(
        results.manifest,
        tuned={"diabetes": tuned},
        selections={"diabetes": ModelSelection(members)},
    )
    cells = results.cells.query("algorithm != 'sklearn_hist_gbm' or fold == 0")
    publish_results(local_tracking, results := replace(results, manifest=manifest, cells=cells))

    client = create_client(local_tracking.destination.output)
    trials = search_runs(client, "ensembled", "tags.level = 'trial'")
    expected = cells.groupby(["algorithm", "trial"])["valid_mse"].agg(["mean", "size"])
    assert len(trials) == len(expected) == 9
    for run in trials:
        mean, size = expected.loc[run.data.params["algorithm"], int(run.data.params["trial"])]
        assert run.data.metrics["valid_mse"] == pytest.approx(mean)
        assert int(run.data.params["folds"]) == size
    starred = [run.data.params["algorithm"] for run in trials if run.info.run_name[0] == "★"]
    assert sorted(starred) == ["lightgbm", "xgboost"]

    rows = search_runs(client, "ensembled", "tags.level = 'cell'")
    rows.sort(key=lambda run: run.data.metrics["pick_order"])
    (board,) = build_leaderboards(results)
    assert [run.data.params["algorithm"] for run in rows] == [e.algorithm for e in board.entries]
    assert rows[0].info.run_name == "★ ensemble diabetes"
    assert rows[0].data.params["member_2"].startswith("lightgbm weight=0.5 ")
    assert rows[-1].info.run_name == "sklearn_hist_gbm (stopped) diabetes"
    assert {run.info.status for run in rows} == {"FINISHED"}
    assert "[diabetes trials](" in get_summary(client, "ensembled").data.tags[DESCRIPTION_TAG]
