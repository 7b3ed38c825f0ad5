"""`evaluate`, against scikit-learn's metrics and SciPy's bootstrap."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.stats import bootstrap
from sklearn import metrics

from harness import InputError
from harness.cli.main import main
from harness.inference.evaluation import EvaluatedModel, evaluate_models
from harness.inference.model_store import ModelStore
from harness.inference.selection import resolve_model
from harness.tracking.records import DESCRIPTION_TAG
from tests.inference.sweeps import run_sweep
from tests.tracking.stores import count_runs, create_client, get_summary, search_runs


def generate_rows(row_count, seed):
    """Return features, a quantity `amount`, and a label `y` whose rarer class is 007."""
    random = np.random.default_rng(seed)
    x, plan = random.normal(size=(2, row_count)), random.choice(["a", "b", "=c"], row_count)
    amount = 3 * x[0] + x[1] + (plan == "a") + random.normal(0, 2, row_count)
    columns = {"x0": x[0], "x1": x[1], "plan": plan, "w": random.random(row_count)}
    return pd.DataFrame(columns | {"amount": amount, "y": np.where(amount > 2.5, "007", "010")})


TRAINING, LATER = generate_rows(400, 0), generate_rows(500, 1)


def sweep_table(directory, *overrides, frame=TRAINING, target="y"):
    directory.mkdir(exist_ok=True)
    frame = frame.drop(columns="amount" if target == "y" else "y")
    return run_sweep(directory, frame, *overrides, target=target)


def load_model(results):
    spec = resolve_model(results, {})
    return EvaluatedModel(
        results, spec, ModelStore.from_keys(results, {}, print).load_or_refit(spec)
    )


def select_scores(evaluation, sweep=None, value=""):
    table = evaluation.table
    is_selected = (table["sweep"] == (sweep or next(iter(evaluation.models)))) & (
        table["value"] == value
    )
    return table[is_selected].set_index("metric")


@pytest.fixture(scope="module")
def classification(tmp_path_factory):
    return sweep_table(tmp_path_factory.mktemp("labels"), "name=old", "metric=balanced_accuracy")


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    return sweep_table(tmp_path_factory.mktemp("values"), "data.weight=w", target="amount")


def test_labels_are_scored_as_they_ship_in_all_and_by_segment(classification):
    model = load_model(classification)
    evaluation = evaluate_models([model], LATER, by=["plan", "x0"])
    labels = model.loaded.predictor.predict(LATER)
    p = model.loaded.predictor.predict_proba(LATER)["007"]
    assert ((p > 0.5) != (labels == "007")).any()  # the selected threshold matters
    scores, y = select_scores(evaluation)["score"], LATER["y"]
    assert scores.index[0] == "balanced_accuracy"
    assert scores.iloc[0] == pytest.approx(metrics.balanced_accuracy_score(y, labels))
    assert scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(y == "007", p))
    assert select_scores(evaluation, "baseline")["score"]["accuracy"] == (y == "010").mean()
    for plan, rows in LATER.groupby("plan").indices.items():
        recall = select_scores(evaluation, value=plan).loc["recall"]
        expected = metrics.recall_score(y[rows], labels[rows], pos_label="007")
        assert (recall["row_count"], recall["score"]) == (len(rows), pytest.approx(expected))
    table = evaluation.table
    assert list(table.query("column == 'x0' and metric == 'recall'")["row_count"]) == [125] * 4
    assert list(table["column"].drop_duplicates()) == ["", "plan", "x0"]
    assert not evaluation.warnings


def test_weighted_values_have_scipys_interval_and_the_training_baseline(regression):
    model, y, weight = load_model(regression), LATER["amount"] + 1, LATER["w"].to_numpy()
    evaluation = evaluate_models([model], LATER.assign(amount=y))
    errors = ((model.loaded.predictor.predict(LATER) - y) ** 2).to_numpy()
    expected = bootstrap(
        (errors * weight, weight),
        lambda loss, weight, axis: loss.sum(axis) / weight.sum(axis),
        paired=True,
        method="percentile",
        rng=0,
    ).confidence_interval
    mse = select_scores(evaluation).loc["mse"]
    assert mse["score"] == pytest.approx(np.average(errors, weights=weight))
    assert (mse["score_low"], mse["score_high"]) == pytest.approx(expected, rel=0.02)
    mean = np.average(TRAINING["amount"], weights=TRAINING["w"])
    baseline = select_scores(evaluation, "baseline")["score"]["mse"]
    assert baseline == pytest.approx(np.average((y - mean) ** 2, weights=weight))
    unweighted = evaluate_models([model], LATER.assign(amount=y).drop(columns="w"))
    assert select_scores(unweighted)["score"]["mse"] == pytest.approx(errors.mean())
    assert any("unweighted" in note for note in unweighted.notes)


def test_difference_is_paired_whatever_the_class_order(classification, tmp_path):
    overrides = ("name=new", "data.classes=['010','007']", "data.drop=[x1]")
    models = [load_model(classification), load_model(sweep_table(tmp_path, *overrides))]
    evaluation = evaluate_models(models, LATER)
    old, new = evaluation.models
    losses = [
        (model.loaded.predictor.predict_proba(LATER)["007"] - (LATER["y"] == "007")) ** 2
        for model in models
    ]
    differences = (losses[1] - losses[0]).to_numpy()
    expected = bootstrap((differences,), np.mean, method="percentile", rng=0).confidence_interval
    row = select_scores(evaluation, f"{new} - {old}").loc["mse"]
    assert row["score"] == pytest.approx(differences.mean())
    assert (row["score_low"], row["score_high"]) == pytest.approx(
        expected, abs=np.ptp(expected) / 10
    )
    accuracy = (models[1].loaded.predictor.predict(LATER) == LATER["y"]).mean()
    assert select_scores(evaluation, new)["score"]["accuracy"] == pytest.approx(accuracy)


def test_groups_are_resampled_whole(tmp_path):
    training = TRAINING.assign(shop=np.arange(400) // 4)
    model = load_model(sweep_table(tmp_path, "cv.group=shop", frame=training, target="amount"))
    rows = LATER[:50].assign(shop=np.arange(50))

    def measure_width(frame):
        mse = select_scores(evaluate_models([model], frame)).loc["mse"]
        return mse["score_high"] - mse["score_low"]

    assert measure_width(pd.concat([rows] * 9)) == pytest.approx(measure_width(rows))


def test_training_rows_are_recognized_after_the_table_is_gone(tmp_path):
    results = sweep_table(tmp_path)
    load_model(results)
    (tmp_path / "training.csv").unlink()
    pd.concat([LATER, TRAINING[:30]]).iloc[:, ::-1].to_csv(
        path := tmp_path / "mixed.csv", index=False
    )
    model = load_model(results)
    (warning,) = evaluate_models([model], path).warnings
    accuracy = (model.loaded.predictor.predict(LATER) == LATER["y"]).mean()
    assert "30 of the 530 rows are training rows" in warning and f"{accuracy:.4g}" in warning


def test_rows_that_match_by_chance_are_not_called_training_rows(tmp_path):
    def coarsen(frame):
        return frame.drop(columns="w").round(0)

    overrides = ("cv.independent=true", "cv.group_duplicates=false")
    model = load_model(sweep_table(tmp_path, *overrides, frame=coarsen(TRAINING)))
    assert not evaluate_models([model], coarsen(LATER)).warnings
    assert evaluate_models([model], coarsen(TRAINING)).warnings


def test_unknown_label_is_refused_with_advice_that_works(classification):
    model, rows = load_model(classification), LATER.copy()
    rows.loc[[3, 4], "y"] = ["maybe", None]
    with pytest.raises(
        InputError, match=r"row 4, the target 'y' is 'maybe'.*data.missing=\[maybe\]"
    ):
        evaluate_models([model], rows)
    evaluation = evaluate_models([model], rows, data={"missing": ["maybe"]})
    assert set(evaluation.table["row_count"]) == {498}
    assert "Left out 2 rows without a 'y'." in evaluation.notes


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (LATER.drop(columns="amount"), {}, "lack the target column 'amount'"),
        (LATER.assign(amount=np.nan), {}, "No row has a value"),
        (LATER.assign(amount="high"), {}, "'high'; expected a finite number"),
        (LATER.assign(amount=np.inf), {}, "expected a finite number"),
        (LATER.assign(w=-1), {}, "weight in 'w' is negative"),
        (LATER, {"by": "plna"}, "Unknown column 'plna' in by"),
        (LATER, {"threshold": 0.3}, "threshold needs two classes"),
    ],
)
def test_invalid_input_is_named(regression, rows, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_models([load_model(regression)], rows, **options)


def test_sweeps_of_different_targets_are_refused(classification, regression):
    with pytest.raises(InputError, match="cannot be compared"):
        evaluate_models([load_model(classification), load_model(regression)], LATER)


@pytest.mark.slow
def test_command_writes_the_table_and_logs_each_sweep_once(classification, tmp_path, capsys):
    old = shutil.copytree(classification.directory, tmp_path / "old")
    retrained = sweep_table(tmp_path, "name=new", "n_estimators=1", "learning_rate=0.01")
    LATER.to_csv(rows := tmp_path / "later.csv", index=False)
    assert main(["publish", str(old)]) == 0
    arguments = ["evaluate", str(old), str(retrained.directory), str(rows), "by=[plan]"]
    for _ in range(2):
        assert main([*arguments, f"to={tmp_path / 'scores.csv'}"]) == 0
    assert "is significantly worse than old in balanced accuracy" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "scores.csv")
    assert ",".join(table) == "sweep,column,value,row_count,metric,score,score_low,score_high"
    assert set(table["value"].dropna()) == {"a", "b", "'=c"}
    assert main([*arguments, f"to={rows}"]) == 2
    assert main(["publish", str(old)]) == 0

    client = create_client(tmp_path)
    assert count_runs(client, "new") == {("evaluation", "FINISHED"): 1}
    (run,) = search_runs(client, "old", "tags.level = 'evaluation'")
    assert run.data.metrics["balanced_accuracy"] == pytest.approx(table["score"][0])
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["evaluation.csv"]
    summary = get_summary(client, "old")
    assert summary.data.tags[DESCRIPTION_TAG].count(run.info.run_id) == 1
    assert summary.info.run_id in run.data.tags[DESCRIPTION_TAG]


def test_training_rows_are_recognized_with_compound_codes(tmp_path):
    def add_codes(frame, seed):
        numbers = np.random.default_rng(seed).integers(90, size=len(frame))
        return frame.assign(seat=[f"{'ABC'[n % 3]}/{n}/{'LR'[n % 2]}" for n in numbers])

    training = add_codes(TRAINING, 0)
    model = load_model(sweep_table(tmp_path, "cv.independent=true", frame=training))
    rows = pd.concat([add_codes(LATER, 1).replace("A/0/L", "A/999/L"), training[-30:]])
    assert model.loaded.predictor.read_rows(rows).texts
    assert "30 of the 530 rows" in evaluate_models([model], rows).warnings[0]
