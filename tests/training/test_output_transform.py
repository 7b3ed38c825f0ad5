"""What is scored: weights, thresholds, calibration, baselines, the target's range, and scorers."""

import numpy as np
import pandas as pd
import pytest
from msgspec import structs
from scipy.special import expit
from sklearn import metrics

from harness import InputError
from harness.training.decision import fit_temperature, select_best_threshold, transfer_threshold
from harness.training.metrics import Scoring
from harness.training.scorers import serialize_scorer
from harness.training.scoring import WeightedTargets, compute_baseline_scores
from tests.sweeps import LoadedPlan, build_config, run_fits_in_process, select_scores

RANDOM = np.random.default_rng(0)
FEATURES = pd.DataFrame(RANDOM.normal(size=(3000, 2)), columns=["a", "b"])
TRUE_PROBABILITY = expit(1.5 * FEATURES["a"] - 3)
IMBALANCED = FEATURES.assign(
    y=np.where(RANDOM.random(3000) < TRUE_PROBABILITY, "churned", "stayed")
)
SPEND = FEATURES.assign(
    y=np.exp(2 * FEATURES["a"] + RANDOM.normal(size=3000)) * (FEATURES["b"] > 0)
)


@pytest.fixture
def run_sweep(tmp_path):
    def run_table(table, *overrides, **config_values):
        table.to_parquet(path := tmp_path / "table.parquet")
        config = build_config(
            *(f"data.path={path}", "data.target=y", "cv.independent=true", "cv.folds=2"),
            *("algorithms=lightgbm", "learning_rate=0.2", "n_estimators=20", *overrides),
        )
        return run_fits_in_process(LoadedPlan(structs.replace(config, **config_values)))

    return run_table


def score_folds(predictions, metric, column="prediction", **options):
    return [metric(rows["y"], rows[column], **options) for _, rows in predictions.groupby("fold")]


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "random_forest", "scratch_gbm"])
def test_multiplying_the_weights_changes_no_score(run_sweep, name):
    table, weights = IMBALANCED[:600], np.random.default_rng(1).uniform(0.5, 2, 600)
    keys = (f"algorithms={name}", "data.weight=w", "profile=defaults")
    first, *others = (
        select_scores(run_sweep(table.assign(w=weights * factor), *keys).cells)
        for factor in (1, 1 / weights.sum(), 1e7)
    )
    for other in others:
        pd.testing.assert_frame_equal(other, first, rtol=1e-9)


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "catboost"])
@pytest.mark.parametrize("label", ["churned", "zz_churned"])
def test_scale_pos_weight_weights_the_positive_class_wherever_it_sorts(run_sweep, name, label):
    table = IMBALANCED.replace({"churned": label})
    results = run_sweep(table, f"algorithms={name}", f"algorithms.{name}.params.scale_pos_weight=6")
    assert results.predictions[f"p_{label}"].mean() > 2 * TRUE_PROBABILITY.mean()
    assert results.cells["test_roc_auc"].min() > 0.7


def test_class_weights_do_not_stop_a_fit_at_its_first_trees(run_sweep):
    keys = ("algorithms.lightgbm.params.is_unbalance=true", "learning_rate=0.05")
    assert run_sweep(IMBALANCED, *keys, "n_estimators=auto").cells["n_estimators"].max() > 5


@pytest.mark.parametrize(
    ("keys", "column", "metric"),
    [
        (["metric=balanced_accuracy"], "balanced_accuracy", metrics.balanced_accuracy_score),
        (["metric=matthews_corrcoef"], "custom", metrics.matthews_corrcoef),
        (
            ["metric=sklearn.metrics.cohen_kappa_score", "metric_direction=higher"],
            "custom",
            metrics.cohen_kappa_score,
        ),
    ],
)
def test_a_label_metric_is_scored_at_the_selected_threshold(run_sweep, keys, column, metric):
    results = run_sweep(IMBALANCED, *keys)
    rows, scores = results.predictions, results.cells[f"test_{column}"]
    assert list(scores) == pytest.approx(score_folds(rows, metric))
    at_half = rows.assign(prediction=np.where(rows["p_churned"] > 0.5, "churned", "stayed"))
    assert scores.mean() > np.mean(score_folds(at_half, metric)) + 0.03
    selection = results.manifest.selections["table"]
    assert selection.decision_rule.threshold == selection.auto_threshold < 0.4


def test_accuracy_has_no_threshold_unless_there_are_costs(run_sweep):
    plain = run_sweep(IMBALANCED, "metric=accuracy")
    assert plain.manifest.selections["table"].decision_rule.threshold is None
    costly = run_sweep(IMBALANCED, "metric=accuracy", "costs.false_negative=9")
    assert costly.manifest.selections["table"].decision_rule.threshold == pytest.approx(
        0.1, abs=0.07
    )
    scores = score_folds(costly.predictions, metrics.accuracy_score)
    assert list(costly.cells["test_accuracy"]) == pytest.approx(scores)


@pytest.mark.parametrize("seed", range(10))
def test_the_selected_threshold_is_as_good_as_any(seed):
    random = np.random.default_rng(seed)
    probability, weight = random.random(40).round(1), random.uniform(0.5, 2, 40)
    y = (random.random(40) < probability).astype(int)
    threshold = select_best_threshold(
        Scoring("classification", "f1", 1), WeightedTargets(y, weight), probability
    )
    scores = [
        metrics.f1_score(y, probability >= value, sample_weight=weight)
        for value in [threshold, *np.unique(probability)]
    ]
    assert scores[0] == pytest.approx(max(scores))


@pytest.mark.parametrize("class_count", [2, 5])
def test_temperature_scaling_undoes_a_known_compression(class_count):
    random = np.random.default_rng(0)
    true = random.dirichlet(np.full(class_count, 0.7), 8000)
    y = (random.random((8000, 1)) > true.cumsum(axis=1)).sum(axis=1)
    compressed = true**0.05 / (true**0.05).sum(axis=1, keepdims=True)
    assert fit_temperature(WeightedTargets(y), compressed) == pytest.approx(0.05, rel=0.06)


@pytest.mark.parametrize("name", ["sklearn_adaboost", "scratch_adaboost"])
def test_samme_gives_probabilities(run_sweep, name):
    rows = run_sweep(
        IMBALANCED, f"algorithms={name}", "learning_rate=1", "n_estimators=40"
    ).predictions
    assert rows["p_churned"].mean() == pytest.approx(TRUE_PROBABILITY.mean(), abs=0.025)
    assert np.abs(rows["p_churned"].to_numpy() - TRUE_PROBABILITY[rows["row"]]).mean() < 0.05


@pytest.mark.parametrize(
    ("scoring", "metric", "options"),
    [
        (Scoring("regression", "mse"), metrics.mean_squared_error, {}),
        (Scoring("regression", "mae"), metrics.mean_absolute_error, {}),
        (Scoring("regression", "rmsle"), metrics.root_mean_squared_log_error, {}),
        (Scoring("regression", "pinball", level=0.9), metrics.mean_pinball_loss, {"alpha": 0.9}),
    ],
)
def test_no_constant_beats_the_baseline(scoring, metric, options):
    random = np.random.default_rng(0)
    targets = WeightedTargets(random.lognormal(size=60), random.uniform(0.5, 2, 60))
    best = min(
        metric(targets.y, np.full(60, constant), sample_weight=targets.weight, **options)
        for constant in [*targets.y, *np.linspace(0.5, 2.5, 40)]
    )
    baseline = compute_baseline_scores(scoring, targets, targets, 0)[scoring.name]
    assert best * 0.999 < baseline <= best * (1 + 1e-12)


def test_the_baseline_of_f1_predicts_the_positive_class():
    targets = WeightedTargets(np.array([0, 0, 0, 1]))
    baseline = compute_baseline_scores(Scoring("classification", "f1", 1), targets, targets, 2)
    assert (baseline["f1"], baseline["accuracy"]) == (0.4, 0.75)


def test_only_a_non_negative_target_is_clipped_and_rmsle_fits_on_the_log(run_sweep):
    plain = run_sweep(SPEND, "learning_rate=1")
    assert plain.predictions["prediction"].min() == 0
    assert (
        run_sweep(SPEND.assign(y=SPEND["y"] - 0.01), "learning_rate=1")
        .predictions["prediction"]
        .min()
        < -0.01
    )
    on_log = run_sweep(SPEND.assign(y=np.log1p(SPEND["y"])), "metric=rmse").cells["test_rmse"]
    assert list(run_sweep(SPEND, "metric=rmsle").cells["test_rmsle"]) == pytest.approx(list(on_log))


@pytest.mark.slow
def test_a_scorer_works_by_name_and_as_an_object(run_sweep):
    by_name = run_sweep(SPEND, "metric=neg_median_absolute_error")
    expected = score_folds(by_name.predictions, metrics.median_absolute_error)
    assert list(-by_name.cells["test_custom"]) == pytest.approx(expected)

    options = {"beta": 2, "pos_label": "churned"}
    scorer = metrics.make_scorer(lambda y, p: metrics.fbeta_score(y, p, **options))
    by_object = run_sweep(IMBALANCED, **serialize_scorer(scorer))
    expected = score_folds(by_object.predictions, metrics.fbeta_score, **options)
    assert list(by_object.cells["test_custom"]) == pytest.approx(expected)
    assert by_object.manifest.selections["table"].decision_rule.threshold < 0.4

    on_probabilities = run_sweep(IMBALANCED, **serialize_scorer(metrics.get_scorer("roc_auc")))
    assert list(on_probabilities.cells["test_custom"]) == pytest.approx(
        list(on_probabilities.cells["test_roc_auc"])
    )
    assert not on_probabilities.manifest.datasets["table"].scoring.selects_threshold
    with pytest.raises(InputError, match=r"make_scorer\(f1_score\)"):
        serialize_scorer(metrics.f1_score)


@pytest.mark.parametrize("factor", [0.2, 1, 4])
def test_a_threshold_follows_a_refit_that_shifts_the_probabilities(factor):
    random = np.random.default_rng(0)
    probability = random.beta(1, 30, 20_000)
    is_positive = random.random(20_000) < probability
    threshold = transfer_threshold(
        0.08, is_positive, probability, is_positive, factor * probability
    )
    assert np.mean(factor * probability >= threshold) == pytest.approx(
        np.mean(probability >= 0.08), abs=0.01
    )
    assert (threshold == 0.08) == (factor == 1)


def test_a_threshold_stays_where_the_refit_only_overfits():
    random = np.random.default_rng(0)
    probability = random.beta(1, 10, 2000)
    is_positive = random.random(2000) < probability
    memorized = (probability + 9 * is_positive) / 10
    assert transfer_threshold(0.2, is_positive, probability, is_positive, memorized) == 0.2
