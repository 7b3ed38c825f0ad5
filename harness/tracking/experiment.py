"""A sweep's experiment: its artifact location, saved views, sweep names and description.

This module runs in the tracking process.
"""

import re
from functools import cache
from pathlib import Path
from time import time
from uuid import uuid4

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Experiment, Run

from harness.errors import InputError
from harness.formatting import format_override, redact_credentials
from harness.report.markdown import escape_markdown
from harness.tracking.database import ARTIFACT_DIRECTORY_TAG, prepare_database
from harness.tracking.destination import Destination, to_artifact_uri
from harness.tracking.records import (
    DESCRIPTION_TAG,
    LANDING_LINK_TAG,
    LANDING_TIME_TAG,
    MAX_EXPERIMENT_TAG_LENGTH,
    MAX_NAME_LENGTH,
    MAX_RUN_TAG_LENGTH,
    WORKFLOW_QUERY,
    View,
    format_run_url,
)

# A summary run's generated name. It differs from the run's name if a user renamed the run.
SWEEP_NAME_TAG = "sweep"

_MAX_LISTED_SWEEPS = 20
_MAX_NAME_PARAMS = 3
_SWEEP_LIST_PREFIX = "**Sweeps, latest first:** "
_SWEEP_LINK = rf"\[(?:\\.|[^\]\\])*\]\(#/experiments/[^)]*{WORKFLOW_QUERY}\)"
_SWEEP_LIST = re.compile(rf"{re.escape(_SWEEP_LIST_PREFIX)}{_SWEEP_LINK}(?: · {_SWEEP_LINK})*")


@cache
def get_client(destination: Destination) -> MlflowClient:
    """Return the client of `destination`, creating the local database if necessary."""
    if destination.uri is None:
        prepare_database(destination)
    return MlflowClient()


def check_experiment(destination: Destination, name: str) -> None:
    """Raise InputError if the files of experiment `name` cannot go to the artifact root."""
    experiment = get_client(destination).get_experiment_by_name(name)
    if experiment and experiment.lifecycle_stage == "active":
        _check_artifact_location(destination, experiment)
    if (root := destination.artifact_root or "").startswith("file:"):
        try:
            Path.from_uri(root).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot create the artifact root {root}: {error.strerror}. "
                "Set tracking.artifact_root to a writable directory."
            ) from error


def open_experiment(destination: Destination, name: str) -> Experiment:
    """Return the active experiment `name`, creating it if necessary.

    Raises:
        InputError: If it stores its files outside the destination's artifact root.
    """
    client = get_client(destination)
    experiment = client.get_experiment_by_name(name)
    if experiment and experiment.lifecycle_stage != "active":
        # A deleted experiment reserves its name, and can only be renamed while it is active.
        deleted_id, experiment = experiment.experiment_id, None
        client.restore_experiment(deleted_id)
        client.rename_experiment(deleted_id, f"{name} (deleted {deleted_id})")
        client.delete_experiment(deleted_id)
    experiment = experiment or _create_experiment(destination, name)
    _check_artifact_location(destination, experiment)
    return experiment


def _create_experiment(destination: Destination, name: str) -> Experiment:
    client, directory = get_client(destination), uuid4().hex[:8]
    tags, location = {}, None
    if destination.uri is None:
        tags[ARTIFACT_DIRECTORY_TAG] = directory
        location = (destination.artifacts / directory).as_uri()
    elif destination.artifact_root:
        location = f"{destination.artifact_root}/{directory}"
    try:
        return client.get_experiment(client.create_experiment(name, location, tags))
    except MlflowException:
        if experiment := client.get_experiment_by_name(name):  # another sweep created it first
            return experiment
        raise


def _check_artifact_location(destination: Destination, experiment: Experiment) -> None:
    """Refuse a location outside the artifact root. An experiment's location is immutable."""
    if not destination.artifact_root:
        return
    location = redact_credentials(to_artifact_uri(experiment.artifact_location))
    root = redact_credentials(destination.artifact_root)
    if f"{location}/".startswith(f"{root}/"):
        return
    if location.startswith("mlflow-artifacts:"):
        advice = "Set tracking.uri to the URL of the MLflow server that created it"
    else:
        advice = f"Add {format_override('tracking.artifact_root', location)} to write there"
    raise InputError(
        f"The MLflow experiment {experiment.name!r} stores its files in {location}, outside the "
        f"artifact root {root}. {advice}, or run the sweep with another name=NAME."
    )


def link_from_summary(client: MlflowClient, experiment_id: str, sweep_id: str, line: str) -> str:
    """Append the Markdown `line` to the description of the summary of `sweep_id`, if it fits.

    Returns:
        The summary's URL, or an empty string if the sweep is not in this experiment.
    """
    query = f"tags.sweep_id = '{sweep_id}' AND tags.level = 'summary'"
    summaries = client.search_runs([experiment_id], query, max_results=1)
    if not summaries:
        return ""
    run_id = summaries[0].info.run_id
    description = f"{summaries[0].data.tags.get(DESCRIPTION_TAG, '')}\n\n{line}".lstrip()
    if len(description) <= MAX_RUN_TAG_LENGTH:
        client.set_tag(run_id, DESCRIPTION_TAG, description)
    return format_run_url(experiment_id, run_id)


def rename_sweeps(client: MlflowClient, experiment_id: str) -> dict[str, str]:
    """Name the latest summary runs by the params in which they differ. A user's name is kept.

    Returns:
        Their names by run id, latest first.
    """
    summaries = client.search_runs(
        [experiment_id], "tags.level = 'summary'", max_results=_MAX_LISTED_SWEEPS
    )
    names = {}
    for summary in summaries:
        run_id, name = summary.info.run_id, summary.info.run_name
        if name == summary.data.tags.get(SWEEP_NAME_TAG):
            name = _build_sweep_name(summary, summaries)
            if name != summary.info.run_name:
                client.update_run(run_id, name=name)
                client.set_tag(run_id, SWEEP_NAME_TAG, name)
        names[run_id] = name
    return names


def _build_sweep_name(summary: Run, summaries: list[Run]) -> str:
    """Start with the rarest params among sweeps on the same datasets. The UI truncates names."""
    params = summary.data.params
    peers = [
        run.data.params
        for run in summaries
        if run.data.params.get("datasets") == params["datasets"]
    ]

    def count_differing_peers(key: str) -> int:
        group, _, member = key.partition(".")
        if group == "versions":  # only the libraries that a sweep used are recorded
            return sum(peer.get(key, params[key]) != params[key] for peer in peers)
        algorithm = member.partition(".")[0] if group == "algorithms" else ""
        return sum(
            peer.get(key) != params[key]
            for peer in peers
            if not algorithm or algorithm in peer["algorithms"][1:-1].split(",")
        )

    counts = {key: count for key in sorted(params) if (count := count_differing_peers(key))}
    keys = sorted(counts, key=lambda key: (key.startswith("versions."), -counts[key]))
    differences = [
        f"{re.sub(r'^(algorithms\.[^.]+\.(params|grid|space)|versions)\.', '', key)}="
        f"{params[key][:40]}"
        for key in keys[:_MAX_NAME_PARAMS]
    ]
    name = " ".join([*differences, params["datasets"]])[: MAX_NAME_LENGTH - 10]
    return f"{name} ({summary.data.tags['sweep_id'][:4]})"


def update_experiment(
    client: MlflowClient, experiment_id: str, views: list[View], landing_link: str
) -> dict[str, str]:
    """Save `views`, list the sweeps in the description, and make `ui` print `landing_link`.

    Returns:
        The names of the latest summary runs, by run id.
    """
    names = rename_sweeps(client, experiment_id)
    stored = client.get_experiment(experiment_id).tags
    now = int(time() * 1000)
    tags = {
        view.tag_name: view.to_tag_value(now - index)  # the UI lists the latest view first
        for index, view in enumerate(views)
        if view.should_replace(stored.get(view.tag_name))
    }
    links = [
        f"[{escape_markdown(name)}]({format_run_url(experiment_id, run_id)})"
        for run_id, name in names.items()
    ]
    tags[DESCRIPTION_TAG] = _replace_sweep_list(stored.get(DESCRIPTION_TAG, ""), links)
    tags |= {LANDING_LINK_TAG: landing_link, LANDING_TIME_TAG: str(now)}
    for key, value in tags.items():
        if stored.get(key) != value:
            client.set_experiment_tag(experiment_id, key, value)
    return names


def _replace_sweep_list(description: str, links: list[str]) -> str:
    """Return `description` with as many `links` as fit. The user's text is kept."""
    before, after = "", f"\n\n{description}".rstrip()
    if match := _SWEEP_LIST.search(description):
        before, after = description[: match.start()], description[match.end() :]
    for count in range(len(links), 0, -1):
        updated = before + _SWEEP_LIST_PREFIX + " · ".join(links[:count]) + after
        if len(updated) <= MAX_EXPERIMENT_TAG_LENGTH:
            return updated
    return description
