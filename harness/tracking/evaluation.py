"""Log the result of `evaluate` to MLflow, as a run of each evaluated sweep."""

from math import isnan
from pathlib import Path

from harness.fingerprint import compute_digest
from harness.inference.evaluation import BASELINE, Evaluation
from harness.report.markdown import escape_markdown
from harness.storage.spreadsheet import to_csv
from harness.tracking.process import TrackingProcess
from harness.tracking.records import (
    DESCRIPTION_TAG,
    MAX_NAME_LENGTH,
    RUN_KEY_TAG,
    RunRecord,
    to_filter_key,
)

_MAX_DESCRIPTION_LENGTH = 7000  # leaves room for the link to the sweep


def log_evaluation(tracking: TrackingProcess, evaluation: Evaluation, index: int = 0) -> str:
    """Log the scores of model `index` of `evaluation`. The same result is logged only once.

    Returns:
        The run's URL, relative to the UI's root.

    Raises:
        TrackingError: If MLflow cannot be written to.
    """
    name, model = list(evaluation.models.items())[index]
    first, table = next(iter(evaluation.models)), evaluation.table
    prefixes = {name: "", BASELINE: "baseline/", f"{name} - {first}": "difference/"}
    metrics = {}
    for row in table[(table["column"] == "") & table["sweep"].isin(prefixes)].to_dict("records"):
        for suffix in "", "_low", "_high":
            if not isnan(score := row[f"score{suffix}"]):
                metrics[f"{prefixes[row['sweep']]}{row['metric']}{suffix}"] = [(0, score)]
    file_name, content = Path(evaluation.source).name, to_csv(table)
    params = model.spec.to_params() | {"file": file_name, "row_count": str(table["row_count"][0])}
    if index:
        params["compared_with"] = first
    description = "\n\n".join(map(escape_markdown, [*evaluation.warnings, *evaluation.notes]))
    manifest = model.results.manifest
    record = RunRecord(
        name=f"evaluate {file_name}"[:MAX_NAME_LENGTH],
        params={key: value[:500] for key, value in params.items()},
        tags={
            "sweep_id": manifest.sweep_id,
            "level": "evaluation",
            "dataset_key": to_filter_key(model.spec.dataset),
            RUN_KEY_TAG: compute_digest((params, content), 16),
            DESCRIPTION_TAG: description[:_MAX_DESCRIPTION_LENGTH],
        },
        metrics=metrics,
    )
    return tracking.call("synchronizer.log_evaluation", manifest.name, record, content.decode())
