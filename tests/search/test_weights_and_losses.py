import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier

from harness import InputError
from harness.models.adapters.registry import ADAPTERS
from tests.sweeps import build_plan, run_fits_in_process

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=600)
HEAVY = np.arange(600) % 2 == 0
# Heavy rows follow x and light ones oppose it, so that only weights let a model learn.
OPPOSED = pd.DataFrame(
    {
        "x": X,
        "w": np.where(HEAVY, 50.0, 1),
        "y": np.where(HEAVY, X, -X) + RANDOM.normal(0, 0.3, 600),
    }
)
COUNTS = pd.DataFrame(RANDOM.normal(size=(2400, 2)), columns=["x", "z"])
COUNTS["y"] = RANDOM.poisson(20 * np.exp(COUNTS["x"]))
WITH_LOSSES = [
    (n, loss) for n, a in ADAPTERS.items() for loss in list(a().get_loss_params(0.5))[1:]
]


@pytest.fixture
def sweep(tmp_path):
    def build_table_plan(table, *overrides):
        table.to_csv(path := tmp_path / "table.csv", index=False)
        grid = (
            "cv.test_size=0.3",
            "learning_rate=0.3",
            "n_estimators=[5,30]",
            "cv.independent=true",
        )
        return build_plan(f"data.path={path}", "data.target=y", *grid, *overrides)

    return build_table_plan


@pytest.mark.parametrize("name", ADAPTERS)
def test_weights_count_in_every_fit_and_score(sweep, name):
    own = ["algorithms.random_forest.params.min_samples_leaf=10"] * (name == "random_forest")
    results = run_fits_in_process(
        sweep(OPPOSED, f"algorithms={name}", "data.weight=w", "data.keep=w", *own)
    )
    assert results.manifest.datasets["table"].features == ("x",)
    assert results.cells["test_r2"].max() > 0.6
    rows = results.predictions
    chosen = results.cells.loc[results.cells["valid_mse"].idxmin()]
    assert np.average((rows.y - rows.prediction) ** 2, weights=rows.weight) == pytest.approx(
        chosen.test_mse
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.where(np.arange(600) == 7, -1, 1), "negative in 1 row, first on line 9"),
        (np.where(HEAVY, np.nan, 1), "missing in 300 rows"),
        (0, "Every weight in 'w' is 0"),
        (np.where(HEAVY, "big", "small"), "needs numbers"),
    ],
)
def test_bad_weights_are_refused(sweep, weights, message):
    with pytest.raises(InputError, match=message):
        sweep(OPPOSED.assign(w=weights), "data.weight=w")


def test_an_estimator_that_takes_no_weights_is_refused(sweep):
    with pytest.raises(InputError, match="has no sample_weight parameter"):
        sweep(OPPOSED, "data.weight=w", "algorithms=shrunk")


@pytest.mark.parametrize(
    ("name", "key"),
    [("lightgbm", "class_weight"), ("scratch_gbm", "class_weight"), ("catboost", "class_weights")],
)
def test_class_weights_name_labels(sweep, name, key):
    table = pd.DataFrame({"x": X, "y": np.where(RANDOM.random(600) < 0.2, "a yes", "no")})
    own = f"algorithms.{name}.params.{key}={{no:0.01}}"
    rows = run_fits_in_process(
        planned := sweep(table, f"algorithms={name}", own, "n_estimators=10")
    ).predictions
    assert (rows["prediction"] == "a yes").mean() > 0.8
    if name == "lightgbm":
        (fit,), (split,) = planned.fits, planned.datasets["table"].splits
        model = LGBMClassifier(**fit.estimator_spec.params | {"n_estimators": 10})
        model.fit(X[split.train, None], table["y"][split.train])
        assert model.predict_proba(X[split.test, None])[:, 1] == pytest.approx(rows["p_no"])


@pytest.mark.parametrize(("name", "loss"), WITH_LOSSES)
def test_a_loss_keeps_one_fit_a_curve_and_learns(sweep, name, loss):
    keys = (f"algorithms={name}", f"loss={loss}", "quantile=0.8")
    planned = sweep(COUNTS, *keys)
    assert len(planned.fits) == 1
    results, short = (
        run_fits_in_process(planned),
        run_fits_in_process(sweep(COUNTS, *keys, "n_estimators=5")),
    )
    assert results.cells["test_mse"][0] == pytest.approx(short.cells["test_mse"][0], 1e-5)
    rows = results.predictions
    assert (rows.prediction >= 0).all()
    if loss != "quantile":
        assert results.cells["test_r2"].max() > 0.5


@pytest.mark.parametrize("name", [name for name, loss in WITH_LOSSES if loss == "quantile"])
def test_quantile_loss_covers_the_requested_fraction(sweep, name):
    """The libraries' default of 0.9, and the median, are both outside the tolerance."""
    random = np.random.default_rng(2)
    x = random.integers(0, 5, 8000)
    table = pd.DataFrame({"x": x, "y": x + random.normal(size=8000)})
    keys = (f"algorithms={name}", "loss=quantile", "quantile=0.75", "n_estimators=40")
    rows = run_fits_in_process(sweep(table, *keys)).predictions
    assert (rows.y <= rows.prediction).mean() == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(("name", "loss"), WITH_LOSSES)
@pytest.mark.slow
def test_a_loss_learns_a_target_that_lies_far_from_zero(sweep, name, loss):
    table = pd.DataFrame({"x": X, "y": 1000 + 50 * X + np.random.default_rng(1).normal(0, 10, 600)})
    keys = (f"algorithms={name}", f"loss={loss}", "n_estimators=60", "quantile=0.5")
    assert run_fits_in_process(sweep(table, *keys)).cells["test_r2"].max() > 0.85


def test_an_algorithm_that_lacks_a_loss_says_so(sweep):
    planned = sweep(
        COUNTS, "algorithms=[sklearn_gbm,sklearn_adaboost,xgboost]", "loss=[poisson,huber]"
    )
    assert [(f.algorithm, f.hyperparameters.values["loss"]) for f in planned.fits] == [
        *(("sklearn_gbm", "huber"), ("xgboost", "poisson"), ("xgboost", "huber")),
    ]
    assert planned.plan.notices == [
        "sklearn_gbm has no poisson loss, so it runs with huber alone.",
        "sklearn_adaboost has no poisson and huber loss, so it is left out.",
    ]


def test_a_count_is_offered_poisson_and_a_negative_target_refused_it(sweep):
    def get_last_message(table):
        return sweep(table, "algorithms=xgboost").problems["table"].events[-1].message

    assert "loss=poisson" in get_last_message(COUNTS) and "poisson" not in get_last_message(OPPOSED)
    with pytest.raises(InputError, match="goes below 0"):
        sweep(OPPOSED, "loss=poisson")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["metric=sklearn.metrics.max_error"], "metric_direction=higher or"),
        (
            ["metric=sklearn.metrics.max_error", "metric_direction=lower", "data.weight=w"],
            "must take an argument sample_weight",
        ),
        (["metric=sklearn.metrics.f1_score", "metric_direction=higher"], "f1_score fails on table"),
        (["metric=rmsle"], "goes below 0"),
    ],
)
def test_a_metric_that_cannot_work_is_refused(sweep, keys, message):
    with pytest.raises(InputError, match=message):
        sweep(OPPOSED, *keys)
