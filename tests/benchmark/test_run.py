"""Whole benchmarks, with real workers, the real cache and a real MLflow database."""

import gc

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.datasets import load_diabetes
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

import harness
from harness.benchmark import run
from harness.benchmark.results import read_benchmark
from harness.cli.main import main
from harness.errors import InputError
from harness.search.plan import SweepPlan
from harness.storage.results import SweepResults, read_results
from tests.sweeps import ENVIRONMENT, build_config, run_harness
from tests.tracking.stores import create_client, get_summary, search_runs

SETTINGS = (
    "+sweep=benchmark",
    "search.trials=3",
    "search.budget_s=null",
    "cv.folds=2",
    "max_trees=30",
)
DATASETS = "datasets=[diabetes,breast_cancer,iris]"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Return the output of a benchmark of LightGBM and XGBoost, and its results."""
    directory = tmp_path_factory.mktemp("benchmark")
    process = run_harness(*SETTINGS, DATASETS, "algorithms=[lightgbm,xgboost]", cwd=directory)
    assert process.returncode == 0, process.stdout + process.stderr
    (path,) = directory.glob("results/*/benchmark.json")
    return process.stdout, read_benchmark(path.parent)


def count_cached_fits(output):
    return len(list(output.glob("cache/fits/*/*.fit")))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((), ["rmse", "roc_auc", "log_loss"]),
        (("metric=mae",), ["mae", "roc_auc", "log_loss"]),
        (("metric=accuracy",), ["rmse", "accuracy", "accuracy"]),
    ],
)
def test_the_error_is_tabarenas_unless_a_metric_applies(overrides, expected):
    plan = SweepPlan(build_config("+sweep=benchmark", DATASETS, "algorithms=lightgbm", *overrides))
    assert [run.select_metric(problem) for problem in plan.iter_problems()] == expected


@pytest.mark.parametrize("override", ["search.budget_s=null", "search.time_limit_s=60"])
def test_a_budget_that_is_not_equal_is_refused(override):
    with pytest.raises(InputError, match="A benchmark gives equal budgets"):
        build_config("+sweep=benchmark", override)


@pytest.mark.slow
def test_the_files_have_every_method_on_every_split(finished):
    stdout, benchmark = finished
    errors, elo = (pd.read_csv(benchmark.folder / name) for name in ("errors.csv", "elo.csv"))
    assert ",".join(errors) == "dataset,repeat,fold,algorithm,variant,error,train_time_s"
    assert ",".join(elo) == (
        "algorithm,variant,elo,elo_low,elo_high,mean_rank,improvability,train_time_s"
    )
    assert (len(errors), len(elo)) == (3 * 2 * 2 * 3, 2 * 3)
    assert errors.notna().all(axis=None) and benchmark.leaderboard.notna().all(axis=None)
    assert (benchmark.folder / "figures" / "elo.pdf").read_bytes().startswith(b"%PDF")
    assert stdout.index("Checking dataset 3 of 3") < stdout.index("Dataset 1 of 3")
    assert "Leaderboard after 2 of 3 datasets" in stdout


@pytest.mark.slow
def test_the_errors_equal_a_fresh_fit_and_scikit_learns_scores(finished):
    _, benchmark = finished
    errors = benchmark.errors.set_index(["dataset", "algorithm", "variant", "fold"])["error"]
    split = SweepPlan(build_config(*SETTINGS, DATASETS)).load_dataset("diabetes").splits[1]
    X, y = load_diabetes(return_X_y=True)
    model = LGBMRegressor(verbose=-1, n_jobs=1).fit(X[split.train], y[split.train])
    expected = root_mean_squared_error(y[split.test], model.predict(X[split.test]))
    assert errors["diabetes", "lightgbm", "default", 1] == pytest.approx(expected)

    scorers = {
        "diabetes": lambda rows: root_mean_squared_error(rows["y"], rows["prediction"]),
        "breast_cancer": lambda rows: 1 - roc_auc_score(rows["y"], rows["p_1"]),
        "iris": lambda rows: log_loss(rows["y"], rows.filter(regex="^p_")),
    }
    for dataset, summary in benchmark.manifest.datasets.items():
        predictions = read_results(benchmark.folder / summary.directory).predictions
        assert predictions["algorithm"].nunique() == 4
        for (name, fold), rows in predictions.groupby(["algorithm", "fold"]):
            algorithm, _, variant = name.partition(" ")
            error = errors[dataset, algorithm, variant or "tuned", fold]
            assert error == pytest.approx(scorers[dataset](rows), rel=1e-5)


@pytest.mark.slow
def test_mlflow_has_each_methods_elo_after_each_dataset(finished, tmp_path):
    _, benchmark = finished
    assert main(["publish", str(benchmark.folder), f"output={tmp_path}"]) == 0
    for output, steps in (benchmark.folder.parent, {1, 2, 3}), (tmp_path, {3}):
        client = create_client(output)
        runs = search_runs(client, "benchmark", f"tags.sweep_id = '{benchmark.manifest.sweep_id}'")
        runs = [each for each in runs if each.data.tags["level"] == "method"]
        actual = sorted(each.data.metrics["elo"] for each in runs)
        np.testing.assert_allclose(actual, sorted(benchmark.elo["elo"]))
        assert {m.step for m in client.get_metric_history(runs[0].info.run_id, "elo")} == steps
    summary = get_summary(client, "benchmark")
    assert summary.info.status == "FINISHED"
    assert "elo.csv" in [each.path for each in client.list_artifacts(summary.info.run_id)]


@pytest.mark.slow
def test_a_datasets_directory_is_an_ordinary_sweep(finished, tmp_path):
    _, benchmark = finished
    directory = str(benchmark.folder / benchmark.manifest.datasets["diabetes"].directory)
    load_diabetes(as_frame=True).data.to_csv(tmp_path / "new.csv", index=False)
    assert main(["report", directory]) == 0
    assert main(["predict", directory, str(tmp_path / "new.csv"), f"to={tmp_path}/out.csv"]) == 0
    assert len(pd.read_csv(tmp_path / "out.csv")) == 442


@pytest.mark.slow
def test_an_added_algorithm_or_dataset_fits_only_what_is_new(finished):
    _, benchmark = finished
    output = benchmark.folder.parent
    cached_count = count_cached_fits(output)
    arguments = "datasets=[iris,wine]", "algorithms=[sklearn_hist_gbm,lightgbm]"
    process = run_harness(*SETTINGS, *arguments, "name=more", cwd=output.parent)
    assert process.returncode == 0, process.stderr
    assert count_cached_fits(output) - cached_count == 3 * 2 * 3  # of four searches, one is cached
    more = read_benchmark(next(output.glob("more-*")))
    assert len(more.errors.merge(benchmark.errors)) == 2 * 3


@pytest.mark.slow
def test_failures_lose_and_an_interrupted_run_resumes_from_python(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    rng = np.random.default_rng(0)
    for name in "abc":
        table = pd.DataFrame(rng.normal(size=(80, 3)), columns=["u", "v", "y"])
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "suite.csv").write_text("name,path,target\na,a.csv,-1\nb,b.csv,-1\nc,c.csv,-1\n")
    broken = {"regressor": "tests.estimators.Broken", "space": {"learning_rate": [0.1, 0.9]}}
    keywords = {
        "sweep": "benchmark",
        "suite": tmp_path / "suite.csv",
        "algorithms": ["lightgbm"],
        "search": {"trials": 2},
        "cv": {"folds": 2},
        "output": tmp_path / "out",
        "quiet": True,
    }
    run_searches, started = run.run_searches, []

    def count_live_results():
        gc.collect()
        return sum(type(each) is SweepResults for each in gc.get_objects())

    def interrupt_third_dataset(plan, *arguments):
        started.extend(plan.dataset_names)
        assert count_live_results() == initial_count
        if started == ["a", "b", "c"]:
            raise KeyboardInterrupt
        run_searches(plan, *arguments)

    initial_count = count_live_results()
    monkeypatch.setattr(run, "run_searches", interrupt_third_dataset)
    with pytest.raises(KeyboardInterrupt):
        harness.sweep(**keywords)
    (directory,) = (tmp_path / "out").glob("benchmark-*")
    assert list(read_benchmark(directory).manifest.datasets) == ["a", "b"]
    resumed = harness.sweep(**keywords)
    assert (started, resumed.folder) == (["a", "b", "c", "c"], directory)
    assert list(resumed.errors["dataset"].unique()) == ["a", "b", "c"]

    with pytest.warns(RuntimeWarning, match="did not finish"):
        benchmark = harness.sweep(**keywords, **{"algorithms.broken": broken})
    last = benchmark.leaderboard.tail(3)
    assert set(last["algorithm"]) == {"broken"}
    assert (
        last[["mean_rank", "improvability", "failed_splits"]].to_numpy().tolist() == [[5, 1, 6]] * 3
    )
    assert "injected failure" in (benchmark.folder / "report.md").read_text()


@pytest.mark.slow
def test_dask_gives_the_same_errors(finished, tmp_path):
    from distributed import LocalCluster

    _, benchmark = finished
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    scheduler = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=1, threads_per_worker=1, scheduler_kwargs=scheduler, **options
    ) as cluster:
        executor = "executor=dask", f"executor.address={cluster.scheduler_address}"
        arguments = "datasets=[diabetes,iris]", "algorithms=lightgbm"
        process = run_harness(*SETTINGS, *arguments, *executor, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    errors = read_benchmark(next(tmp_path.glob("results/benchmark-*"))).errors
    assert len(errors.drop(columns="train_time_s").merge(benchmark.errors)) == 2 * 2 * 3
