import shlex
import subprocess
import sys
from datetime import date

import pytest
import yaml

from harness.cli.main import main
from harness.config.catalog import list_config_files
from harness.config.composition import expand_multirun
from harness.config.schema import DEFAULT_OUTPUT
from harness.errors import InputError
from tests.sweeps import build_config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+sweep=lr_gird", "Did you mean 'lr_grid'?"),
        ("algorithms=[xgbost]", "Did you mean 'xgboost'?"),
        ("datasets=[irsi]", "Did you mean 'iris'?"),
        ("learning_rat=0.1", "Did you mean 'learning_rate'?"),
        ("+learning_rat=0.1", "Did you mean 'learning_rate'?"),
        ("cv.fold=3", "Did you mean 'cv.folds'?"),
        ("data.pth=x.csv", "Did you mean 'data.path'?"),
        ("data.path=x.csv data.task=regresion", "Did you mean 'regression'?"),
        ("metric=acuracy", "Did you mean 'accuracy'?"),
        ("profile=default", "Did you mean 'defaults'?"),
        ("algorithms.xgbost.params.gamma=1", "Did you mean 'xgboost'?"),
        ("algorithms.catboost.params.rsm=1", "catboost is not in this sweep"),
        ("algorithms.xgboost.params.gama=1", "Did you mean 'algorithms.xgboost.params.gamma'?"),
        (
            "algorithms.lightgbm.params.num_leafs=4",
            "Did you mean 'algorithms.lightgbm.params.num_le",
        ),
        ("algorithms.xgboost.params.eta=1", "set learning_rate="),
        ("algorithms.lightgbm.params.num_trees=1", "set n_estimators="),
        ("datasets=iris algorithms.lightgbm.params.max_bin=-3", "max_bin"),
        ("learning_rate=[0.1,0]", "learning_rate must be a number (above 0"),
        ("datasets=iris algorithms.lightgbm.params.class_weight={rose:20}", "rose"),
        ("learning_rate=nan", "learning_rate must be a number"),
        ("learning_rate=[]", "must not be empty"),
        ("algorithms=[]", "algorithms"),
        ("n_estimators=2.5", "n_estimators must be an integer"),
        ("subsample=1.5", "at most 1"),
        ("cv.folds=1", "at least 2"),
        ("cv=3", "cv must be"),
        ("workers=0", "at least 1"),
        ("learning_rate=0.1,0.3", "learning_rate=[0.1,0.3]"),
        ("data.target=größe", """'data.target="größe"'"""),
        ("data.target=y", "needs data.path"),
        ("executor=dask", "executor.address"),
        ("tracking.uri=./mlruns", "a server or a database"),
        ("hydra.run.dir=x", "output"),
        ("seed=${nowhere}", "nowhere"),
        ("cv.folds=100 cv.repeats=100", "the limit is 250,000"),
        ("-m +sweep=quick seed=0,-1", "seed must be"),
        ("--config-dir nowhere", "does not exist"),
        ("--multirn", "Did you mean '--multirun'?"),
        ("reprot x", "Did you mean 'report'?"),
        ("report", "report DIR"),
        ("report nowhere", "no manifest.json"),
        ("ui", "Run a sweep first"),
        ("ui outpt=x", "Did you mean 'output'?"),
        ("metric=qqq", "'qqq'. The choices are accuracy, balanced_accuracy, "),
        ("data.qqq=w", "'data.qqq'. The choices are path, openml, "),
        ("-m seed=interval(0,3)", "use a list or range(), as in -m seed=1,2,3"),
        ("seed=interval(0,3)", "seed=interval(0,3) is not supported"),
        ("n_estimators=range(1,4)", "n_estimators=[1,2,3]"),
        ("+sweep=glob(*)", "add -m"),
        ("-m +sweep=glob(z*)", "No sweep matches"),
        ("-m seed=glob(*)", "selects config files"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    arguments, message, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(arguments)) == 2
    stdout, stderr = capfd.readouterr()
    assert message in stderr
    assert (stdout, stderr.count("\n")) == ("", 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("preset", list_config_files("sweep"))
def test_presets_are_named_after_their_files(preset):
    config = build_config(f"+sweep={preset}")
    assert (config.name, config.output) == (preset, DEFAULT_OUTPUT)


def test_lr_grid_has_630_cells():
    config = build_config("+sweep=lr_grid")
    factors = (
        config.datasets,
        config.algorithms,
        config.learning_rate,
        config.n_estimators,
    )
    assert list(map(len, factors)) == [3, 7, 5, 6]


def test_the_command_line_overrides_a_preset():
    config = build_config("+sweep=hastie", "algorithms=[xgboost]", "n_estimators=[9,3,9]")
    assert (list(config.algorithms), config.n_estimators) == (["xgboost"], (3, 9))


def test_a_table_replaces_the_datasets():
    config = build_config("+sweep=lr_grid", "data.path=a/churn.csv.gz", "data.drop=id")
    assert list(config.datasets) == ["churn"]
    assert config.datasets["churn"].drop == ("id",)


def test_a_user_file_overrides_a_packaged_one_and_config_yaml_is_ignored(tmp_path):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep" / "quick.yaml").write_text("# @package _global_\nseed: 7\n")
    (tmp_path / "config.yaml").write_text("another: program\n")
    assert build_config("+sweep=quick", config_dir=tmp_path).seed == 7


def test_a_multirun_over_presets_keeps_each_grid():
    jobs = expand_multirun(["+sweep=quick,hastie", "seed=0,1"])
    assert [(s.n_estimators[-1], s.seed) for s in (build_config(*job) for job in jobs)] == [
        (50, 0),
        (50, 1),
        (400, 0),
        (400, 1),
    ]


def test_a_glob_runs_each_preset_that_it_matches(tmp_path):
    write_preset(tmp_path, "seed: 7")
    jobs = expand_multirun(["+sweep=glob(*,exclude=hastie)"], tmp_path)
    names = [build_config(*job, config_dir=tmp_path).name for job in jobs]
    assert sorted(names) == sorted({"mine", *list_config_files("sweep")} - {"hastie"})


def write_preset(directory, text):
    (directory / "sweep").mkdir(exist_ok=True)
    (directory / "sweep" / "mine.yaml").write_text(text)


def test_a_preset_needs_no_package_line(tmp_path):
    write_preset(tmp_path, "defaults:\n  - override /datasets: [wine]\nseed: 7")
    config = build_config("+sweep=mine", config_dir=tmp_path)
    assert (list(config.datasets), config.seed) == (["wine"], 7)


def test_sweeper_params_in_a_preset_suggest_an_equivalent_multirun(tmp_path):
    write_preset(tmp_path, "# @package _global_\nhydra: {sweeper: {params: {seed: 'range(4,6)'}}}")
    with pytest.raises(InputError, match="has no effect") as caught:
        build_config("+sweep=mine", config_dir=tmp_path)
    advice = shlex.split(str(caught.value).partition("add -m ")[2].partition(" to the")[0])
    assert [build_config(*job).seed for job in expand_multirun(advice)] == [4, 5]


def test_the_name_can_interpolate_the_date():
    assert build_config("name=${now:%Y}").name == str(date.today().year)


@pytest.mark.parametrize("name", ["2024_01", "1.10", "010", "1e3", "TRUE", "+5", "a 1.10"])
def test_names_keep_their_spelling(name, tmp_path):
    write_preset(tmp_path, f"data:\n  path: t.csv\n  target: {name}\n  drop: [3, {name}]")
    command_line = ("data.path=t.csv", f"data.target={name}", f"data.drop=[3, {name}]")
    [multirun, _] = expand_multirun([*command_line[::2], f"data.target={name},b"])
    for overrides in (command_line, multirun, ["+sweep=mine"]):
        spec = build_config(*overrides, config_dir=tmp_path).datasets["t"]
        assert (spec.target, spec.drop) == (name, (3, name))


def test_cfg_job_shows_the_config_without_credentials(capsys):
    assert main(["+sweep=quick", "tracking.uri=http://me:secret@127.0.0.1:1", "--cfg", "job"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["learning_rate"] == [0.1, 0.3]
    assert config["tracking"]["uri"] == "http://127.0.0.1:1"


def test_help_and_key_errors_load_no_heavy_library():
    script = (
        "import sys; from harness.cli.main import main; main(['--help']); main(['sed=1']);"
        "assert not {'numpy', 'pandas', 'mlflow'} & set(sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert all(
        word in process.stdout for word in ("lr_grid", "xgboost", "reproduce DIR", "seed: 0")
    )
