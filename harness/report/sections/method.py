"""How the sweep ran: its method, data, hardware and versions, and the fits that failed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from textwrap import shorten

import numpy as np
import pandas as pd

from harness.analysis.cells import find_timing_machines
from harness.config.schema import DEFAULT_TIME_LIMIT_S
from harness.formatting import format_count, format_list
from harness.report.commands import build_sweep_command
from harness.report.document import (
    Alert,
    Block,
    BulletList,
    CodeBlock,
    CollapsedSection,
    Paragraph,
    Section,
    TextTable,
    capitalize_first_letter,
)
from harness.report.formats import MISSING, STATUS_LABELS, format_param_value, format_params
from harness.report.provenance import describe_machine
from harness.storage.manifest import Manifest
from harness.storage.results import CELL_KEY, CURVE_KEY, SPLIT_KEY, SweepResults

# A library's error message can contain paths of the machine that ran it.
_DIRECTORY_PREFIX = re.compile(r"(?<![\w/<])(?:[A-Za-z]:)?(?:[/\\][^\s/\\:'\"<>]+)+[/\\]")
_MAX_ERROR_LENGTH = 300
_MAX_LISTED_RATES = 6

_TIMED_SEARCH = (
    "Within {limit:g} s for each dataset, each algorithm explores tree structures, first from a "
    "portfolio and then from Optuna's proposals, on a sample of the folds or rows if the table is "
    "large. Algorithms that are clearly behind or too slow are stopped. The best structures are "
    "then fitted on all folds, at the lowest learning rate that the time allows."
)
_BUDGETED_SEARCH = (
    "On equal budgets, each algorithm tries its defaults, a portfolio of configurations, and then "
    "Optuna's proposals. A gradient booster's best tree structure is periodically refitted at a "
    "lower learning rate."
)
_SEARCH_DETAILS = (
    "Every trial uses early stopping on validation rows. manifest.json has the search spaces."
)
_GRID_SELECTION = (
    "An algorithm's score is the mean test score of the cell that each fold selects on its own "
    "validation rows. Its final cell is the best on the held-out rows, validation and test, of all "
    "folds; with one split, on the validation rows. Ties go to the lower MSE (the Brier score, in "
    "classification), then to fewer trees."
)
_FORMAT_2_GRID_SELECTION = (
    "Cells are selected on validation rows only; ties go to the lower validation MSE (the Brier "
    "score, in classification), then to fewer trees. An algorithm's score is the mean test score "
    "of each fold's own selection."
)
_TUNING_SELECTION = (
    "The final hyperparameters, and the ensemble's members and weights, are selected on the "
    "held-out rows of all folds. Each fold's score is that of a selection made without its test "
    "rows."
)
_FORMAT_2_TUNING_SELECTION = (
    "In each fold, a trial replaces the best so far if it is better on the validation rows by half "
    "a standard error; an algorithm may require more to replace its defaults. An algorithm's score "
    "is the mean test score of the folds' best trials, and its selected hyperparameters are the "
    "most typical of theirs."
)
_UNCERTAINTY = (
    "Folds share training rows, so intervals and paired tests use Nadeau and Bengio's corrected "
    "t-test. Intervals are clipped to the metric's range, and for accuracy are never narrower than "
    "Wilson's. Each interval has 95% coverage on its own; p-values have Holm's correction over all "
    "pairs of algorithms. “No significant difference” does not mean equal: few folds detect only "
    "large differences."
)


def describe_splits(manifest: Manifest, dataset: str | None = None) -> str:
    """Describe the splits of `dataset`, or of all in `manifest`: "5-fold cross-validation"."""
    if dataset is None:
        texts = {describe_splits(manifest, name) for name in manifest.datasets}
        return texts.pop() if len(texts) == 1 else "each dataset's own splits"
    splits = manifest.datasets[dataset].splits
    repeat_count = len({split.repeat for split in splits})
    fold_count = len(splits) // repeat_count
    if fold_count == 1:
        text = format_count(repeat_count, "holdout split")
    else:
        text = f"{fold_count}-fold cross-validation"
    specs = manifest.config, manifest.config["datasets"].get(dataset, {})
    if any(spec.get("cv", {}).get("time") is not None for spec in specs):
        text += " in time order"
    return f"{text}, {repeat_count} times" if repeat_count > 1 and fold_count > 1 else text


def has_time_limit(manifest: Manifest) -> bool:
    """Return whether the sweep of `manifest` tuned within a wall-clock limit, not equal budgets."""
    search = manifest.config.get("search", {})
    return bool(manifest.tuned) and not (search.get("budget_s") or search.get("trials"))


def build_hardware_alert(results: SweepResults) -> Alert | None:
    """Return a warning if the fits of `results` ran on several types of machine."""
    machine_count = results.cells.loc[results.cells["status"] == "ok", "machine"].nunique()
    if machine_count < 2:
        return None
    return Alert(
        "Times from different hardware are not comparable, so each dataset's times come from the "
        "type that ran most of its fits. A cell that never ran there has no time, and is excluded "
        "from comparisons by time. Scores use every fit.",
        f"This sweep ran on {machine_count} types of machine.",
    )


def build_failure_section(cells: pd.DataFrame) -> Section | None:
    """Return the failed rows of `cells`, grouped by their cause, if there are any."""
    failed = cells[cells["status"] != "ok"]
    if failed.empty:
        return None
    failed = failed.assign(error=failed["error"].fillna("").map(_shorten_error))
    groups = failed.groupby(["dataset", "algorithm", "status", "error"], sort=False)
    rows = []
    for (dataset, algorithm, status, error), group in groups:
        rates = map(format_param_value, group["learning_rate"].dropna().unique())
        rows.append(
            [
                dataset,
                algorithm,
                format_list(rates, _MAX_LISTED_RATES) or MISSING,
                f"{len(group.drop_duplicates(CURVE_KEY + SPLIT_KEY)):,}",
                f"{len(group.drop_duplicates(CELL_KEY)):,}",
                STATUS_LABELS[status],
                error or MISSING,
            ]
        )
    header = ["Dataset", "Algorithm", "learning_rate", "Fits", "Cells", "Status", "Message"]
    advice = Paragraph("The same command retries only these fits. cells.csv has the full messages.")
    return Section("Failed fits", [advice, TextTable(header, rows, "lllrrll")], "failed")


def _shorten_error(message: str) -> str:
    return shorten(_DIRECTORY_PREFIX.sub("", message), _MAX_ERROR_LENGTH, placeholder=" …")


def build_method_section(results: SweepResults) -> Section:
    """Return the method, the algorithms, the data and the provenance of `results`."""
    manifest = results.manifest
    sections = [
        CollapsedSection("Method", [BulletList(list(_describe_method(manifest)))]),
        CollapsedSection("Algorithms and their differences", [_build_algorithm_table(manifest)]),
        CollapsedSection("Data", list(_describe_datasets(manifest))),
        CollapsedSection("Provenance", list(_describe_provenance(results))),
    ]
    return Section("Method and provenance", sections, "method")


def _describe_method(manifest: Manifest) -> Iterator[Paragraph]:
    config, records = manifest.config, manifest.datasets.values()
    if manifest.is_tuning:
        search = _BUDGETED_SEARCH
        if has_time_limit(manifest):
            limit = config["search"].get("time_limit_s") or DEFAULT_TIME_LIMIT_S
            search = _TIMED_SEARCH.format(limit=limit)
        yield Paragraph(f"{search} {_SEARCH_DETAILS}", "Search.")
    else:
        yield Paragraph(" ".join(_describe_grid(manifest)), "Grid.")

    splits = capitalize_first_letter(describe_splits(manifest))
    splits += f" with seed {config['seed']}, the same for all algorithms."
    if (group := config["cv"].get("group")) is not None:
        splits += f" Rows with the same {group} are never split."
    splits += " Imputation, encodings, features and bins are learned from training rows only."
    yield Paragraph(splits, "Splits.")

    if not any(split.n_valid for record in records for split in record.splits):
        yield Paragraph("Skipped, because there are no validation rows.", "Model selection.")
    elif not manifest.is_tuning:
        selection = _GRID_SELECTION if manifest.format_version >= 3 else _FORMAT_2_GRID_SELECTION
        yield Paragraph(selection, "Model selection.")
    else:
        selection = _TUNING_SELECTION if manifest.tuned else _FORMAT_2_TUNING_SELECTION
        yield Paragraph(selection, "Model selection.")

    has_folds = any(len(record.splits) > 1 for record in records)
    yield Paragraph(_UNCERTAINTY if has_folds else "One split gives no intervals.", "Uncertainty.")
    yield Paragraph(
        f"Training time is the wall time on {format_count(config['threads'], 'thread')} for "
        "binning and fitting, without imports, compilation or scoring, as a mean over folds. On "
        "the first split, prediction is timed on a batch of 1,000 rows, and the model size is that "
        "of its pickle.",
        "Time.",
    )


def _describe_grid(manifest: Manifest) -> Iterator[str]:
    config, records = manifest.config, manifest.algorithms.values()
    names_by_axis = defaultdict(list)
    for name, record in manifest.algorithms.items():
        for axis, values in record.axes.items():
            names_by_axis[f"{axis} {format_list(map(format_param_value, values))}"].append(name)
    axes = [
        axis if len(names) == len(records) else f"{axis} (for {format_list(names)})"
        for axis, names in names_by_axis.items()
    ]
    if axes:
        yield f"A cell is one algorithm at one combination of: {'; '.join(axes)}."
    else:
        yield "Each algorithm has one cell."
    if config["profile"] == "defaults":
        yield "Other hyperparameters have each library's defaults, so the models differ."
    elif sum(record.family == "gradient_boosting" for record in records) > 1:
        yield (
            "The gradient boosters get the same depth, L2 penalty, bins and minimum leaf size, as "
            "far as their libraries allow."
        )
    if any(record.uses_early_stopping for record in records):
        yield (
            "With n_estimators=auto, each fit uses early stopping on its validation loss, up to "
            f"{config['max_trees']:,} trees, and its best round is the cell."
        )


def _build_algorithm_table(manifest: Manifest) -> TextTable:
    rows = []
    for name, record in manifest.algorithms.items():
        notes = list(record.notes)
        if params := manifest.config.get("algorithms", {}).get(name, {}).get("params"):
            notes.append(f"Given {format_params(params)}.")
        library = f"{record.library} {manifest.versions.get(record.library, '')}".strip()
        not_applied = ", ".join(record.not_applied) or "none"
        rows.append([name, library, not_applied, " ".join(notes) or "none"])
    return TextTable(["Algorithm", "Library", "Hyperparameters not applied", "Notes"], rows, "llll")


def _describe_datasets(manifest: Manifest) -> Iterator[Block]:
    header = ["Dataset", "Target", "Rows", "Features", "Train / validation / test", "Fingerprint"]
    rows, notes = [], []
    for name, record in manifest.datasets.items():
        mean_sizes = np.mean([(s.n_train, s.n_valid, s.n_test) for s in record.splits], axis=0)
        rows.append(
            [
                name,
                record.target,
                f"{record.n_rows:,}",
                f"{len(record.features):,}",
                " / ".join(f"{size:,.0f}" for size in mean_sizes),
                record.fingerprint[:12],
            ]
        )
        if messages := [event.message for event in record.events if event.kind != "warning"]:
            notes.append(Paragraph(" ".join(messages), f"{name}:"))
    yield TextTable(header, rows, "llrrrl")
    if notes:
        yield BulletList(notes)


def _describe_provenance(results: SweepResults) -> Iterator[Block]:
    manifest, timing_machines = results.manifest, find_timing_machines(results.cells)
    items = []
    for machine_id, machine in manifest.hardware.items():
        text = f"{describe_machine(machine)}."
        if len(manifest.hardware) > 1:
            names = [name for name in manifest.datasets if timing_machines.get(name) == machine_id]
            text += f" Times shown for {format_list(names) or 'no dataset'}."
        items.append(Paragraph(text, "Hardware:"))
    versions = ", ".join(f"{package} {version}" for package, version in manifest.versions.items())
    yield BulletList([*items, Paragraph(f"{versions}.", "Versions:")])
    if manifest.arguments:
        yield Paragraph("The sweep's command:")
        yield build_sweep_command(manifest, {})
    yield Paragraph("To refit it from its directory, DIR, and check every score:")
    yield CodeBlock("python -m harness reproduce DIR", "sh")
