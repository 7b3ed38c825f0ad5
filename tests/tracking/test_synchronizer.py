"""Repeated logging to a real database: runs are written once, and users' annotations are kept."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest

from harness.analysis.leaderboard import build_leaderboards
from harness.storage.results import write_results
from harness.tracking.records import DESCRIPTION_TAG
from harness.tracking.sweep_logger import SweepLogger
from tests.analysis.synthetic import mark_failed, replace_manifest_fields
from tests.report.sweeps import build_suite_sweep
from tests.tracking.stores import (
    count_runs,
    create_client,
    get_summary,
    list_run_ids,
    publish_results,
    search_runs,
)

RUN_COUNTS = {("cell", "FINISHED"): 8, ("curve", "FINISHED"): 4, ("summary", "FINISHED"): 1}
NOTE = "Checked by me.\n\n- [ticket](x)\n- second point"


@pytest.fixture
def name(request):
    return request.node.name[:60]


@pytest.fixture
def results(tmp_path, name):
    results = replace_manifest_fields(
        build_suite_sweep(tmp_path, 1, 2, rates=(0.1, 1.0), sizes=(2, 5)), name=name
    )
    write_results(results)
    return results


@pytest.fixture
def client(local_tracking):
    local_tracking.call("experiment.check_experiment", "Default")  # creates the database
    return create_client(local_tracking.destination.output)


def annotate_runs(client, name):
    for run in search_runs(client, name):
        description = f"{run.data.tags.get(DESCRIPTION_TAG, '')}\n\n{NOTE}".lstrip()
        client.set_tag(run.info.run_id, DESCRIPTION_TAG, description)
        client.set_tag(run.info.run_id, "reviewer", "me")


def assert_annotated(runs):
    assert runs
    for run in runs:
        assert run.data.tags[DESCRIPTION_TAG].count(NOTE) == 1
        assert run.data.tags["reviewer"] == "me"


def scale_columns(results, pattern, factor):
    def scale_table(table):
        return table.assign(**table.filter(regex=pattern) * factor)

    return replace(results, cells=scale_table(results.cells), curves=scale_table(results.curves))


def test_runs_logged_during_the_sweep_are_final(local_tracking, client, results, name):
    sweep_logger, boards = SweepLogger(local_tracking), build_leaderboards(results)
    sweep_logger.log_progress(scale_columns(results, "^(valid|test)_", 1 + 2e-16), 0.5)
    local_tracking.call("experiment.check_experiment", name)  # waits for the queued call
    run_ids = list_run_ids(client, name)
    assert "Running" in get_summary(client, name).data.tags[DESCRIPTION_TAG]
    annotate_runs(client, name)

    sweep_logger.log_runs(results, boards)
    sweep_logger.finish(results, boards)
    description = get_summary(client, name).data.tags[DESCRIPTION_TAG]
    assert "Recommended" in description and "Running" not in description

    publish_results(local_tracking, results)
    assert list_run_ids(client, name) == run_ids
    assert count_runs(client, name) == RUN_COUNTS
    assert_annotated(search_runs(client, name))
    assert get_summary(client, name).data.tags[DESCRIPTION_TAG] == description


def test_infinite_scores_do_not_count_as_changed(local_tracking, client, results, name):
    diverged = scale_columns(results, "train_mse", np.inf)
    publish_results(local_tracking, diverged)
    publish_results(local_tracking, diverged)
    assert len(list_run_ids(client, name)) == sum(RUN_COUNTS.values())


def test_new_times_update_the_existing_runs(local_tracking, client, results, name):
    publish_results(local_tracking, results)
    before = {run.info.run_id: run for run in search_runs(client, name, "tags.level = 'cell'")}
    publish_results(local_tracking, scale_columns(results, "train_time_s", 0.5))
    assert len(list_run_ids(client, name)) == sum(RUN_COUNTS.values())
    for run_id, run in before.items():
        expected = run.data.metrics["train_time_s"] / 2
        assert client.get_run(run_id).data.metrics["train_time_s"] == pytest.approx(expected)


def test_annotations_move_to_the_run_of_a_retried_cell(local_tracking, client, results, name):
    publish_results(
        local_tracking, mark_failed(deepcopy(results), "fold >= 0", error="No *space* left")
    )
    assert count_runs(client, name) == {("cell", "FAILED"): 8, ("summary", "FAILED"): 1}
    annotate_runs(client, name)
    publish_results(local_tracking, results)
    assert count_runs(client, name) == RUN_COUNTS
    runs = search_runs(client, name, "tags.level != 'curve'")
    assert_annotated(runs)
    for run in runs:
        assert "error" not in run.data.tags and "space" not in run.data.tags[DESCRIPTION_TAG]


def test_annotated_run_outlives_its_result(local_tracking, client, results, name):
    publish_results(local_tracking, results)
    annotated = search_runs(client, name, "tags.level = 'curve'")[0].info.run_id
    client.set_tag(annotated, "reviewer", "me")
    publish_results(local_tracking, replace(results, curves=results.curves[:0]))
    assert [run.info.run_id for run in search_runs(client, name, "tags.level = 'outdated'")] == [
        annotated
    ]
    assert not search_runs(client, name, "tags.level = 'curve'")


def test_edited_lines_and_name_of_the_summary_are_kept(local_tracking, client, results, name):
    publish_results(local_tracking, results)
    summary = get_summary(client, name)
    generated = summary.data.tags[DESCRIPTION_TAG]
    edited = f"{generated.splitlines()[0]} (read this first)"
    client.set_tag(
        summary.info.run_id, DESCRIPTION_TAG, generated.replace("\n", " (read this first)\n", 1)
    )
    client.update_run(summary.info.run_id, name="My baseline")
    publish_results(local_tracking, results)
    summary = get_summary(client, name)
    assert summary.data.tags[DESCRIPTION_TAG] == f"{edited}\n\n{generated}"
    assert summary.info.run_name == "My baseline"

    client.set_tag(summary.info.run_id, DESCRIPTION_TAG, long_note := "x" * 7990)
    publish_results(local_tracking, results)
    assert get_summary(client, name).data.tags[DESCRIPTION_TAG] == long_note


def test_deleted_experiment_stays_deleted_under_another_name(local_tracking, client, results, name):
    publish_results(local_tracking, results)
    deleted_id = client.get_experiment_by_name(name).experiment_id
    client.delete_experiment(deleted_id)
    publish_results(local_tracking, results)
    assert count_runs(client, name) == RUN_COUNTS
    assert client.get_experiment(deleted_id).lifecycle_stage == "deleted"


def test_experiment_description_keeps_the_users_text(local_tracking, client, results, name):
    publish_results(local_tracking, results)
    experiment, summary_id = (
        client.get_experiment_by_name(name),
        get_summary(client, name).info.run_id,
    )
    link = "[mine](#/experiments/1/runs?workflowType=machine_learning)"
    description = f"Before.\n{experiment.tags[DESCRIPTION_TAG]} See {link}\nAfter."
    client.set_experiment_tag(experiment.experiment_id, DESCRIPTION_TAG, description)
    publish_results(local_tracking, replace_manifest_fields(results, sweep_id="other"))
    before, sweeps, after = client.get_experiment_by_name(name).tags[DESCRIPTION_TAG].split("\n")
    assert (before, after) == ("Before.", "After.") and sweeps.endswith(f" See {link}")
    latest, earlier = sweeps.split(" · ")
    assert summary_id in earlier and summary_id not in latest


def test_large_sweep_fits_the_tag_limits_and_links_every_dataset(
    local_tracking, client, tmp_path, name
):
    results = replace_manifest_fields(
        build_suite_sweep(tmp_path, 9, 7, rates=(0.1,), sizes=(1,)), name=name
    )
    write_results(results := replace(results, curves=results.curves[:0]))
    publish_results(local_tracking, results)
    assert max(map(len, client.get_experiment_by_name(name).tags.values())) <= 5000
    description = get_summary(client, name).data.tags[DESCRIPTION_TAG]
    assert len(description) < 8000
    for dataset in results.manifest.datasets:
        assert f"[{dataset} curves](" in description and f"### [{dataset}](" in description
