"""The report's claims, on tables from real fits."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from msgspec import structs

from harness.analysis.leaderboard import build_leaderboards
from harness.analysis.selection import summarize_results
from harness.report.headline import show_results
from harness.terminal import Terminal
from tests.analysis.synthetic import replace_manifest_fields
from tests.report.sweeps import render_text, tune_churn_table
from tests.sweeps import build_plan, run_fits, run_fits_in_process

ROW_COUNT = 400


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Labels independent of the features, and enough cells for selection bias to show."""
    directory, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 5)), columns=list("abcde"))
    table.assign(y=rng.permutation(ROW_COUNT) % 2).to_csv(directory / "noise.csv", index=False)
    grid = ["algorithms=[xgboost,lightgbm]", "n_estimators=[1,2,3,5,10,20,30,50]", "workers=1"]
    return run_fits(directory, f"data.path={directory / 'noise.csv'}", "data.target=y", *grid)


def test_on_noise_the_score_stays_at_chance_and_no_algorithm_wins(noise):
    summary = summarize_results(noise)
    assert (summary["ci_low"] < 0.5).all() and (summary["ci_high"] > 0.5).all()
    assert (summary["score"] - 0.5).abs().max() < 2 * np.sqrt(0.25 / ROW_COUNT)
    selected_on_test = noise.cells.groupby(["algorithm", "fold"])["test_accuracy"].max().mean()
    assert selected_on_test > 0.55 > summary["score"].max()
    text = render_text(noise)
    assert "not significantly better" in text and "Clearly behind" not in text


def test_the_recommended_code_runs_as_pasted(noise):
    top = summarize_results(noise).query("recommended").iloc[0]
    namespace = {}
    exec(re.search("```python\n(.*?)```", render_text(noise), re.S)[1], namespace)
    table = pd.DataFrame(dict.fromkeys("abcde", np.arange(80) / 8))
    model = namespace["model"].fit(table, (table["a"] >= 5).astype(int))
    params = model.estimator.get_params()
    assert all(params[name] == top[name] for name in ("learning_rate", "n_estimators"))
    assert model.predict(table.iloc[[0, -1]]).tolist() == [0, 1]


@pytest.fixture(scope="module")
def tuning():
    overrides = ["+sweep=tune", "datasets=diabetes", "algorithms=lightgbm", "cv.folds=3"]
    overrides.append("features=none")
    return run_fits_in_process(build_plan(*overrides, "search.trials=4", "max_trees=30"))


@pytest.mark.parametrize(
    ("final_mse", "stop", "expected_text"),
    [
        (2000, "turned", "More time would probably help.** For lightgbm, .* was 1,000 "),
        (3000, "turned", "There is no evidence that more time would help.** .* was 0 "),
        (3000, "budget", "More time would probably help.** The time budget .* 3 of 3 folds"),
    ],
)
def test_tuning_says_whether_more_time_would_help(tuning, final_mse, stop, expected_text):
    step = tuning.cells.groupby("fold").cumcount()
    cells = tuning.cells.assign(
        spent_s=step + 1.0, leads=1.0, stop=stop, test_mse=np.where(step < 2, 3000.0, final_mse)
    )
    results = replace_manifest_fields(replace(tuning, cells=cells), selections={})
    assert re.search(expected_text.replace("**", r"\*\*"), render_text(results))


def test_hyperparameter_importance_needs_enough_trials(tuning):
    text = render_text(tuning)
    assert "### Tuning" in text and "Hyperparameter importance" not in text


def test_a_widened_or_missing_interval_is_explained(tmp_path, capsys):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=600), "y": rng.lognormal(sigma=3, size=600)})
    table.to_csv(path := tmp_path / "tail.csv", index=False)
    grid = ["algorithms=lightgbm", "learning_rate=0.1", "n_estimators=5"]
    results = run_fits_in_process(build_plan(f"data.path={path}", "data.target=y", *grid))
    show_results(results, build_leaderboards(results), Terminal())
    assert re.search("Uncertainty: .*heavy-tailed", capsys.readouterr().out)
    assert re.search(r"\*\*Uncertainty:\*\* .*heavy-tailed", render_text(results))


@pytest.mark.parametrize(("metric", "is_default"), [("f1", True), ("accuracy", False)])
def test_summary_announces_the_threshold_only_where_predict_uses_it(
    tmp_path, capsys, metric, is_default
):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    y = np.where(x + rng.normal(size=1000) > 2, "churned", "stayed")
    pd.DataFrame({"x": x, "y": y}).to_csv(path := tmp_path / "churn.csv", index=False)
    grid = ["algorithms=lightgbm", "learning_rate=0.1", "n_estimators=20", "cv.folds=2"]
    plan = build_plan(f"data.path={path}", "data.target=y", f"metric={metric}", *grid)
    results = run_fits_in_process(plan)
    (selection,) = results.manifest.selections.values()
    assert selection.auto_threshold != 0.5 or not is_default
    announcement = f"churned from a probability of {selection.auto_threshold:g}"
    summary, _, details = render_text(results).partition("## Details")
    show_results(results, build_leaderboards(results), Terminal())
    assert (announcement in summary) == (announcement in capsys.readouterr().out) == is_default
    assert ("scored at each fold's own threshold" in summary) == is_default
    assert announcement in details and ("threshold=auto\n" in details) != is_default


def replace_tuned(results, **changes):
    """Return `results` with the fields of the named rows changed, and no stored selection."""
    tuned = dict(results.manifest.tuned["churn"])
    for name, fields in changes.items():
        tuned[name] = structs.replace(tuned[name], **fields)
    return replace_manifest_fields(results, tuned={"churn": tuned}, selections={})


def test_recommended_ensemble_lists_its_members(capsys):
    results = tune_churn_table()
    tuned = results.manifest.tuned["churn"]
    weights = {"lightgbm": 0.7, "xgboost": 0.3}
    members = tuple(structs.replace(tuned[n].members[0], weight=w) for n, w in weights.items())
    scores = tuned["lightgbm"].fold_scores | {"test_accuracy": [0.99] * 3}
    results = replace_manifest_fields(
        results,
        tuned={
            "churn": tuned
            | {"ensemble": structs.replace(tuned["lightgbm"], members=members, fold_scores=scores)}
        },
        selections={},
    )
    show_results(results, build_leaderboards(results), Terminal())
    for text in capsys.readouterr().out, render_text(results).replace("**", ""):
        assert "Recommended: ensemble of 0.7 × lightgbm + 0.3 × xgboost" in text
        assert "ensemble (recommended)" in text
        for member in members:
            line = f"Member with weight {member.weight}: {member.algorithm} "
            assert re.search(f"{line}.*n_estimators={member.n_estimators}", text)


def test_stopped_algorithm_is_not_ranked_and_the_time_limit_has_its_command(capsys):
    limited = {"is_time_limited": True}
    rows = dict.fromkeys(tune_churn_table().manifest.tuned["churn"], limited)
    results = replace_tuned(tune_churn_table(), **rows | {"xgboost": {"stop_reason": "behind"}})
    config = results.manifest.config | {"search": {"kind": "tune", "time_limit_s": 30.0}}
    arguments = ("+sweep=tune", "search.time_limit_s=30", "data.path=churn.csv")
    results = replace_manifest_fields(results, config=config, arguments=arguments)
    show_results(results, build_leaderboards(results), Terminal())
    for text in capsys.readouterr().out, render_text(results).replace("**", ""):
        assert re.search(r"xgboost\W+stopped: clearly behind\W+–", text)
        assert "not ranked: xgboost\n" in text and "did not finish" not in text
        assert not re.search("(difference|behind): .*xgboost", text)
        assert "Limited by time:" in text
        assert "python -m harness +sweep=tune data.path=churn.csv search.time_limit_s=120\n" in text
    assert "Within 30 s for each dataset" in render_text(results)
    assert "search={'time_limit_s': 120})" in render_text(
        replace_manifest_fields(results, arguments=())
    )


def test_worst_segment_and_calibration_error_match_the_predictions():
    results = tune_churn_table()
    text = render_text(results)
    algorithm = summarize_results(results)["algorithm"][0]
    rows = results.predictions.query(f"algorithm == '{algorithm}' and y == 'churned'")
    recall = (rows["prediction"] == "churned").mean()
    worst = re.search(r"contract = two years, with .*recall (\S+) \(all rows: (\S+)\)", text)
    assert float(worst[1]) < 0.5 and worst[2] == f"{recall:.3f}"
    assert re.search(rf"\| contract: two years \| .* \*\*{worst[1]} \(", text)
    assert 0 < float(re.search(r"Calibration error:\*\* (\S+)", text)[1]) < 0.2
