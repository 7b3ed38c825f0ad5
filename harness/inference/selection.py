"""Resolve the keys of `predict` and `export` to a dataset and a model of a sweep."""

from dataclasses import dataclass
from math import isnan
from typing import Any

from harness.analysis.cells import Cell, select_best_cell
from harness.analysis.leaderboard import Leaderboard, build_leaderboards
from harness.analysis.selection import recommend_model
from harness.analysis.threshold import summarize_threshold
from harness.errors import InputError, Overrides, build_unknown_name_error
from harness.formatting import format_list, format_override
from harness.models.output_transform import DecisionRule
from harness.records import N_ESTIMATORS, HyperparameterConfig
from harness.report.formats import format_param_key, format_param_value
from harness.storage.manifest import ENSEMBLE, ModelSelection, SelectedModel, is_same_model
from harness.storage.results import SweepResults

_MAX_LISTED_VALUES = 30


@dataclass(frozen=True)
class ModelSpec:
    """A model to fit on all rows of a dataset.

    Attributes:
        dataset: The dataset's name.
        members: The weighted configurations.
        selection: The decision rule that the sweep selected for these members, if any.
        leaderboard_name: The algorithm, or "ensemble", if the members are its leaderboard row.
            The sweep then has their held-out predictions.
    """

    dataset: str
    members: tuple[SelectedModel, ...]
    selection: ModelSelection | None = None
    leaderboard_name: str | None = None

    def to_params(self) -> dict[str, str]:
        """Return the dataset, the algorithm and its hyperparameters as text, by key."""
        if len(self.members) > 1:
            members = (f"{member.algorithm}:{member.weight:.2g}" for member in self.members)
            return {"dataset": self.dataset, "algorithm": ENSEMBLE, "members": ",".join(members)}
        (member,) = self.members
        params = {"dataset": self.dataset, "algorithm": member.algorithm}
        for name, value in member.to_hyperparameters().values.items():
            params[format_param_key(name)] = format_param_value(value)
        return params | {N_ESTIMATORS: str(member.n_estimators)}

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.to_params().items())


def list_selection_keys(results: SweepResults) -> list[str]:
    """Return the keys that select a cell of `results`."""
    rows = results.cells.drop_duplicates(["algorithm", "params"]).to_dict("records")
    axes = (axis for row in rows for axis in HyperparameterConfig.from_columns(row).values)
    return list(dict.fromkeys(["dataset", "algorithm", N_ESTIMATORS, *axes]))


def resolve_datasets(results: SweepResults, keys: Overrides) -> list[str]:
    """Return the dataset of `results` that `keys` name, or else all of them."""
    names = list(results.manifest.datasets)
    if "dataset" not in keys:
        return names
    if (name := str(keys["dataset"])) not in names:
        raise build_unknown_name_error("dataset in this sweep:", name, names)
    return [name]


def resolve_model(results: SweepResults, keys: Overrides) -> ModelSpec:
    """Return the recommended model, or the one that `keys` select.

    Args:
        results: A finished sweep.
        keys: Values for any of `list_selection_keys`; other keys are ignored. Where several
            cells match, the one with the best validation score is selected.

    Raises:
        InputError: If no finished cell matches, or the dataset or the cell is ambiguous.
    """
    dataset, *others = resolve_datasets(results, keys)
    if others:
        choices = " or ".join(format_override("dataset", name) for name in [dataset, *others])
        raise InputError(f"This sweep has several datasets. Add {choices} to choose one.")
    cell_keys = set(list_selection_keys(results)) - {"dataset"}
    filters = {key: value for key, value in keys.items() if key in cell_keys}
    stored, tuned = (
        results.manifest.selections.get(dataset),
        results.manifest.tuned.get(dataset, {}),
    )
    algorithm = str(filters.pop("algorithm")) if "algorithm" in filters else None
    if stored and algorithm is None and not filters:
        members = stored.members
        name = next((key for key in tuned if tuned[key].members == members), members[0].algorithm)
    elif algorithm in tuned and not filters:
        name, members = str(algorithm), tuned[str(algorithm)].members
    else:
        if algorithm is not None and tuned and algorithm not in tuned:
            raise build_unknown_name_error("algorithm in this sweep:", algorithm, tuned)
        if algorithm is not None and algorithm in tuned and len(tuned[algorithm].members) > 1:
            raise InputError(f"algorithm={algorithm} has fixed members. Remove {min(filters)}.")
        board = next(board for board in build_leaderboards(results) if board.dataset == dataset)
        cell = _select_cell(board, algorithm, filters)
        members = cell.members
        is_entry = board.has_model_selection and any(entry.cell is cell for entry in board.entries)
        name = cell.algorithm if is_entry else ""
    selection = stored if stored and is_same_model(stored.members, members) else None
    if selection is None and len(members) > 1:
        selection = _derive_selection(results, dataset, name, members)
    return ModelSpec(dataset, members, selection, name or None)


def _derive_selection(
    results: SweepResults, dataset: str, name: str, members: tuple[SelectedModel, ...]
) -> ModelSelection:
    """Take the threshold of the ensemble `name` from its stored validation predictions."""
    scoring, threshold = results.manifest.datasets[dataset].scoring, None
    if summary := summarize_threshold(results, dataset, name):
        threshold = summary.value
    if scoring and scoring.selects_threshold:
        return ModelSelection(members, DecisionRule(1.0, threshold, scoring.positive), threshold)
    return ModelSelection(members, auto_threshold=threshold)


def _select_cell(board: Leaderboard, algorithm: object, filters: Overrides) -> Cell:
    cells, entries = board.cells, board.entries
    if algorithm is not None:
        cells = [cell for cell in cells if cell.algorithm == str(algorithm)]
        entries = [entry for entry in entries if entry.algorithm == str(algorithm)]
        if not cells:
            raise build_unknown_name_error(
                "algorithm in this sweep:", str(algorithm), (c.algorithm for c in board.cells)
            )
    if not board.has_model_selection:
        return _require_single_cell(board, _filter_cells(cells, filters))
    recommended = recommend_model(board)
    entry = next((e for e in entries if recommended and e.cell is recommended.cell), entries[0])
    if entry.cell is None or not entry.is_scored:
        raise InputError(f"{entry.algorithm} has no finished cell on {board.dataset}.")
    if not filters:
        return entry.cell
    cells = [cell for cell in cells if cell.algorithm == entry.algorithm]
    return _require_finished(select_best_cell(_filter_cells(cells, filters), board.metric), board)


def _get_axis_values(cell: Cell) -> dict[str, Any]:
    return cell.hyperparameters.values | {N_ESTIMATORS: cell.n_estimators}


def _filter_cells(cells: list[Cell], filters: Overrides) -> list[Cell]:
    for axis, requested in filters.items():
        algorithms = format_list(dict.fromkeys(cell.algorithm for cell in cells))
        values = {cell: axes[axis] for cell in cells if axis in (axes := _get_axis_values(cell))}
        if not values:
            raise InputError(
                f"{axis} is not an axis of {algorithms}. Remove it, or set another algorithm=NAME."
            )
        cells = [cell for cell, value in values.items() if value == requested]
        if not cells:  # accept the rounded value that the report prints
            cells = [
                c for c, value in values.items() if format_param_value(value) == str(requested)
            ]
        if not cells:
            choices = dict.fromkeys(map(format_param_value, values.values()))
            raise InputError(
                f"No cell of {algorithms} has {axis}={format_param_value(requested)}. "
                f"The choices are {format_list(choices, _MAX_LISTED_VALUES)}."
            )
    return cells


def _require_single_cell(board: Leaderboard, cells: list[Cell]) -> Cell:
    if len(cells) > 1:
        keys = {"algorithm": cells[0].algorithm} | _get_axis_values(cells[0])
        example = " ".join(format_override(key, value) for key, value in keys.items())
        raise InputError(
            f"{board.dataset} had no validation rows, so no model is recommended. Name one "
            f"cell, as in {example}, or sweep with cv.valid_size above 0."
        )
    return _require_finished(cells[0], board)


def _require_finished(cell: Cell, board: Leaderboard) -> Cell:
    if cell.status != "ok" or isnan(cell.mean.test_mse):
        raise InputError(f"That cell of {cell.algorithm} did not finish on {board.dataset}.")
    return cell
