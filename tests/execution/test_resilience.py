"""Real processes that fail, are killed, or run concurrently."""

import resource
import shutil
import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest

from harness.errors import RunError
from harness.storage.results import read_results, write_results
from tests.estimators import CRASHES, HANGS, RAISES, WAITS
from tests.sweeps import (
    ROOT,
    USER_CONF,
    find_sweep_directory,
    has_ended,
    run_fits,
    run_harness,
    select_scores,
    start_harness,
    wait_for_exit,
    wait_until,
)
from tests.tracking.stores import count_runs, create_client, list_run_ids

pytestmark = pytest.mark.slow

TINY = ("--config-dir", USER_CONF, "+sweep=tiny")


def build_gate_overrides(gate, *rates):
    return f"algorithms.shrunk.params.gate={gate}", f"learning_rate={list(rates)}"


def build_run_counts(cell_count, curve_count):
    return {
        ("cell", "FINISHED"): cell_count,
        ("curve", "FINISHED"): curve_count,
        ("summary", "FINISHED"): 1,
    }


def test_failed_fits_are_printed_recorded_and_retried(tmp_path):
    gate, output = tmp_path / "gate", tmp_path / "results"
    sweep = (
        *TINY,
        *build_gate_overrides(gate, 0.1, RAISES, CRASHES, HANGS),
        "n_estimators=2",
        "timeout_s=1",
    )
    first = run_harness(*sweep, cwd=tmp_path)
    assert (first.returncode, first.stderr) == (1, "")
    for cause in ("ArithmeticError: [bold]no[/bold] luck", "SIGKILL", "timeout_s=1"):
        assert cause in first.stdout
        assert cause.split(":")[0] in (find_sweep_directory(output) / "report.html").read_text()
    assert "noise" not in first.stdout
    cells = pd.read_csv(find_sweep_directory(output) / "cells.csv").query("fold == 0")
    assert list(cells["status"]) == ["ok", "failed", "failed", "timeout"]
    assert count_runs(create_client(output), "tiny") == build_run_counts(1, 1) | {
        ("cell", "FAILED"): 3
    }

    gate.touch()
    second = run_harness(*sweep, cwd=tmp_path)
    assert (second.returncode, "2 cached, 6 to run" in second.stdout) == (0, True)
    assert count_runs(create_client(output), "tiny") == build_run_counts(4, 4)
    assert "SIGKILL" not in (find_sweep_directory(output) / "report.html").read_text()


def test_fail_fast_stops_at_the_first_failure(tmp_path):
    sweep = (
        "+sweep=tiny",
        *build_gate_overrides(tmp_path / "gate", 0.1, RAISES, HANGS),
        "workers=1",
    )
    with pytest.raises(RunError, match="fail_fast"):
        run_fits(tmp_path, *sweep, "fail_fast=true")
    assert len(list(tmp_path.rglob("*.fit"))) == 4


def test_a_sweep_resumes_after_ctrl_c_and_kill_9(tmp_path):
    gate, output = tmp_path / "gate", tmp_path / "results"
    sweep = (*build_gate_overrides(gate, 0.1, WAITS), "workers=1")
    first_fit_runs = {("cell", "FINISHED"): 2, ("curve", "FINISHED"): 1}

    def count_logged_runs():
        client = create_client(output)
        return client.get_experiment_by_name("tiny") and count_runs(client, "tiny")

    for stop_signal, status in (signal.SIGKILL, -9), (signal.SIGINT, 130):
        process = start_harness(*TINY, *sweep, cwd=tmp_path)
        wait_until((waiting := tmp_path / "gate.waiting").exists)
        wait_until((output / "mlflow.db").exists)
        wait_until(lambda: count_logged_runs() == first_fit_runs | {("summary", "RUNNING"): 1})
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop_signal)
        stopped = wait_for_exit(process)
        assert (stopped.returncode, "Traceback" in stopped.stderr) == (status, False)
        wait_until(lambda children=children: all(map(has_ended, children)), 10)
        assert count_logged_runs() == first_fit_runs | {("summary", "KILLED"): 1}
        waiting.unlink()
    run_ids = list_run_ids(create_client(output), "tiny")
    gate.touch()
    resumed = run_harness(*TINY, *sweep, cwd=tmp_path)
    assert (resumed.returncode, "4 cached, 4 to run" in resumed.stdout) == (0, True)
    assert count_runs(create_client(output), "tiny") == build_run_counts(4, 2)
    assert len(list_run_ids(create_client(output), "tiny") - run_ids) == 3
    assert len(list_run_ids(create_client(output), "tiny")) == 7  # none was deleted
    uninterrupted = run_fits(tmp_path / "other", "+sweep=tiny", *sweep)
    assert uninterrupted.directory.name == find_sweep_directory(output).name
    cells = pd.read_csv(find_sweep_directory(output) / "cells.csv")
    pd.testing.assert_frame_equal(
        select_scores(cells), select_scores(uninterrupted.cells), check_exact=True
    )


def test_a_database_deleted_during_the_fits_is_recreated(tmp_path):
    gate, output = tmp_path / "gate", tmp_path / "results"
    process = start_harness(*TINY, *build_gate_overrides(gate, WAITS), "workers=1", cwd=tmp_path)
    wait_until((tmp_path / "gate.waiting").exists)
    wait_until((output / "mlflow.db").exists)
    (output / "mlflow.db").unlink()
    (output / "mlflow.db").touch()  # as the next connection does
    gate.touch()
    assert wait_for_exit(process).returncode == 0
    assert count_runs(create_client(output), "tiny") == build_run_counts(2, 1)


def test_sweeps_started_together_on_a_new_output(tmp_path):
    started = [
        start_harness(*TINY, "workers=1", *extra, cwd=tmp_path)
        for extra in ([], ["-m", "seed=0,1"])
    ]
    completed = list(map(wait_for_exit, started))
    assert [(process.returncode, process.stderr) for process in completed] == [(0, "")] * 2
    assert sum(process.stdout.count("8 to run") for process in completed) == 2  # one for each seed
    expected = {key: 2 * count for key, count in build_run_counts(4, 2).items()}
    assert count_runs(create_client(tmp_path / "results"), "tiny") == expected


def test_a_full_disk_gives_one_error_line_and_keeps_the_fits(tmp_path):
    def limit_file_size():  # cached fits are smaller; the result tables are larger
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    full = subprocess.run(
        [sys.executable, "-m", "harness", *TINY, f"output={tmp_path}", "workers=1"],
        cwd=ROOT,
        preexec_fn=limit_file_size,
        capture_output=True,
        text=True,
    )
    assert (full.returncode, full.stderr.count("\n")) == (1, 1)
    assert "Finished fits are kept" in full.stderr
    assert len(list(tmp_path.rglob("*.fit"))) >= 8  # and some for the importances
    assert not [*tmp_path.glob("*/manifest.json"), *tmp_path.rglob("*.partial")]


def test_a_failing_rerun_without_the_cache_keeps_the_finished_results(tmp_path):
    (gate := tmp_path / "gate").touch()
    sweep = ("+sweep=tiny", *build_gate_overrides(gate, 0.1, RAISES), "workers=1")
    finished = run_fits(tmp_path / "results", *sweep)
    write_results(finished)
    gate.unlink()
    shutil.rmtree(tmp_path / "results" / "cache")
    rerun = run_harness("--config-dir", USER_CONF, *sweep, cwd=tmp_path)
    assert (rerun.returncode, "4 fits did not finish" in rerun.stdout) == (1, True)
    pd.testing.assert_frame_equal(read_results(finished.directory).cells, finished.cells)
