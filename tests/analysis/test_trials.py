import numpy as np
import optuna
import pandas as pd
from msgspec import structs

from harness.analysis.trials import TuningHistory
from harness.records import HyperparameterConfig
from tests.analysis.synthetic import build_synthetic_sweep

NAMES = ["a", "b", "c", "d", "e", "f"]
SPACE = {name: {"low": 0.0, "high": 1.0} for name in NAMES} | {"kind": ["x", "y", "z"]}
RECORD = structs.replace(build_synthetic_sweep().manifest.algorithms["xgboost"], space=SPACE)


def compute_importances(configs, losses, **columns):
    rows = pd.DataFrame(
        HyperparameterConfig.from_values("xgboost", c).to_columns() for c in configs
    )
    rows = rows.assign(learning_rate=np.nan, max_depth=np.nan, subsample=np.nan)
    rows = rows.assign(valid_mse=losses, origin="sampled", repeat=0, fold=0, trial=rows.index)
    rows = rows.assign(**columns)
    return TuningHistory("xgboost", rows, RECORD, "mse", 1).compute_importances(False)


def draw_configs(rng, count):
    return [
        {name: rng.random() for name in NAMES} | {"kind": SPACE["kind"][rng.integers(3)]}
        for _ in range(count)
    ]


def test_random_scores_rarely_give_an_importance():
    rng = np.random.default_rng(0)
    is_reported = [
        bool(compute_importances(draw_configs(rng, 40), rng.random(40))) for _ in range(100)
    ]
    assert np.mean(is_reported) <= 0.1


def test_a_range_and_a_choice_with_an_effect_are_found_in_order():
    rng = np.random.default_rng(0)
    configs = draw_configs(rng, 80)
    losses = [8 * (c["a"] - 0.5) ** 2 + 0.6 * (c["kind"] == "y") for c in configs]
    importances = compute_importances(configs, losses + rng.normal(0, 0.1, 80))
    assert list(importances) == ["a", "kind"]
    assert 0.8 < sum(importances.values()) <= 1


def test_an_adaptive_sampler_does_not_give_importance_to_inert_hyperparameters():
    rng, inert_shares = np.random.default_rng(0), []

    def compute_loss(trial):
        values = [trial.suggest_float(name, 0, 1) for name in NAMES]
        return (values[0] - 0.3) ** 2 + rng.normal(0, 0.02)

    for seed in range(4):
        sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, n_startup_trials=6)
        study = optuna.create_study(sampler=sampler)
        study.optimize(compute_loss, n_trials=50)
        configs = [trial.params for trial in study.trials]
        importances = compute_importances(configs, [trial.value for trial in study.trials])
        assert importances.pop("a") > 0.3
        inert_shares.append(sum(importances.values()))
    assert np.mean(inert_shares) < 0.03


def test_too_few_configurations_give_no_importance():
    configs = draw_configs(np.random.default_rng(0), 10) * 5
    assert compute_importances(configs, [config["a"] for config in configs]) == {}


def test_trials_promoted_to_more_rows_do_not_change_the_importances():
    rng = np.random.default_rng(0)
    configs = draw_configs(rng, 40)
    losses = [config["a"] + rng.normal(0, 0.1) for config in configs]
    promoted = compute_importances(
        configs + sorted(configs, key=lambda config: config["a"])[:5],
        losses + list(rng.random(5)),
        train_rows=[1000] * 40 + [9000] * 5,
    )
    assert promoted == compute_importances(configs, losses) != {}
