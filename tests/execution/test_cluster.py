"""A real Dask scheduler and two worker processes, on loopback."""

import os
from concurrent.futures import ThreadPoolExecutor

import dask
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster

from harness import InputError
from harness.execution import dask as dask_executor
from tests.estimators import CRASHES, HANGS, WAITS
from tests.features.tables import list_overrides, make_mixed_frame
from tests.sweeps import (
    build_plan,
    has_ended,
    run_fits,
    run_fits_in_process,
    select_scores,
    wait_until,
)
from tests.tracking.stores import find_free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        # Drop any unpinned replica of a table immediately.
        dask.config.set({"distributed.scheduler.active-memory-manager.interval": "20ms"}),
        LocalCluster(
            host="127.0.0.1",
            n_workers=2,
            threads_per_worker=1,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("dask")),
        ) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


def build_overrides(client):
    return "executor=dask", f"executor.address={client.scheduler.address}"


def list_fit_processes(client):
    workers = client.run(os.getpid).values()
    return [child for pid in workers for child in psutil.Process(pid).children()]


def test_scores_equal_the_local_ones_and_a_table_is_sent_once(client, tmp_path):
    sweep = ("+sweep=tiny", "algorithms=[shrunk,lightgbm]", "datasets=[diabetes,friedman1]")
    remote = run_fits(tmp_path / "dask", *sweep, *build_overrides(client))
    local = run_fits(tmp_path / "local", *sweep, "workers=1")
    pd.testing.assert_frame_equal(
        select_scores(remote.curves), select_scores(local.curves), check_exact=True
    )
    assert remote.directory.name == local.directory.name
    assert set(remote.cells["machine"]) == set(remote.manifest.hardware)
    for log in client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log)).values():
        tables = [key for transfer in log for key in transfer["keys"] if key.startswith("table")]
        assert len(tables) == len(set(tables))
    wait_until(lambda: all(map(has_ended, list_fit_processes(client))), 20)


def test_a_crash_or_timeout_kills_no_dask_worker(client, tmp_path):
    before = client.run(os.getpid)
    failing = (
        f"algorithms.shrunk.params.gate={tmp_path}/gate",
        f"learning_rate=[{CRASHES},{HANGS}]",
    )
    results = run_fits(
        tmp_path, "+sweep=tiny", *failing, "n_estimators=2", "timeout_s=1", *build_overrides(client)
    )
    assert list(results.cells["status"]) == ["failed"] * 2 + ["timeout"] * 2
    assert client.run(os.getpid) == before


def test_losing_the_workers_loses_no_result(client, tmp_path):
    gate = tmp_path / "gate"
    sweep = ("+sweep=tiny", f"algorithms.shrunk.params.gate={gate}", f"learning_rate=[0.1,{WAITS}]")
    with ThreadPoolExecutor() as background:
        running = background.submit(run_fits, tmp_path, *sweep, *build_overrides(client))
        wait_until((tmp_path / "gate.waiting").exists)
        orphans = list_fit_processes(client)
        for process in orphans:  # this variable of Dask's slows the fits
            assert "MALLOC_TRIM_THRESHOLD_" in process.parent().environ().keys() - process.environ()
        for pid in client.run(os.getpid).values():  # they hold the table's only replicas
            psutil.Process(pid).kill()
        wait_until(lambda: all(map(has_ended, orphans)), 10)
        gate.touch()
        assert list(running.result(timeout=120).cells["status"]) == ["ok"] * 8


def test_adaptive_cluster_without_workers_is_awaited(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dask_executor, "_CONNECT_TIMEOUT_S", 2)
    with LocalCluster(
        host="127.0.0.1",
        n_workers=0,
        threads_per_worker=1,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        local_directory=str(tmp_path / "dask"),
    ) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="3s")  # longer than the connection timeout
        address = f"executor.address={cluster.scheduler_address}"
        results = run_fits(tmp_path, "+sweep=tiny", "executor=dask", address)
    assert list(results.cells["status"]) == ["ok"] * 8
    assert "Waiting for a Dask worker" in caplog.text


def test_an_absent_scheduler_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(dask_executor, "_CONNECT_TIMEOUT_S", 0.2)
    address = f"executor.address=tcp://127.0.0.1:{find_free_port()}"
    with pytest.raises(InputError, match="Cannot connect to a Dask scheduler"):
        run_fits(tmp_path, "+sweep=tiny", "executor=dask", address)


def test_workers_get_the_generated_features(client, tmp_path):
    sweep = list_overrides(make_mixed_frame(400), tmp_path)
    remote = run_fits(tmp_path / "dask", *sweep, *build_overrides(client))
    local = run_fits_in_process(build_plan(*sweep))
    assert "text" in remote.manifest.datasets["table"].feature_plan.kinds
    pd.testing.assert_frame_equal(select_scores(remote.cells), select_scores(local.cells))
