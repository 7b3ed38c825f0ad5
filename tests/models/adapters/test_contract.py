"""The behavior that every adapter must have."""

import pickle
import subprocess
import sys
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.datasets import make_classification, make_regression

from harness import InputError
from harness.config.catalog import list_config_files
from harness.features.encoding import FoldEncoder
from harness.models.adapters.base import Adapter, LabeledRows
from harness.models.adapters.registry import ADAPTERS
from harness.models.estimator_spec import EstimatorSpec
from harness.models.monitor import TrainingMonitor
from harness.models.pipeline import EncodedRows, fit_pipeline
from harness.search.algorithm import Algorithm
from tests.models.adapters import fitting
from tests.sweeps import ROOT, build_config

SIZES = (1, 4, 12)
TREE_COUNTERS = {
    "xgboost": lambda estimator: estimator.get_booster().num_boosted_rounds(),
    "lightgbm": lambda estimator: estimator.booster_.current_iteration(),
    "catboost": lambda estimator: estimator.tree_count_,
}
for_each_adapter = pytest.mark.parametrize("name", ADAPTERS)
for_each_task = pytest.mark.parametrize("class_count", [0, 2, 4])


class CompletedFit(NamedTuple):
    adapter: Adapter
    spec: EstimatorSpec
    task: str
    train: LabeledRows
    X: np.ndarray  # all rows, encoded
    model: Any
    monitor: TrainingMonitor

    def predict(self, model=None):
        return self.adapter.predict(model or self.model, self.X, self.task)


@cache
def create_algorithm(name, *overrides):
    config = build_config(f"algorithms={name}", "learning_rate=0.3", *overrides)
    return Algorithm.from_config(name, config)


def make_data(class_count, row_count=120):
    """Make rows with missing values, and a category with a level that only the last row has."""
    if class_count:
        X, y = make_classification(
            row_count, 6, n_informative=4, n_classes=class_count, flip_y=0.1, random_state=0
        )
    else:
        X, y = make_regression(row_count, 6, noise=5, random_state=0)
    X[:, 0] = np.digitize(X[:, 0], [-1, 0, 1])
    X[-1, 0] = 9
    X[::7, :2] = np.nan
    return fitting.make_training_data(X, y, class_count, categorical=(0,))


def run_fit(algorithm, data, sizes=SIZES, on_training_predictions=None):
    """Fit on the first two thirds of `data`, through the adapter alone."""
    adapter, rows = algorithm.adapter, slice(len(data.y) * 2 // 3)
    encoder = FoldEncoder.fit(data.X[rows], data.categorical, adapter.capabilities.inputs)
    X = encoder.transform(data.X)
    train = LabeledRows(X[rows], data.y[rows], None, encoder.categorical)
    spec = algorithm.build_estimator_spec(data.task, algorithm.grid[0], data.n_classes)
    monitor = TrainingMonitor(sizes, on_training_predictions)
    model = adapter.fit(spec.build(sizes[-1]), train, None, monitor)
    monitor.finish(adapter.get_tree_count(model))
    return CompletedFit(adapter, spec, data.task, train, X, model, monitor)


def fit_without_adapter(fit, size):
    """Fit through the library's own API, and return its predictions and its tree count."""
    name, estimator, X = fit.adapter.name, fit.spec.build(size), fit.X
    if name == "xgboost":
        estimator.set_params(feature_types=["c", "q", "q", "q", "q", "q"])
    elif name == "lightgbm":
        estimator.set_params(categorical_column=[0])
    elif name == "catboost":
        estimator.set_params(cat_features=[0])
        X = pd.DataFrame(X).fillna({0: -1}).astype({0: int})
    elif fit.train.categorical:
        estimator.set_params(categorical_features=[0])
    estimator.fit(X[: len(fit.train.y)], fit.train.y)
    predict = estimator.predict if fit.task == "regression" else estimator.predict_proba
    return predict(X), TREE_COUNTERS.get(name, fit.adapter.get_tree_count)(estimator)


def assert_stages_equal_fresh_fits(algorithm, data, sizes=SIZES):
    fit = run_fit(algorithm, data, sizes)
    adapter = fit.adapter
    assert adapter.is_staged(fit.spec.params)
    tree_counts = sorted(set(fit.monitor.trees))
    stages = adapter.staged_predict(fit.model, fit.X, fit.task, tree_counts)
    stage_by_count = dict(zip(tree_counts, stages, strict=True))
    rtol, atol = (1e-5, 1e-6) if adapter.name == "xgboost" else (1e-9, 1e-12)  # it uses float32
    for size, tree_count in zip(sizes, fit.monitor.trees, strict=True):
        expected, expected_count = fit_without_adapter(fit, size)
        assert tree_count == expected_count
        np.testing.assert_allclose(stage_by_count[tree_count], expected, rtol, atol)
        if adapter.capabilities.truncation == "slice":
            truncated = adapter.truncate(fit.model, tree_count)
            np.testing.assert_allclose(fit.predict(truncated), expected, rtol, atol)
    return fit


def test_each_adapter_has_a_config_file_of_its_name():
    assert ADAPTERS.keys() == list_config_files("algorithms").keys()


def test_a_module_in_the_adapters_package_is_discovered_without_importing_a_library(tmp_path):
    (tmp_path / "extra.py").write_text(
        "from harness.models.adapters.base import Adapter\n"
        "class Extra(Adapter):\n"
        "    name = 'extra'\n"
    )
    script = (
        "import sys, harness.models.adapters as package;"
        f"package.__path__.append({str(tmp_path)!r});"
        "from harness.models.adapters.registry import ADAPTERS;"
        "print('extra' in ADAPTERS, *{'sklearn', 'xgboost', 'lightgbm'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert output.split() == ["True"]


@for_each_adapter
@for_each_task
def test_every_stage_equals_a_fresh_fit(name, class_count):
    assert_stages_equal_fresh_fits(create_algorithm(name), make_data(class_count))


@pytest.mark.parametrize(
    "name", [name for name in ADAPTERS if "subsample" in ADAPTERS[name].schema.axis_params]
)
@for_each_task
def test_every_stage_equals_a_fresh_fit_under_subsampling(name, class_count):
    data = make_data(class_count)
    subsampled = assert_stages_equal_fresh_fits(create_algorithm(name, "subsample=0.6"), data)
    assert not np.allclose(subsampled.predict(), run_fit(create_algorithm(name), data).predict())


@pytest.mark.parametrize("name", ["xgboost", "lightgbm"])
@for_each_task
def test_every_stage_equals_a_fresh_fit_on_many_rows(name, class_count):
    assert_stages_equal_fresh_fits(create_algorithm(name), make_data(class_count, 5000))


@for_each_adapter
@for_each_task
def test_loaded_model_predicts_identically_and_names_no_class_of_ours(name, class_count):
    fit = run_fit(create_algorithm(name), make_data(class_count))
    content = fit.adapter.dump_model(fit.model)
    assert b"harness" not in content
    assert b"algorithms" not in content
    loaded = pickle.loads(pickle.dumps(fit.adapter.load_model(content)))
    np.testing.assert_array_equal(fit.predict(loaded), fit.predict())
    assert fit.adapter.get_tree_count(loaded) == SIZES[-1]


@pytest.mark.parametrize(
    ("name", "class_count", "param"),
    [
        ("xgboost", 0, "objective='count:poisson'"),
        ("xgboost", 4, "objective='multi:softmax'"),
        ("xgboost", 2, "rate_drop=0.3"),
        ("xgboost", 0, "missing=1"),
        ("lightgbm", 0, "objective=poisson"),
        ("lightgbm", 0, "linear_tree=true"),
        ("catboost", 0, "loss_function='Tweedie:variance_power=1.5'"),
        ("catboost", 4, "loss_function=MultiClassOneVsAll"),
    ],
)
def test_loaded_model_keeps_its_objective_and_options(name, class_count, param):
    data = make_data(class_count)
    data.X[::2, 2] = 1
    data = data if class_count else replace(data, y=np.abs(data.y) / 100)
    fit = run_fit(create_algorithm(name, f"algorithms.{name}.params.{param}"), data)
    loaded = fit.adapter.load_model(fit.adapter.dump_model(fit.model))
    np.testing.assert_array_equal(fit.predict(loaded), fit.predict())


@for_each_adapter
def test_rounds_are_timed_during_the_fit(name):
    """Fails if a new release of a library stops calling a private hook."""
    monitor = run_fit(create_algorithm(name), make_data(2)).monitor
    assert monitor.trees == list(SIZES)
    assert 0 < monitor.seconds[0] < monitor.seconds[1] < monitor.seconds[2]


@for_each_adapter
def test_class_missing_from_training_keeps_its_column(name):
    data = make_data(4)
    X, y = data.X[data.y != 1], data.y[data.y != 1]
    probabilities = fitting.fit_predictor(name, replace(data, X=X, y=y))(X)
    assert (probabilities[:, 1] == 0).all()
    assert probabilities.sum(axis=1) == pytest.approx(1, abs=1e-6)
    assert (probabilities.argmax(axis=1) == y).mean() > 0.5


@for_each_adapter
def test_only_samme_needs_calibration(name):
    algorithm = create_algorithm(name)
    params = algorithm.build_estimator_spec("classification", algorithm.grid[0], 2).params
    is_samme = name in ("scratch_adaboost", "sklearn_adaboost")
    assert algorithm.adapter.needs_calibration(params) == is_samme


@pytest.mark.parametrize("name", ["scratch_adaboost", "sklearn_adaboost"])
def test_adaboost_that_stops_early_repeats_its_last_stage(name):
    data = make_data(2)
    data.X[:, 2] = data.y
    assert assert_stages_equal_fresh_fits(create_algorithm(name), data).monitor.trees == [1, 1, 1]


@pytest.mark.parametrize("name", ["xgboost", "lightgbm"])
@for_each_task
def test_cached_training_predictions_equal_staged_predictions(name, class_count):
    cached = []
    algorithm = create_algorithm(name, "subsample=0.6")
    fit = run_fit(algorithm, make_data(class_count, 5000), SIZES, cached.append)
    expected = fit.adapter.staged_predict(fit.model, fit.train.X, fit.task, fit.monitor.trees)
    np.testing.assert_allclose(cached, list(expected), rtol=1e-9, atol=1e-12)


def test_fits_on_the_same_rows_share_their_bins_and_still_count_the_binning_time():
    data = make_data(0, 20_000)
    adapter, spec = fitting.build_adapter_and_spec("scratch_gbm", data)
    rows = EncodedRows.from_data(data, np.arange(len(data.y)), adapter.capabilities.inputs)
    first, _ = fit_pipeline(adapter, spec, rows, [1, 2])
    assert rows.cache["binned_table"].reused_seconds == 0
    second, monitor = fit_pipeline(adapter, spec, rows, [1, 2])
    assert 0 < rows.cache["binned_table"].reused_seconds < monitor.seconds[0]
    np.testing.assert_array_equal(second.predict(data.X), first.predict(data.X))
    assert not rows.take(np.arange(100)).cache


def test_lightgbm_rounds_without_a_tree_are_not_counted_as_trees():
    override = "algorithms.lightgbm.params.min_child_samples=20"
    algorithm = create_algorithm("lightgbm", "subsample=0.5", override)
    fit = assert_stages_equal_fresh_fits(algorithm, make_data(0), (5, 20, 60))
    assert fit.monitor.trees[1] < 20


@pytest.mark.parametrize(
    ("class_count", "params"),
    [
        (2, {"class_weight": "balanced"}),
        (4, {"class_weight": "balanced", "objective": "multiclassova"}),
        (2, {"is_unbalance": True, "subsample_for_bin": 50, "metric": "auc"}),
        (0, {"boosting_type": "dart"}),
        (0, {"boosting_type": "rf", "subsample": 0.6}),
        (0, {"linear_tree": True, "max_bin": 15, "min_child_samples": 5}),
    ],
)
def test_lightgbm_fits_like_its_scikit_learn_wrapper(class_count, params):
    data = make_data(class_count)
    X, weight = data.X[:, 1:], np.random.default_rng(0).uniform(0.5, 2, len(data.y))
    adapter, spec = fitting.build_adapter_and_spec("lightgbm", data, params)
    model = adapter.fit(spec.build(8), LabeledRows(X, data.y, weight), None, TrainingMonitor([8]))
    wrapper = spec.build(8).fit(X, data.y, weight)
    expected = wrapper.predict_proba(X) if class_count else wrapper.predict(X)
    np.testing.assert_array_equal(adapter.predict(model, X, data.task), expected)


@pytest.mark.parametrize("name", ["xgboost", "lightgbm"])
def test_early_stopping_params_of_the_library_are_rejected(tmp_path, name):
    frame = fitting.make_regression_frame()
    with pytest.raises(InputError, match="set n_estimators=auto"):
        fitting.build_frame_plan(frame, tmp_path, name, {"early_stopping_rounds": 5})


def test_catboost_stages_equal_fresh_fits_across_its_change_of_defaults():
    assert_stages_equal_fresh_fits(create_algorithm("catboost"), make_data(2), (10, 210))


@pytest.mark.parametrize("name", ["scratch_gbm", "xgboost", "lightgbm", "catboost"])
def test_matched_boosters_fit_the_same_model(name):
    X, y = make_regression(180, 4, noise=5, random_state=1)
    data = fitting.make_training_data(X.round(1), y)
    expected = fitting.fit_predictor("sklearn_hist_gbm", data, tree_count=12)(data.X)
    actual = fitting.fit_predictor(name, data, tree_count=12)(data.X)
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["scratch_gbm", "xgboost", "lightgbm"])
def test_matched_boosters_split_the_categories_of_a_small_dataset_alike(name):
    random = np.random.default_rng(0)
    levels = np.arange(160) % 8
    y = random.normal(size=8)[levels] + random.normal(0, 0.1, 160)
    data = fitting.make_training_data(levels[:, None].astype(float), y, categorical=(0,))
    expected = fitting.fit_predictor("sklearn_hist_gbm", data, tree_count=12)(data.X)
    actual = fitting.fit_predictor(name, data, tree_count=12)(data.X)
    assert actual == pytest.approx(expected, abs=0.05)


def test_xgboost_multiclass_step_is_capped_at_the_learning_rate():
    """The exact Newton step is 3. The notes in xgboost.yaml report this difference."""
    y = np.arange(90) % 3
    params = {"learning_rate": 1, "reg_lambda": 0, "min_child_weight": 0}
    X, margin = y[:, None], np.zeros((90, 3))
    estimator = xgboost.XGBClassifier(n_estimators=1, **params).fit(X, y, base_margin=margin)
    step = estimator.predict(X, output_margin=True, base_margin=margin)[0, 0]
    assert step == pytest.approx(1, abs=1e-5)


def test_xgboost_missing_param_applies_to_its_stages():
    data = make_data(0)
    data.X[::2, 2:] = 1
    algorithm = create_algorithm("xgboost", "algorithms.xgboost.params.missing=1")
    assert_stages_equal_fresh_fits(algorithm, data)


def test_multithreaded_forest_is_timed_at_each_size():
    sizes = tuple(range(1, 30))
    monitor = run_fit(create_algorithm("random_forest", "threads=2"), make_data(2), sizes).monitor
    assert monitor.trees == list(sizes)
    assert 0 < monitor.seconds[0] < monitor.seconds[-1]
