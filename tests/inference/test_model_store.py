import shutil
from dataclasses import replace

import lightgbm
import numpy as np
import pytest
from msgspec import structs
from sklearn.datasets import load_diabetes

from harness.errors import InputError
from harness.inference.predictor import Predictor
from harness.storage.manifest import ModelSelection
from harness.storage.results import read_results
from tests.inference.sweeps import FORMAT_1, generate_customers, load_predictor, run_sweep

ROWS = generate_customers(20)


@pytest.fixture
def results(tmp_path):
    return run_sweep(tmp_path, generate_customers())


def collect_messages(results, **keys):
    """Load a model, and return the store's messages: empty if a saved model was used."""
    predictor = load_predictor(results, messages := [], **keys)
    assert len(predictor.predict(ROWS)) == len(ROWS)
    return " ".join(messages)


def read_model_files(results):
    return {path: path.read_bytes() for path in (results.directory / "models").iterdir()}


def install_lightgbm_99(directory, monkeypatch):
    (metadata := directory / "site" / "lightgbm-99.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: lightgbm\nVersion: 99\n")
    monkeypatch.syspath_prepend(metadata.parent)


def test_each_cell_has_its_own_model(results):
    for expects_refit in (True, False):
        for size in (3, 30):
            assert ("Refitting" in collect_messages(results, n_estimators=size)) == expects_refit


def test_corrupt_or_swapped_file_is_kept_and_the_model_refitted(results):
    assert collect_messages(results, n_estimators=3) and collect_messages(results, n_estimators=30)
    first, second = read_model_files(results)
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-9])
    corrupt_files = read_model_files(results)
    for size in (3, 30):
        assert "corrupt or renamed" in collect_messages(results, n_estimators=size)
        assert not collect_messages(results, n_estimators=size)
    assert corrupt_files.items() < read_model_files(results).items()


def test_model_survives_an_upgrade_without_its_training_table(results, tmp_path, monkeypatch):
    expected, files = load_predictor(results).predict_proba(ROWS), read_model_files(results)
    (tmp_path / "training.csv").unlink()
    install_lightgbm_99(tmp_path, monkeypatch)
    assert load_predictor(results, messages := []).predict_proba(ROWS).equals(expected)
    assert not messages and read_model_files(results) == files


def test_upgrade_that_changes_predictions_is_named_and_the_file_kept(
    results, tmp_path, monkeypatch
):
    expected, files = load_predictor(results).predict_proba(ROWS), read_model_files(results)
    training_path, predict = tmp_path / "training.csv", lightgbm.Booster.predict
    with monkeypatch.context() as upgrade:
        install_lightgbm_99(tmp_path, upgrade)
        upgrade.setattr(lightgbm.Booster, "predict", lambda *a, **k: predict(*a, **k) * 0.999)
        moved_path = training_path.rename(tmp_path / "moved.csv")
        with pytest.raises(InputError, match=r"data\.path=FILE"):
            load_predictor(results, messages := [])
        assert f"lightgbm {lightgbm.__version__} to 99" in messages[0]
        moved_path.rename(training_path)
        assert "predictions differ" in collect_messages(results)
        assert not collect_messages(results)
    assert files.items() < read_model_files(results).items()
    training_path.unlink()  # after a downgrade, the earlier file verifies again
    assert load_predictor(results).predict_proba(ROWS).equals(expected)


def test_model_file_of_release_0_3_0_is_left_unchanged(tmp_path):
    results = read_results(shutil.copytree(FORMAT_1 / "two_depths", tmp_path / "sweep"))
    (path := results.directory / "models" / "89f3f714d89fa5c2.model").parent.mkdir()
    path.write_bytes(b"pickle")
    predictor = load_predictor(results, messages := [], dataset="diabetes", algorithm="lightgbm")
    assert "saved by release 0.3.0" in messages[0] and path.read_bytes() == b"pickle"
    assert set(read_model_files(results)) == {path, path.with_stem(f"{path.stem}-1")}
    frame = load_diabetes(as_frame=True).frame
    assert np.corrcoef(predictor.predict(frame), frame["target"])[0, 1] > 0.6


def test_earlier_format_is_refitted_from_its_stored_parameters(tmp_path):
    results = read_results(shutil.copytree(FORMAT_1 / "two_depths", tmp_path / "sweep"))
    records = [
        structs.replace(record, params=record.params | {"min_split_gain": 1e12})
        for record in results.manifest.recipes
    ]
    results = replace(results, manifest=structs.replace(results.manifest, recipes=tuple(records)))
    frame = load_diabetes(as_frame=True).frame
    predictor = load_predictor(results, dataset="diabetes", algorithm="lightgbm")
    assert predictor.predict(frame) == pytest.approx(frame["target"].mean())


def test_ensemble_is_saved_as_the_weighted_mean_of_its_members(results):
    (name,) = results.manifest.datasets
    stored = results.manifest.selections[name]
    members = tuple(
        structs.replace(stored.members[0], n_estimators=size, weight=weight)
        for size, weight in [(3, 0.25), (30, 0.75)]
    )
    small, large = (
        load_predictor(results, **member.hyperparameters, n_estimators=member.n_estimators)
        for member in members
    )
    selection = ModelSelection(
        members=members, decision_rule=stored.decision_rule, auto_threshold=None
    )
    results = replace(
        results, manifest=structs.replace(results.manifest, selections={name: selection})
    )
    expected = 0.25 * small.predict_proba(ROWS) + 0.75 * large.predict_proba(ROWS)
    ensemble = Predictor.from_bytes(load_predictor(results).to_bytes())
    np.testing.assert_allclose(ensemble.predict_proba(ROWS), expected)
