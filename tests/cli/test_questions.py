"""Run the commands that a data check prints."""

import shlex

import pytest

import harness
from harness.cli.main import main
from harness.storage.results import write_results
from tests.data.checks.test_dependence import build_series, build_visits
from tests.report.sweeps import render_text
from tests.sweeps import USER_CONF, build_config, build_plan, run_fits


def parse_commands(arguments, capsys):
    assert main(arguments) == 2
    stdout, stderr = capsys.readouterr()
    assert not stdout
    return [shlex.split(line)[3:] for line in stderr.splitlines() if line.startswith("python -m")]


def test_each_command_is_complete_and_the_cautious_one_is_first(tmp_path, capsys):
    build_series(0).assign(**{"y, twice": lambda t: 2 * t.y}).to_csv(path := tmp_path / "a b.csv")
    overrides = [
        "+sweep=tiny",
        f"data.path='{path}'",
        "data.target=y",
        f"output={tmp_path / 'out'}",
    ]
    options = ["--config-dir", str(USER_CONF)]
    cautious, *others = parse_commands([*options, *overrides, "data.drop=x"], capsys)
    assert cautious == [*options, *overrides, 'data.drop=[x,"y, twice"]', "cv.time=when"]
    assert len(others) == 3 and not (tmp_path / "out").exists()
    for command in others:
        assert build_plan(*command[2:]).fits

    results = run_fits(tmp_path / "out", *cautious[2:])
    assert results.cells["test_r2"].mean() < 0
    summary = render_text(results).partition("Leaderboard")[0]
    assert "Decided before fitting" in summary and "Splits follow 'when'" in summary


def test_overrides_name_their_dataset_and_equal_its_config_file(tmp_path, capsys):
    build_visits(0).to_csv(path := tmp_path / "visits.csv", index=False)
    (tmp_path / "datasets").mkdir()
    (file := tmp_path / "datasets" / "visits.yaml").write_text(
        f"visits:\n  path: {path}\n  target: y\n"
    )
    overrides = ["datasets=[visits,diabetes]", "algorithms=lightgbm", f"output={tmp_path / 'out'}"]
    # The sweep stops only if no dataset is usable.
    overrides.append("datasets.diabetes.target=absent")
    cautious, _ = parse_commands(
        ["--config-dir", str(tmp_path), "-m", "seed=0,1", *overrides], capsys
    )
    assert cautious[2:] == ["-m", "seed=0,1", *overrides, "datasets.visits.cv.group=who"]
    cautious.remove(overrides.pop())
    from_command_line = build_config(*cautious[4:], config_dir=tmp_path)
    file.write_text(f"{file.read_text()}  cv: {{group: who}}\n")
    assert build_config(*overrides, config_dir=tmp_path) == from_command_line
    datasets = build_plan(*overrides, config_dir=tmp_path).datasets
    decisions = {
        name: [event.message for event in dataset.events if event.kind == "user_decision"]
        for name, dataset in datasets.items()
    }
    assert "120 groups" in decisions["visits"][0] and not decisions["diabetes"]


def test_from_python_the_commands_are_calls(tmp_path):
    with pytest.raises(harness.InputError) as caught:
        harness.sweep(
            build_visits(0), "y", cv={"folds": 3}, output=tmp_path, **{"data.drop": "who"}
        )
    assert (
        f"harness.sweep(frame, target='y', cv={{'folds': 3, 'group': 'who'}}, "
        f"output={str(tmp_path)!r}, **{{'data.drop': 'who'}})"
    ) in str(caught.value).splitlines()


@pytest.mark.slow
def test_reproduce_skips_the_data_checks(tmp_path, capsys):
    build_visits(0).to_csv(path := tmp_path / "visits.csv", index=False)
    table = (f"data.path={path}", "data.target=y", "cv.independent=true")
    grid = ("algorithms=lightgbm", "learning_rate=0.3", "n_estimators=3", "cv.folds=2")
    results = run_fits(tmp_path / "out", *table, *grid, "workers=1")
    del results.manifest.config["cv"]["independent"]  # as stored without the checks
    write_results(results)
    assert main(["reproduce", str(results.directory), "workers=1"]) == 0
