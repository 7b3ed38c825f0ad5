"""Runs, saved views and sweeps as plain data, which the parent sends to the tracking process."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from msgspec import Struct

from harness.fingerprint import compute_digest

# Identifies a cell, trial or curve within a sweep.
RUN_KEY_TAG = "place_id"
# Marks the recommended model's runs, and each fold's selected trials.
SELECTION_TAG = "selected"
DESCRIPTION_TAG = "mlflow.note.content"
COLOR_TAG = "mlflow.runColor"
# Experiment tags: the link that `ui` prints, and the time at which it was set.
LANDING_LINK_TAG, LANDING_TIME_TAG = "landing_link", "landing_time"
# In ascending order, this metric puts the recommended model first.
ORDER_METRIC = "pick_order"
# Without this query parameter, the UI opens its GenAI pages.
WORKFLOW_QUERY = "workflowType=machine_learning"
# The lengths that every MLflow 3 server accepts.
MAX_NAME_LENGTH, MAX_RUN_TAG_LENGTH, MAX_EXPERIMENT_TAG_LENGTH = 200, 8000, 5000


class RunRecord(Struct, frozen=True, kw_only=True):
    """The contents of an MLflow run.

    Attributes:
        status: FINISHED or FAILED.
        duration_s: The duration that the UI shows.
        metrics: Each metric's (step, value) points, by ascending step.
        is_cumulative: Whether `metrics` are appended to the stored run, which is not replaced.
    """

    name: str
    status: str = "FINISHED"
    duration_s: float = 0
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, list[tuple[int, float]]] = {}
    is_cumulative: bool = False

    @property
    def key(self) -> str:
        return self.tags[RUN_KEY_TAG]

    @property
    def order(self) -> float:
        """The value of `ORDER_METRIC`, or the largest float if the run has none."""
        return self.metrics.get(ORDER_METRIC, [(0, sys.float_info.max)])[0][1]


class View(Struct, frozen=True):
    """A saved view of the UI. Its format is undocumented, so browser tests cover it.

    Attributes:
        key: Identifies the view in links and in its experiment tag.
        mode: TABLE or CHART.
        state: The UI's filter, sort order, columns and charts.
    """

    key: str
    name: str
    mode: str
    state: dict[str, Any]

    @property
    def tag_name(self) -> str:
        return f"mlflow.sharedViewState.{self.key}"

    def format_url(self, experiment_id: str) -> str:
        """Return the view's URL, relative to the UI's root."""
        query = f"viewStateShareKey={self.key}&compareRunsMode={self.mode}"
        return f"#/experiments/{experiment_id}/runs?{query}&{WORKFLOW_QUERY}"

    def to_tag_value(self, created_ms: int) -> str:
        """Return the experiment tag's value. Its digest reveals later edits by a user."""
        state = json.dumps(self.state, separators=(",", ":"))
        value = {"name": self.name, "createdAt": created_ms, "state": state}
        return json.dumps(value | {"digest": compute_digest((self.name, state), 8)})

    def should_replace(self, stored: str | None) -> bool:
        """Return True if the `stored` tag is absent, or outdated and not edited by a user."""
        if stored is None:
            return True
        value = json.loads(stored)
        digest = compute_digest((value.get("name"), value.get("state")), 8)
        return value.get("digest") == digest != json.loads(self.to_tag_value(0))["digest"]


class SweepRecord(Struct, frozen=True, kw_only=True):
    """What is known of a sweep while it runs.

    Attributes:
        experiment: The experiment's name.
        summary: The summary run, without results.
        views: The saved views, starting with the table of all runs.
    """

    experiment: str
    sweep_id: str
    summary: RunRecord
    views: list[View]


class Selection(Struct, frozen=True):
    """How a run is marked once the sweep's selection is known.

    Attributes:
        name: The run's generated name, without a mark.
        label: The value of `SELECTION_TAG`; empty if the run is not selected.
        order: The value of `ORDER_METRIC`.
    """

    name: str
    label: str
    order: float


class SweepOutcome(Struct, frozen=True, kw_only=True):
    """What is added to a sweep's runs when it ends.

    Attributes:
        selections: An entry for each run of the final results, by key.
        descriptions: Versions of the summary's description, from the longest to the shortest.
        files: Each artifact's local path, and its directory in the summary run.
    """

    selections: dict[str, Selection]
    descriptions: list[str]
    files: dict[Path, str]


def format_run_url(experiment_id: str, run_id: str, artifact: str = "") -> str:
    """Return the URL of a run, or of its `artifact`, relative to the UI's root."""
    path = f"/artifacts/{artifact}" if artifact else ""
    return f"#/experiments/{experiment_id}/runs/{run_id}{path}?{WORKFLOW_QUERY}"


def to_filter_key(name: str) -> str:
    """Return an identifier for a user's `name` that is safe in an MLflow search filter."""
    safe_name = re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[:40]
    return safe_name if safe_name == name else f"{safe_name}-{compute_digest(name, 6)}"
