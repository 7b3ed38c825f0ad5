"""Score saved models on labelled rows, with bootstrap intervals and paired differences."""

import os
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import isqrt, sqrt
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import pandas as pd

from harness.analysis.segments import (
    SCORE_TABLE_COLUMNS,
    PredictedRows,
    compute_wilson_interval,
    split_by_level,
    split_by_value,
)
from harness.analysis.statistics import ALPHA
from harness.config.schema import DataSpec
from harness.data.columns.inference import ColumnInterpreter
from harness.data.columns.roles import read_groups, read_times, read_weights
from harness.data.columns.schema import CategoryReader, CellError, DateReader
from harness.data.dataset import hash_rows
from harness.data.messages import format_append_override, format_values, quote_value
from harness.data.new_rows import InputRows, NewRows
from harness.data.table import MAX_NUMBERED_CLASSES, Table
from harness.errors import InputError
from harness.formatting import format_count
from harness.inference.selection import ModelSpec
from harness.records import Texts
from harness.storage.manifest import DatasetRecord
from harness.storage.results import SweepResults
from harness.training.metrics import Scoring
from harness.training.scoring import WeightedTargets, list_baseline_constants

if TYPE_CHECKING:
    from harness.inference.model_store import LoadedModel

BASELINE = "baseline"

_MAX_SEGMENTS = 100  # for each column
# The number of bootstrap resamples is this row budget over the row count, within these bounds.
_RESAMPLED_ROWS, _MIN_RESAMPLES, _MAX_RESAMPLES = 10_000_000, 300, 1000
_MIN_UNITS = 10  # fewer groups or periods than this cannot be resampled


@dataclass(frozen=True)
class EvaluatedModel:
    """The `loaded` model that `spec` selects in the sweep `results`."""

    results: SweepResults
    spec: ModelSpec
    loaded: LoadedModel

    @property
    def record(self) -> DatasetRecord:
        return self.results.manifest.datasets[self.spec.dataset]

    @property
    def data_config(self) -> dict[str, Any]:
        """The sweep's `data` keys for this dataset."""
        return self.results.manifest.config["datasets"][self.spec.dataset]

    def get_cv_column(self, key: str) -> str | int | None:
        """Return the column that `cv.group` or `cv.time` names, for `key` "group" or "time"."""
        column = self.data_config.get("cv", {}).get(key)
        return self.results.manifest.config["cv"].get(key) if column is None else column


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_models`.

    Attributes:
        models: The models, by their name in the table's `sweep` column.
        scoring: The first model's scoring, which applies to all.
        table: `sweep` and `SCORE_TABLE_COLUMNS`. The rows for the whole file come first, with an
            empty `column`. `sweep` is a model's name, "baseline", or "B - A" for a difference.
        source: The file's path, or a word for rows in memory.
        notes: How the rows were read and scored.
        warnings: Why the scores may be too good.
    """

    models: dict[str, EvaluatedModel]
    scoring: Scoring
    table: pd.DataFrame
    source: str
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def evaluate_models(
    models: Sequence[EvaluatedModel],
    rows: InputRows,
    *,
    by: Any = (),
    threshold: object = None,
    accept: Collection[str] = (),
    data: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Score `models` on the same labelled `rows`, and compare each later model with the first.

    Args:
        models: Models of one target. The first one sets the metric, the weights and the baseline.
        rows: A table or a file's path, with the features and the target.
        by: The names of the columns whose values define segments.
        threshold: As in `Predictor.predict`.
        accept: As in `Predictor.predict`.
        data: As in `Predictor.predict`.

    Raises:
        InputError: If the models have different targets, or a column is absent or unreadable.
    """
    first, named = models[0], _name_models(models)
    predictor = first.loaded.predictor
    for model in models[1:]:
        _check_comparable(first, model)
    rules = [model.loaded.predictor.resolve_decision_rule(threshold) for model in models]
    scoring = first.record.scoring or Scoring(first.record.task, first.record.metric)
    if scoring.positive is None and len(predictor.classes) == 2:  # format 1 did not store it
        scoring = msgspec.structs.replace(scoring, positive=predictor.decision_rule.positive)
    all_rows = [_read_rows(model, models, rows, accept, data) for model in models]
    table = all_rows[0].table
    if any(len(each.X) != table.row_count for each in all_rows):
        raise InputError("The sweeps read different row counts. Add data.header=true or false.")
    notes = [*table.notes, *(note for each in all_rows for note in each.notes)]
    if len(predictor.classes) == 2 and scoring.positive is not None:
        notes.append(f"The positive class is {quote_value(predictor.classes[scoring.positive])}.")
    labels = _LabelReader(first, table, data or {}, notes)
    targets = WeightedTargets(labels.y, labels.read_weights())

    predictions, overlap_warnings = {}, []
    for (name, model), new_rows, rule in zip(named.items(), all_rows, rules, strict=True):
        own = model.loaded.predictor
        output, y, classes = (
            own.compute_output(new_rows.X, new_rows.texts)[labels.rows],
            labels.y,
            None,
        )
        if own.classes:  # the sweeps may order their classes differently
            order = np.array([model.record.classes.index(c) for c in first.record.classes])
            y, classes = order[y], order.argsort()[rule.predict_classes(output)]
            output = output[:, order]
        predictions[name] = PredictedRows(scoring, targets, output, classes)
        if rule.threshold is not None:
            notes.append(f"{name} predicts at threshold={rule.threshold:g}.")
        hashes = hash_labeled_rows(new_rows.X[labels.rows], y, new_rows.texts)
        overlap_warnings += _describe_overlap(name, model, hashes, predictions[name])

    segments = {column: labels.read_segments(column) for column in _to_list(by)}
    baseline = _build_baseline(first, predictions[next(iter(named))], notes)
    scores = _build_table(predictions, baseline, segments, labels.read_units())
    sweep_warnings = [warning for model in models for warning in model.record.warnings]
    return Evaluation(
        named,
        scoring,
        scores,
        str(rows) if isinstance(rows, str | os.PathLike) else "table",
        list(dict.fromkeys(notes)),
        list(dict.fromkeys([*overlap_warnings, *sweep_warnings])),
    )


def hash_labeled_rows(X: np.ndarray, y: np.ndarray, texts: Texts) -> np.ndarray:
    """Return a 64-bit hash of each row's features `X` and target `y`.

    A column in `texts` holds indexes that differ between tables, so its text is hashed.
    """
    columns = np.ascontiguousarray(np.vstack([X.T, y]) + 0.0)  # -0.0 becomes 0.0
    for index, values in texts.items():
        digests = np.array([*(zlib.crc32(text.encode()) for text in values), np.nan])
        columns[index] = digests[np.nan_to_num(columns[index], nan=-1).astype(int)]
    columns[np.isnan(columns)] = np.nan  # one bit pattern
    return hash_rows(columns)


def _name_models(models: Sequence[EvaluatedModel]) -> dict[str, EvaluatedModel]:
    """Name each model by its directory's name, or by its path if those are not distinct."""
    names = [model.results.directory.resolve().name for model in models]
    if len({*names, BASELINE}) <= len(names):
        names = [str(model.results.directory.resolve()) for model in models]
    if len(set(names)) < len(names):
        raise InputError("A sweep's directory is given twice. Give each one once.")
    return dict(zip(names, models, strict=True))


def _check_comparable(first: EvaluatedModel, other: EvaluatedModel) -> None:
    def describe_target(model: EvaluatedModel) -> str:
        classes = sorted(model.record.classes)
        kind = f"with the classes {format_values(classes)}" if classes else "as a quantity"
        return f"{model.results.directory} predicts {quote_value(model.record.target)} {kind}"

    if len({(m.record.target, frozenset(m.record.classes)) for m in (first, other)}) > 1:
        raise InputError(
            f"The sweeps cannot be compared: {describe_target(first)}, and "
            f"{describe_target(other)}. Evaluate them one at a time."
        )


def _read_rows(
    model: EvaluatedModel,
    models: Sequence[EvaluatedModel],
    rows: InputRows,
    accept: Collection[str],
    data: Mapping[str, Any] | None,
) -> NewRows:
    """Read `rows` for `model`. `accept` may also name features that only other `models` have."""
    foreign = {name for other in models for name in other.record.features}
    foreign -= set(model.record.features)
    accepted = [name for name in _to_list(accept) if name not in foreign]
    return model.loaded.predictor.read_rows(rows, accepted, data)


def _to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if pd.api.types.is_list_like(value) else [value]


class _LabelReader:
    """Reads the columns of `table` other than the features, for the rows that have a target.

    Attributes:
        rows: The indexes in `table` of those rows.
        y: Their values, or their class indexes in the order of `model`.
    """

    def __init__(
        self, model: EvaluatedModel, table: Table, data: Mapping[str, Any], notes: list[str]
    ) -> None:
        self._model, self._notes = model, notes
        keys = ("decimal", "date_order", "missing", "not_missing")
        options = {key: model.data_config[key] for key in keys if model.data_config.get(key)}
        options |= {key: data[key] for key in keys if key in data}
        self._columns = ColumnInterpreter(table, msgspec.convert(options, DataSpec, strict=False))
        self._columns.missing = self._columns.missing.add_tokens(model.data_config["missing"])
        values = self._read_target()
        is_labeled = ~np.isnan(values)
        target = quote_value(model.record.target)
        if not is_labeled.any():
            raise InputError(f"No row has a value in the target column {target}.")
        if unlabeled_count := int((~is_labeled).sum()):
            notes.append(f"Left out {format_count(unlabeled_count, 'row')} without a {target}.")
        self.rows = np.flatnonzero(is_labeled)
        self.y = values[is_labeled].astype(np.intp if model.record.classes else float)
        self._columns.table = table.filter_rows(is_labeled)

    def read_weights(self) -> np.ndarray | None:
        """Return the sweep's `data.weight` column, if it has one and the table has it too."""
        if (column := self._model.data_config.get("weight")) is None:
            return None
        if (index := self._find_column(column)) is None:
            self._notes.append(
                f"The scores are unweighted: there is no column {quote_value(column)}."
            )
            return None
        self._notes.append(f"The scores are weighted by {quote_value(column)}.")
        return read_weights(self._columns, index)

    def read_units(self) -> np.ndarray:
        """Return the unit in which each row is resampled: its group, its period, or itself."""
        row_count, names = len(self.y), self._columns.table.names
        if (index := self._find_column(self._model.get_cv_column("group"))) is not None:
            units, kind = read_groups(self._columns, index), "groups"
            units = np.where(units < 0, units.max() + 1 + np.arange(row_count), units)
        elif (index := self._find_column(self._model.get_cv_column("time"))) is not None:
            times, kind = read_times(self._columns, index), "periods"
            units = np.sort(times).searchsorted(times) * isqrt(row_count) // row_count
        else:
            return np.arange(row_count)
        units = pd.factorize(units)[0]
        description = f"{units.max() + 1:,} {kind} of {quote_value(names[index])}"
        if units.max() + 1 < _MIN_UNITS:
            self._notes.append(
                f"The intervals treat rows as independent: there are only {description}."
            )
            return np.arange(row_count)
        self._notes.append(f"The intervals resample the {description}.")
        return units

    def read_segments(self, column: str | int) -> dict[str, np.ndarray]:
        """Return the row indexes of each segment of `column`, by its label."""
        columns = self._columns
        index = columns.table.find_column(column, "by")
        cells = columns.get_raw_cells(index)
        is_category = columns.table.names[index] in self._model.record.categories
        if not is_category and len(cells.labels.distinct) > MAX_NUMBERED_CLASSES:
            try:
                parsed = columns.read_numeric(index, columns.get_cells(index))
            except InputError:  # a mixture of numbers and text
                parsed = None
            if parsed:
                is_date = isinstance(parsed.reader, DateReader)
                return split_by_value(parsed.values, is_date, MAX_NUMBERED_CLASSES)
        reader = CategoryReader.fit(cells.labels, is_literal=False)
        codes = cells.labels.expand_to_rows(reader.encode_labels(cells.labels))
        return split_by_level(codes, reader.levels, _MAX_SEGMENTS)

    def _find_column(self, column: str | int | None) -> int | None:
        """Return the index of the training table's `column`; None if the table lacks it."""
        table, origin = self._columns.table, self._model.loaded.predictor.schema.origin
        if column is None:
            return None
        name = str(column)
        if name not in origin.names and name.isdecimal() and int(name) < len(origin.names):
            name = origin.names[int(name)]
        if matches := table.find_matches(name):
            return table.find_column(name, "the sweep's config") if matches[1:] else matches[0]
        is_positional = not origin.count_names(table.header) and len(table.header) == len(
            origin.names
        )
        return origin.names.index(name) if is_positional and name in origin.names else None

    def _read_target(self) -> np.ndarray:
        """Return each row's value or class index; NaN where it is missing."""
        columns, record = self._columns, self._model.record
        table, name = columns.table, quote_value(record.target)
        if (index := self._find_column(record.target)) is None:
            raise InputError(
                f"The rows lack the target column {name}. They have {format_values(table.names)}. "
                "To predict rows without labels, use `predict`."
            )
        if record.classes:
            try:
                values = CategoryReader(record.classes, {}).read(columns.get_raw_cells(index))
            except CellError as error:
                raise InputError(
                    f"Cannot read the target {name}: {error}. {error.advice}."
                ) from error
            is_invalid = values == len(record.classes)
            expected = f"one of the model's classes, {format_values(record.classes)}"
        else:
            cells, expected = columns.get_cells(index), "a finite number"
            if parsed := columns.read_numeric(index, cells, allow_bounds=False):
                values = parsed.values
            else:  # the column holds labels
                values = np.where(cells.numeric_tokens.rows >= 0, np.inf, np.nan)
            is_invalid = np.isinf(values)
        if is_invalid.any():
            row = int(is_invalid.argmax())
            token = str(table.get_raw_column(index)[row].as_py()).strip()
            raise InputError(
                f"On {table.describe_row(row)}, the target {name} is {quote_value(token)}; "
                f"expected {expected}. Correct it, or add "
                f"{format_append_override(columns.spec, 'missing', token)} to leave such rows out."
            )
        return values


def _describe_overlap(
    name: str, model: EvaluatedModel, hashes: np.ndarray, predicted: PredictedRows
) -> list[str]:
    """Return a warning if more rows equal a training row than its own duplicates would explain."""
    training = np.frombuffer(model.loaded.saved.row_hashes, "<u8")
    if not len(training):
        return []
    is_seen = np.isin(hashes, training)
    # The share of training rows that have a duplicate estimates the chance of a match.
    chance = 1 - (np.unique_counts(training).counts == 1).sum() / len(training)
    expected = chance * len(hashes)
    margin = 3 * sqrt(expected * (1 - chance) * (1 + len(hashes) / len(training)))
    if (count := int(is_seen.sum())) <= expected + margin and not (is_seen.all() and chance < 0.99):
        return []
    message = (
        f"{count:,} of the {format_count(len(hashes), 'row')} are training rows of {name}, or "
        "identical to one, so its scores are too good."
    )
    if count < len(hashes):
        metric = predicted.scoring.metric
        (score,) = predicted.take(np.flatnonzero(~is_seen)).compute_scores([metric.name])
        message += f" On the other {len(hashes) - count:,}, its {metric.label} is {score:.4g}."
    return [message]


def _build_baseline(
    model: EvaluatedModel, predicted: PredictedRows, notes: list[str]
) -> dict[str, PredictedRows]:
    """Return, for each metric of the sweep, the constant prediction that was best in training."""
    scoring, classes, stored = predicted.scoring, model.record.classes, model.results.predictions
    if len(stored):
        stored = stored[stored["dataset"] == model.spec.dataset].drop_duplicates("row")
    if len(stored):
        y = stored["y"].astype(str if classes else float)
        weight = stored["weight"].to_numpy() if "weight" in stored else None
        train = WeightedTargets(
            pd.Index(classes).get_indexer(y) if classes else y.to_numpy(),
            None if weight is None or np.isnan(weight).any() else weight,
        )
    if not len(stored) or (classes and train.y.min() < 0):
        train = predicted.targets
        notes.append("The baseline is fitted on these rows: the sweep stored no targets.")

    def repeat_constant(constant: np.ndarray, targets: WeightedTargets) -> PredictedRows:
        output = np.broadcast_to(constant, (len(targets.y), *constant.shape))
        labels = np.full(len(output), constant.argmax()) if classes else None
        return PredictedRows(scoring, targets, output, labels)

    constants = list_baseline_constants(scoring, train, len(classes))
    metrics = {scoring.name: scoring.metric} | scoring.recorded
    scores = np.array([repeat_constant(c, train).compute_scores(list(metrics)) for c in constants])
    baseline = {}
    for metric, column in zip(metrics.values(), scores.T, strict=True):
        best = int(np.argmin([metric.to_loss(score) for score in column]))
        baseline[metric.name] = repeat_constant(constants[best], predicted.targets)
    return baseline


def _build_table(
    predictions: dict[str, PredictedRows],
    baseline: dict[str, PredictedRows],
    segments: Mapping[Any, dict[str, np.ndarray]],
    units: np.ndarray,
) -> pd.DataFrame:
    first = next(iter(predictions.values()))
    names, segment_names = list(baseline), [first.scoring.name]
    if first.classes is None:
        segment_names.append("rmse")
    else:
        binary_names = ["recall", "precision"] if first.positive is not None else []
        names += [*binary_names, "calibration_error"]
        segment_names += binary_names
    count = int(np.clip(_RESAMPLED_ROWS // len(units), _MIN_RESAMPLES, _MAX_RESAMPLES))
    rows = [
        (sweep, "", "", len(units), *scores)
        for sweep, *scores in _bootstrap(predictions, baseline, names, units, count)
    ]
    for column, indexes_by_label in segments.items():
        resample_count = max(count // len(indexes_by_label), _MIN_RESAMPLES)
        for label, indexes in indexes_by_label.items():
            subsets = {name: predicted.take(indexes) for name, predicted in predictions.items()}
            estimates = _bootstrap(
                subsets, {}, list(dict.fromkeys(segment_names)), units[indexes], resample_count
            )
            rows += [(sweep, str(column), label, len(indexes), *s) for sweep, *s in estimates]
    return pd.DataFrame(rows, columns=["sweep", *SCORE_TABLE_COLUMNS])


def _bootstrap(
    predictions: dict[str, PredictedRows],
    baseline: dict[str, PredictedRows],
    names: list[str],
    units: np.ndarray,
    resample_count: int,
) -> Iterator[tuple[str, str, float, float, float]]:
    """Yield (sweep, metric, score, low, high) of the models, the baseline and the differences.

    All are scored on the same resamples, so the differences are paired.
    """
    scored = [(sweep, predicted, names) for sweep, predicted in predictions.items()]
    scored += [(BASELINE, predicted, [name]) for name, predicted in baseline.items()]
    keys = [(sweep, name) for sweep, _, own_names in scored for name in own_names]

    def score_rows(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([p.take(rows).compute_scores(own) for _, p, own in scored])

    samples = chain([np.arange(len(units))], _resample(units, resample_count))
    values = np.array([score_rows(rows) for rows in samples])
    replicates = dict(zip(keys, values.T, strict=True))
    first, *others = predictions
    for other in others:
        for name in names:
            with np.errstate(invalid="ignore"):
                difference = replicates[other, name] - replicates[first, name]
            replicates[f"{other} - {first}", name] = difference
    for (sweep, name), scores in replicates.items():
        score, low, high = scores[0], np.nan, np.nan
        if not np.isnan(score) and len(np.unique(units)) > 1:
            with warnings.catch_warnings(action="ignore"):  # no resample may have a score
                low, high = np.nanquantile(scores[1:], [ALPHA / 2, 1 - ALPHA / 2])
            low, high = np.minimum(low, score), np.maximum(high, score)
        if sweep in predictions and (trial_count := predictions[sweep].count_trials(name)):
            wilson_low, wilson_high = compute_wilson_interval(score, trial_count, ALPHA)
            low, high = np.clip([np.fmin(low, wilson_low), np.fmax(high, wilson_high)], 0, 1)
        yield sweep, name, float(score), float(low), float(high)


def _resample(units: np.ndarray, resample_count: int) -> Iterator[np.ndarray]:
    """Yield the row indexes of bootstrap samples of `units`, with a fixed seed."""
    random, codes = np.random.default_rng(0), pd.factorize(units)[0]
    unit_count = codes.max() + 1
    for _ in range(resample_count):
        counts = np.bincount(random.integers(unit_count, size=unit_count), minlength=unit_count)
        yield np.repeat(np.arange(len(codes)), counts[codes])
