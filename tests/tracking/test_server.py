"""Logging to a real MLflow server that requires a password and has its own artifact store."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from mlflow import MlflowClient

from harness.cli.main import main
from harness.storage.results import read_results
from harness.tracking.destination import Destination
from harness.tracking.process import TrackingProcess
from tests.estimators import WAITS
from tests.sweeps import (
    USER_CONF,
    find_sweep_directory,
    run_harness,
    start_harness,
    wait_for_exit,
    wait_until,
)
from tests.tracking.stores import (
    count_runs,
    create_client,
    find_free_port,
    get_summary,
    list_run_ids,
    publish_results,
    search_runs,
    start_auth_proxy,
    start_mlflow_server,
)

pytestmark = pytest.mark.slow

RUN_COUNTS = {("cell", "FINISHED"): 4, ("curve", "FINISHED"): 2, ("summary", "FINISHED"): 1}
PASSWORD = "hunter2"


@pytest.fixture(scope="module")
def proxy_port():
    return find_free_port()


@pytest.fixture(scope="module")
def unpublished_sweep(tmp_path_factory, proxy_port):
    """The process and directory of a sweep that finished while its server was down."""
    cwd = tmp_path_factory.mktemp("sweep")
    process = run_harness(
        *("--config-dir", USER_CONF, "+sweep=tiny", "workers=1"),
        f"tracking.uri=http://me:{PASSWORD}@127.0.0.1:{proxy_port}",
        cwd=cwd,
        MLFLOW_HTTP_REQUEST_MAX_RETRIES="0",
    )
    return process, find_sweep_directory(cwd / "results")


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server_port(server_directory):
    with start_mlflow_server(server_directory, port := find_free_port()):
        yield port


def read_run_contents(client):
    def read_history(run, key):
        return [(p.step, p.value) for p in client.get_metric_history(run.info.run_id, key)]

    return {
        run.info.run_name: (
            run.info.status,
            run.data.params,
            run.data.tags,
            run.data.metrics,
            {key: read_history(run, key) for key in run.data.metrics if "test_mse" in key},
        )
        for run in search_runs(client, "tiny", "tags.level != 'summary'")
    }


def test_unreachable_server_loses_no_result_and_leaks_no_password(unpublished_sweep):
    process, directory = unpublished_sweep
    assert process.returncode == 1
    assert " failed: Connection refused.\n" in process.stdout
    assert f"python -m harness publish results/{directory.name}" in process.stdout
    assert PASSWORD not in process.stdout + process.stderr
    assert (directory / "report.html").is_file()
    for path in directory.parent.rglob("*"):
        assert path.is_dir() or PASSWORD.encode() not in path.read_bytes()


def test_server_receives_the_same_runs_as_the_local_database(
    unpublished_sweep,
    local_tracking,
    server_port,
    server_directory,
    proxy_port,
    tmp_path,
    monkeypatch,
    capsys,
):
    directory, uri = unpublished_sweep[1], f"http://me:{PASSWORD}@127.0.0.1:{proxy_port}"
    results, client = read_results(directory), MlflowClient(f"http://127.0.0.1:{server_port}")
    with (
        closing(TrackingProcess(Destination.from_config(tmp_path, uri))) as remote_tracking,
        start_auth_proxy(proxy_port, server_port, PASSWORD),
    ):
        assert main(["publish", str(directory)]) == 1  # the manifest's URI has no password
        assert "401" in capsys.readouterr().err
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
        assert main(["publish", str(directory)]) == 0
        assert count_runs(client, "tiny") == RUN_COUNTS
        summary_id = get_summary(client, "tiny").info.run_id
        (uploaded,) = (server_directory / "store").glob(f"*/{summary_id}/artifacts/report.html")
        assert uploaded.read_bytes() == (directory / "report.html").read_bytes()
        assert not (directory.parent / "artifacts").exists()

        run_ids = list_run_ids(client, "tiny")
        publish_results(remote_tracking, results)
        assert list_run_ids(client, "tiny") == run_ids

        # An interrupted attempt leaves one run that never ended, and one that never started.
        interrupted, missing = search_runs(client, "tiny", "tags.level = 'cell'")[:2]
        client.update_run(interrupted.info.run_id, "RUNNING")
        client.delete_run(missing.info.run_id)
        for tracking in remote_tracking, local_tracking:
            publish_results(tracking, results)
        assert count_runs(client, "tiny") == RUN_COUNTS
        diverged = replace(results, cells=results.cells.assign(train_mse=np.inf))
        for tracking in remote_tracking, local_tracking:
            publish_results(tracking, diverged)
        local_client = create_client(local_tracking.destination.output)
        assert read_run_contents(client) == read_run_contents(local_client)


def test_hanging_server_blocks_no_fit_and_loses_no_result(server_port, tmp_path):
    gate, port = tmp_path / "gate", find_free_port()
    uri_override = f"tracking.uri=http://me:{PASSWORD}@127.0.0.1:{port}"
    arguments = (
        *("--config-dir", USER_CONF, "+sweep=tiny", "name=hung", "workers=1", uri_override),
        *(f"algorithms.shrunk.params.gate={gate}", f"learning_rate=[0.1,{WAITS},1]"),
    )
    client = MlflowClient(f"http://127.0.0.1:{server_port}")
    timeouts = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "3"}
    with start_auth_proxy(port, server_port, PASSWORD) as responsive:
        process = start_harness(*arguments, cwd=tmp_path, **timeouts)
        expected = {("summary", "RUNNING"): 1, ("cell", "FINISHED"): 2, ("curve", "FINISHED"): 1}
        wait_until(
            lambda: client.get_experiment_by_name("hung") and count_runs(client, "hung") == expected
        )
        responsive.clear()
        gate.touch()
        completed = wait_for_exit(process)
        assert completed.returncode == 1 and "timed out" in completed.stdout
        directory = find_sweep_directory(tmp_path / "results")
        assert read_results(directory).finished_row_count == 12
        responsive.set()
        assert main(["publish", str(directory), uri_override]) == 0
    expected = RUN_COUNTS | {("cell", "FINISHED"): 6, ("curve", "FINISHED"): 3}
    assert count_runs(client, "hung") == expected
