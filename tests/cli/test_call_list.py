"""An end-to-end sweep with costs: all outputs agree on the recommended model and its scores."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

from harness.analysis.threshold import summarize_threshold
from harness.cli.main import main
from harness.storage.results import read_results
from tests.sweeps import build_config, build_plan, find_sweep_directory, run_harness
from tests.tracking.stores import create_client, search_runs

pytestmark = pytest.mark.slow

SWEEP = (
    *("+sweep=lr_grid", "data.target=bought", "metric=average_precision", "cv.folds=3"),
    *("algorithms=[scratch_gbm,xgboost]", "learning_rate=[0.03,0.1]", "n_estimators=[3,12]"),
    "costs.false_negative=5",
)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    directory, random = tmp_path_factory.mktemp("calls"), np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(900, 3)), columns=["duration", "age", "noise"])
    table.insert(0, "Id", np.arange(1, 901))
    table["job"] = random.choice(["clerk", "nurse", "smith", None], 900)
    logit = 2 * table.duration + table.age / 2 + (table.job == "nurse") + random.logistic(size=900)
    table["bought"] = np.where(logit > 2.5, "bought", "no").astype(object)
    table.loc[[3, 4], "bought"] = None
    table.to_csv(path := directory / "calls.csv", index=False)
    process = run_harness(*SWEEP, f"data.path={path}", cwd=directory)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout, read_results(find_sweep_directory(directory / "results")), path


def test_the_saved_predictions_give_each_algorithms_score(sweep):
    printed, results, path = sweep
    assert "The positive class is 'bought', the rarer one" in printed
    rows, summary = results.predictions, pd.read_csv(results.directory / "summary.csv")
    assert list(rows["y"]) == list(pd.read_csv(path)["bought"][rows["row"]])
    for row in summary.itertuples():
        folds = rows[rows["algorithm"] == row.algorithm].groupby("fold")
        scores = [average_precision_score(f.y == "bought", f.p_bought) for _, f in folds]
        assert (folds.size().sum(), np.mean(scores)) == (898, pytest.approx(row.score))


def test_strongest_feature_has_the_highest_importance(sweep):
    first, second, *_ = sweep[1].importance.itertuples()
    assert first.feature == "duration" and first.importance > 3 * (second.importance + first.spread)
    assert "Top features by permutation importance: duration" in sweep[0]


def test_all_outputs_give_the_same_recommended_model(sweep, capsys):
    printed, results, path = sweep
    (row,) = pd.read_csv(results.directory / "summary.csv").query("recommended").itertuples()
    key = ["algorithm", "learning_rate", "n_estimators"]
    best = results.cells.groupby(key)["valid_average_precision"].mean().idxmax()
    assert (row.algorithm, row.learning_rate, row.n_estimators) == best
    cells = results.cells
    chosen = cells.loc[cells.groupby("fold")["valid_average_precision"].idxmax()]
    assert row.expected == pytest.approx(chosen["test_average_precision"].mean())
    client = create_client(results.directory.parent)
    (summary,) = search_runs(client, "lr_grid", "tags.level = 'summary'")
    recommendation = f"{row.algorithm} learning_rate={row.learning_rate:g} "
    recommendation += f"n_estimators={row.n_estimators}"
    for text in (
        printed,
        (results.directory / "report.md").read_text(),
        summary.data.tags["mlflow.note.content"],
    ):
        assert recommendation in text.replace("\\", "") and f"{row.expected:.3f}" in text
    runs = search_runs(client, "lr_grid", "tags.level = 'cell'")
    top = min(runs, key=lambda run: run.data.metrics["pick_order"])
    assert [top.data.params[name] for name in key] == list(map(str, best))
    assert top.data.params["seed"] == "0" and top.info.end_time > top.info.start_time

    out = path.with_name("out.csv")
    assert main(["predict", str(results.directory), str(path), f"to={out}"]) == 0
    assert row.algorithm in "".join(capsys.readouterr())
    threshold = results.manifest.selections["calls"].decision_rule.threshold
    predicted = pd.read_csv(out)
    assert threshold < 0.4  # a false negative costs five false positives
    assert list(predicted.prediction == "bought") == list(predicted.p_bought >= threshold)


def test_the_threshold_has_the_least_cost_on_validation_rows(sweep):
    rows = sweep[1].validation.query("algorithm == 'xgboost'")

    def cost(threshold):
        flagged, bought = rows.p_bought >= threshold, rows.y == "bought"
        return (flagged & ~bought).sum() + 5 * (bought & ~flagged).sum()

    threshold = summarize_threshold(sweep[1], "calls", "xgboost")
    assert cost(threshold.value) <= min(map(cost, np.linspace(0, 1, 101)))
    assert threshold.score < threshold.score_at_half and threshold.confusion.sum() == 898


def test_pasted_code_gives_the_cells_score_on_the_raw_file(sweep):
    _, results, path = sweep
    code = re.search(r"```python\n(.*?)```", (results.directory / "report.md").read_text(), re.S)[1]
    exec(code, names := {})
    table, dataset = pd.read_csv(path), build_plan(*SWEEP, f"data.path={path}").datasets["calls"]
    train, test = (
        table.iloc[dataset.rows[getattr(dataset.splits[0], part)]] for part in ("train", "test")
    )
    p = names["model"].fit(train, train["bought"]).predict_proba(test)[:, 0]
    (row,) = pd.read_csv(results.directory / "summary.csv").query("recommended").itertuples()
    key = ["algorithm", "learning_rate", "n_estimators", "fold"]
    cell = results.cells.set_index(key).loc[row.algorithm, row.learning_rate, row.n_estimators, 0]
    assert average_precision_score(test["bought"] == "bought", p) == pytest.approx(
        cell.test_average_precision
    )


def test_recommendation_on_the_grid_boundary_gets_a_valid_tune_command(sweep):
    command = re.search("To search further: python -m harness (.*)", sweep[0])[1]
    sweep_config = build_config(*shlex.split(command))
    assert (sweep_config.search.kind, list(sweep_config.datasets)) == ("tune", ["calls"])
    assert sweep_config.metric == "average_precision"
