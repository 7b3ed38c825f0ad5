"""Suite files: their cells, their errors by line, and the data checks on all of their tables."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

from harness.benchmark.checks import check_datasets
from harness.cli.main import main
from harness.config.catalog import list_config_files
from harness.config.composition import compose_keywords
from harness.config.schema import DatasetSplitSpec, DataSpec
from harness.config.validation import build_sweep_config
from harness.errors import InputError
from harness.search.plan import SweepPlan
from harness.terminal import Terminal
from tests.sweeps import build_config


@pytest.fixture
def write_suite(tmp_path):
    """Return a function that writes a suite beside plain.csv and leaky.csv, and returns its key."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 2)).round(3), columns=["a", "b"])
    y = (table["a"] + rng.normal(size=300)).round(3)
    table.assign(y=y).to_csv(tmp_path / "plain.csv", index=False)
    table.assign(**{"y, doubled": 2 * y}, y=y).to_csv(tmp_path / "leaky.csv", index=False)

    def write(*lines):
        (tmp_path / "suite.csv").write_text("\n".join(lines), encoding="utf-8-sig")
        return f"suite={tmp_path / 'suite.csv'}"

    return write


def test_cells_take_the_types_of_their_keys(write_suite, tmp_path):
    key = write_suite(
        "name,path,target,data.drop,missing,separator,header,cv.folds,test_size,stratify,positive",
        '007,plain.csv,-1,"a, b; 010;3",-999;n/a,;,TRUE,3,0.25,false,true',
        "",
        "short,plain.csv,y",
    )
    path = str(tmp_path / "plain.csv")
    assert build_config(key).datasets == {
        "007": DataSpec(
            path=path,
            target=-1,
            drop=("a, b", "010", 3),
            missing=(-999, "n/a"),
            separator=";",
            header=True,
            positive="true",
            cv=DatasetSplitSpec(folds=3, test_size=0.25, stratify=False),
        ),
        "short": DataSpec(path=path, target="y"),
    }


def test_a_row_sets_its_own_target_and_folds(write_suite):
    key = write_suite("name,path,target,folds", "last,plain.csv,-1,2", "first,plain.csv,-3,")
    datasets = [each.dataset for each in SweepPlan(build_config(key)).iter_problems()]
    assert [(each.target, len(each.splits)) for each in datasets] == [("y", 2), ("a", 5)]


@pytest.mark.parametrize("preset", list_config_files("sweep"))
def test_a_suite_replaces_the_datasets_of_every_preset(preset, write_suite):
    key = write_suite("name,path,target", "iris,plain.csv,y", "other,plain.csv,a")
    config = build_config(f"+sweep={preset}", key, "datasets.iris.drop=[b]")
    assert list(config.datasets) == ["iris", "other"]
    assert (config.datasets["iris"].loader, config.datasets["iris"].drop) == (None, ("b",))
    keywords = {"sweep": preset, "suite": key[6:], "datasets": {"iris": {"drop": ["b"]}}}
    assert build_sweep_config(compose_keywords(keywords, None)) == config


def test_every_invalid_row_is_listed_by_its_line(write_suite):
    key = write_suite(
        "name,path,target,task,folds",
        "good,plain.csv,y",
        "",
        "good,plain.csv,y",
        "absent,absent.csv,y",
        "untargeted,plain.csv",
        "typo,plain.csv,y,regresion",
        "one_fold,plain.csv,y,,1",
        ",plain.csv,y",
        "long,plain.csv,y,,,b",
        "no_source,,y",
    )
    with pytest.raises(InputError) as caught:
        build_config(key)
    expected = [
        "line 4: The name 'good' is on line 2 too",
        "line 5: The file .*absent.csv' does not exist",
        "line 6: The target is empty",
        "line 7: task must be .* Did you mean 'regression'",
        "line 8: cv.folds must be an integer",
        "line 9: The name is empty",
        "line 10: It has 6 cells",
        "line 11: Give exactly one of path",
    ]
    for pattern, message in zip(expected, str(caught.value).splitlines(), strict=True):
        assert re.search(pattern, message)


@pytest.mark.parametrize(
    ("header", "overrides", "expected"),
    [
        ("name,path,targt", [], "line 1: Unknown column 'targt'. Did you mean 'target'"),
        ("name;path;target", [], "line 1: Expected a header"),
        ("", [], "needs a header and a row"),
        ("name,path,target", ["suite=absent.csv"], "Cannot read the suite 'absent.csv'"),
        ("name,path,target", ["datasets=[iris]"], "either suite or datasets"),
        ("name,path,target", ["data.path=t.csv"], "either suite or data.path"),
        ("name,path,target", ["datasets.plan.drop=a"], "Did you mean 'plain'"),
    ],
)
def test_an_invalid_suite_is_refused(header, overrides, expected, write_suite):
    with pytest.raises(InputError, match=expected):
        build_config(write_suite(header, "plain,plain.csv,y"), *overrides)


def test_all_data_issues_come_first_with_cells_and_a_command_that_resolve_them(
    write_suite, tmp_path, capsys
):
    rows = ["plain,plain.csv,y", "one,leaky.csv,y", "two,leaky.csv,-1"]
    key = write_suite("name,path,target", *rows)
    assert main([key, "+sweep=quick", "algorithms=lightgbm", f"output={tmp_path / 'out'}"]) == 2
    message = capsys.readouterr().err
    assert re.findall(r"line \d \(\w+\)", message) == ["line 3 (one)", "line 4 (two)"]
    assert not list(tmp_path.glob("out/cache/fits"))

    command = shlex.split(message.splitlines()[-1])
    check_datasets(SweepPlan(build_config(*command[3:])), Terminal(quiet=True), repr)
    cell = re.search(r"^  drop=(.*?)  #", message, re.MULTILINE)[1]
    write_suite("name,path,target,drop", rows[0], *(f"{row},{cell}" for row in rows[1:]))
    check_datasets(SweepPlan(build_config(key, "algorithms=lightgbm")), Terminal(quiet=True), repr)
