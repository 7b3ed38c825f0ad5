import io
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import requests

from harness.cli.main import main
from tests.inference.sweeps import run_sweep
from tests.sweeps import ROOT, wait_until
from tests.tracking.stores import create_client

PREDICT = """
import sys, mlflow, pandas as pd
sys.path[:] = [entry for entry in sys.path if entry != sys.argv[3]]  # the checkout is not needed
model = mlflow.pyfunc.load_model(sys.argv[1])
rows = pd.read_csv(sys.argv[2]).iloc[:, ::-1].drop(columns="plan")
assert list(model.get_raw_model().predict_proba(rows)) == ["basic", "free", "pro"]
labels = list(model.predict(rows))
assert list(model.predict(sys.argv[2])) == list(model.predict(rows.to_dict("records"))) == labels
table = model.predict(sys.argv[2], params={"probabilities": True})
assert list(table) == ["prediction", "p_basic", "p_free", "p_pro"]
assert list(table.iloc[:, 1:].idxmax(axis=1)) == [f"p_{label}" for label in labels]
print(*labels)
"""
PREDICT_REGISTERED = """
import sys, mlflow, pandas as pd
model, rows = mlflow.pyfunc.load_model(sys.argv[1]), pd.read_csv(sys.argv[2])
features = ["city", "joined", "spend, €"]
assert model.metadata.signature.inputs.input_names() == list(model.input_example) == features
assert len(model.predict(model.input_example)) == 1
print(*model.predict(rows))
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    random, output_directory = np.random.default_rng(0), tmp_path_factory.mktemp("export")
    table = pd.DataFrame(
        {
            "id": np.arange(1, 301),
            "city": random.choice(["Oslo", "Lima", "Pune", None], 300),
            "joined": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(random.integers(0, 999, 300), "D"),
            "spend, €": random.normal(size=300).round(2),
        }
    )
    table["plan"] = np.select(
        [table["city"] == "Oslo", table["spend, €"] > 0], ["pro", "basic"], "free"
    )
    directory = run_sweep(output_directory, table, target="plan").directory
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["export", str(directory), "learning_rate=0.3", "n_estimators=30"]) == 0
    assert "learning_rate=0.3" in printed.getvalue()
    location = re.search(r"load_model\('(.*)'\)", printed.getvalue())[1]
    return SimpleNamespace(
        table=table, path=output_directory / "training.csv", directory=directory, location=location
    )


def test_an_exported_model_predicts_original_labels_from_raw_rows(exported, tmp_path):
    command = [sys.executable, "-c", PREDICT, exported.location, exported.path, ROOT]
    predicted = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert predicted.stdout.split() == list(exported.table["plan"]), predicted.stderr


@pytest.mark.slow
def test_only_a_refit_needs_the_original_table(exported, tmp_path, capsys):
    exported.table.iloc[1:].to_csv(path := tmp_path / "users.csv", index=False)
    command = ["export", str(exported.directory), f"data.path={path}", "learning_rate=0.3"]
    assert main([*command, "n_estimators=3"]) == 2
    assert "has changed since" in capsys.readouterr().err
    assert main([*command, "n_estimators=30"]) == 0
    printed = capsys.readouterr().out
    assert "Logged as" in printed and "Refitting" not in printed


@pytest.mark.slow
def test_registered_version_has_a_signature_an_example_scores_and_links(exported, capsys):
    command = ["export", str(exported.directory), "learning_rate=0.3", "n_estimators=30"]
    assert main([*command, "register=a/b"]) == 2
    assert main(["publish", str(exported.directory)]) == 0
    assert main([*command, "register=plans"]) == 0
    printed = capsys.readouterr().out
    assert "Registered as models:/plans/1" in printed
    client = create_client(exported.directory.parent)
    version = client.get_model_version("plans", "1")
    run = client.get_run(version.run_id)
    (summary,) = client.search_runs([run.info.experiment_id], "tags.level = 'summary'")
    assert summary.info.run_id in version.description
    assert version.run_id in summary.data.tags["mlflow.note.content"]
    assert run.data.metrics["test_accuracy"] > 0.9
    location = re.search(r"load_model\('(.*)'\)", printed)[1]
    command = [sys.executable, "-c", PREDICT_REGISTERED, location, exported.path]
    process = subprocess.run(command, cwd=exported.directory, capture_output=True, text=True)
    assert process.stdout.split() == list(exported.table["plan"]), process.stderr


@pytest.fixture
def post(exported, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["models", "serve", "-m", exported.location, "--env-manager", "local"]
    server = psutil.Popen(
        [sys.executable, "-m", "mlflow", *command, "--host", "127.0.0.1", "--port", str(port)],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
    )
    session, address = requests.Session(), f"http://127.0.0.1:{port}"
    session.trust_env = False

    def is_ready():
        assert server.poll() is None
        with suppress(requests.ConnectionError):
            return session.get(f"{address}/ping").ok

    try:
        wait_until(is_ready)
        yield lambda **options: session.post(f"{address}/invocations", **options)
    finally:
        for process in [*server.children(recursive=True), server]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


@pytest.mark.slow
def test_mlflow_serves_the_exported_model(exported, post):
    text = exported.path.read_text()
    rows, labels = pd.read_csv(io.StringIO(text)), list(exported.table["plan"])
    records = json.loads(rows.to_json(orient="records"))
    split = json.loads(rows.to_json(orient="split"))
    forms = {"dataframe_records": records, "inputs": records, "instances": records}
    for key, value in (forms | {"dataframe_split": split}).items():
        assert post(json={key: value}).json() == {"predictions": labels}
    response = post(data=text.encode(), headers={"Content-Type": "text/csv"})
    assert response.json() == {"predictions": labels}
    response = post(json={"dataframe_records": records[:1], "params": {"probabilities": True}})
    (row,) = response.json()["predictions"]
    assert row["prediction"] == labels[0] and row[f"p_{labels[0]}"] > 0.9

    response = post(json={"dataframe_records": records[:1], "params": {"explain": True}})
    (row,) = response.json()["predictions"]
    total = sum(value for name, value in row.items() if name.startswith("contribution_"))
    assert total == pytest.approx(row[f"p_{labels[0]}"])

    changed = {"dataframe_records": [records[0] | {"city": 3}]}
    response = post(json=changed)
    assert response.status_code == 400 and "Column 'city'" in response.json()["message"]
    assert post(json=changed | {"params": {"accept": ["city"]}}).ok
    # A request must not make the server read its own files.
    for key in ("inputs", "instances"):
        assert post(json={key: str(exported.path)}).status_code == 400
