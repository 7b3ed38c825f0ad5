import pytest

from harness.analysis.selection import summarize_results
from harness.errors import InputError
from harness.inference.selection import list_selection_keys, resolve_model
from tests.inference.sweeps import generate_customers, run_sweep


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    axis = "algorithms.lightgbm.grid.reg_alpha=[0,2.5]"
    directory = tmp_path_factory.mktemp("selection")
    return run_sweep(directory, generate_customers(), "algorithms=[lightgbm,random_forest]", axis)


def select_member(results, **keys):
    (member,) = resolve_model(results, keys).members
    return member


def test_each_algorithm_gives_the_cell_that_the_summary_recommends(results):
    for row in summarize_results(results).itertuples():
        cell = select_member(results, algorithm=row.algorithm)
        assert (cell.algorithm, cell.n_estimators) == (row.algorithm, row.n_estimators)


def test_axes_filter_the_cells_and_validation_scores_select_one(results):
    assert {"learning_rate", "n_estimators", "reg_alpha"} <= set(list_selection_keys(results))
    cell = select_member(results, algorithm="lightgbm", reg_alpha=2.5, n_estimators=3)
    assert (cell.hyperparameters["reg_alpha"], cell.n_estimators) == (2.5, 3)
    candidates = results.cells.query(
        "algorithm == 'lightgbm' and n_estimators == 3 and params.str.contains('2.5')"
    )
    scores = candidates.groupby("learning_rate")["valid_accuracy"].mean()
    assert list(scores.index) == [0.1, 0.3]
    assert scores[cell.hyperparameters["learning_rate"]] == scores.max()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"algorithm": "lightgmb"}, "Did you mean 'lightgbm'"),
        ({"n_estimators": 4}, "n_estimators=4. The choices are 3 and 30"),
        (
            {"algorithm": "random_forest", "reg_alpha": 0},
            "reg_alpha is not an axis of random_forest",
        ),
    ],
)
def test_cell_outside_the_grid_is_rejected(results, keys, message):
    with pytest.raises(InputError, match=message):
        select_member(results, **keys)


def test_without_validation_rows_the_user_names_the_cell(tmp_path):
    results = run_sweep(tmp_path, generate_customers(), "cv.valid_size=0")
    with pytest.raises(InputError, match="Name one cell"):
        select_member(results, learning_rate=0.3)
    assert select_member(results, learning_rate=0.3, n_estimators=3).n_estimators == 3
