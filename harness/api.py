"""The Python API: `harness.sweep` and its result."""

import inspect
import os
import warnings
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from html import escape
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from harness.analysis.selection import summarize_results
from harness.benchmark.results import Benchmark
from harness.benchmark.run import run_plan
from harness.config.catalog import resolve_config_directory
from harness.config.composition import compose_keywords
from harness.config.validation import build_sweep_config, set_dotted_key
from harness.data.dataset import Dataset
from harness.data.new_rows import InputRows, build_column_profiles, read_new_rows
from harness.errors import InputError, Overrides, build_unknown_name_error
from harness.formatting import redact_credentials
from harness.inference.evaluation import EvaluatedModel, evaluate_models
from harness.inference.model_store import LoadedModel, ModelStore
from harness.inference.predictor import Threshold, to_pandas
from harness.inference.prepared import find_adapter_name
from harness.inference.selection import ModelSpec, list_selection_keys, resolve_model
from harness.models.adapters.registry import ADAPTERS
from harness.records import N_ESTIMATORS
from harness.search.plan import SweepPlan
from harness.storage.manifest import Manifest
from harness.terminal import Terminal
from harness.tracking.destination import Destination
from harness.tracking.evaluation import log_evaluation
from harness.tracking.process import TrackingError, TrackingProcess
from harness.training.scorers import serialize_scorer


@dataclass(frozen=True, repr=False)
class Sweep:
    """A finished sweep. As the value of a notebook cell, it displays its report.

    Attributes:
        summary: The content of summary.csv.
        cells: The content of cells.csv.
        curves: The content of curves.parquet.
        manifest: The content of manifest.json.
        folder: The sweep's directory.
        report: The path of report.html.
    """

    summary: pd.DataFrame
    cells: pd.DataFrame
    curves: pd.DataFrame
    manifest: Manifest
    folder: Path
    report: Path
    _store: ModelStore = field(compare=False)
    _destination: Destination = field(compare=False)
    _models: dict[str, tuple[ModelSpec, LoadedModel]] = field(default_factory=dict, compare=False)

    def predict(
        self,
        rows: InputRows,
        threshold: Threshold = None,
        positive: object = None,
        *,
        accept: Collection[str] = (),
        data: Mapping[str, Any] | None = None,
        interval: float | None = None,
        explain: bool = False,
        **selection: Any,
    ) -> np.ndarray | pd.DataFrame:
        """Predict labels or values with the recommended model, refitted on all rows.

        Args:
            rows: A pandas, Polars or Arrow table, a record, a list of records or a file's path.
            threshold: For two classes, the minimum probability of a positive row, or "auto".
                By default the selected threshold, or without one the most probable class.
            positive: The class that a numeric `threshold` applies to; by default the sweep's.
            accept: Columns that are not checked for schema drift.
            data: Keys that describe a file, such as `{"decimal": "comma"}`.
            interval: For regression, the coverage of a prediction interval, such as 0.8.
            explain: Whether to add each column's SHAP contribution.
            **selection: `dataset`, `algorithm` and any axis, such as `n_estimators=100`.

        Returns:
            One label or value for each row. With `interval` or `explain`, a DataFrame of the
            columns that the `predict` command adds.

        Raises:
            InputError: If an argument is invalid, or a column is missing or has changed.
        """
        _, model = self._load_model(selection, rows, accept, data)
        return model.predictor.predict(
            rows, threshold, positive, accept=accept, data=data, interval=interval, explain=explain
        )

    def predict_proba(
        self,
        rows: InputRows,
        *,
        accept: Collection[str] = (),
        data: Mapping[str, Any] | None = None,
        **selection: Any,
    ) -> pd.DataFrame:
        """Return a column of probabilities for each label. The arguments are those of `predict`."""
        _, model = self._load_model(selection, rows, accept, data)
        return model.predictor.predict_proba(rows, accept=accept, data=data)

    def evaluate(
        self,
        rows: InputRows,
        by: Collection[str] = (),
        threshold: Threshold = None,
        *,
        accept: Collection[str] = (),
        data: Mapping[str, Any] | None = None,
        **selection: Any,
    ) -> pd.DataFrame:
        """Score the model on labelled `rows`, and log the result to MLflow.

        Args:
            rows: As for `predict`, with the target column.
            by: Columns whose values define the segments to score separately.
            threshold: As for `predict`, like `accept`, `data` and `selection`.

        Returns:
            The table that the `evaluate` command writes.
        """
        spec, model = self._load_model(selection, rows, accept, data)
        models = [EvaluatedModel(self._store.results, spec, model)]
        evaluation = evaluate_models(
            models, to_pandas(rows), by=by, threshold=threshold, accept=accept, data=data
        )
        messages = list(evaluation.warnings)
        with closing(TrackingProcess(self._destination)) as tracking:
            try:
                log_evaluation(tracking, evaluation)
            except TrackingError as error:
                messages.append(str(error))
        for message in messages:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return evaluation.table

    def _load_model(
        self,
        selection: dict[str, Any],
        rows: InputRows,
        accept: Collection[str],
        data: Mapping[str, Any] | None,
    ) -> tuple[ModelSpec, LoadedModel]:
        """Return the model of `selection`. Unreadable `rows` are rejected before any refit."""

        def check_rows(dataset: Dataset) -> None:
            profiles = build_column_profiles(dataset.schema, dataset.X)
            read_new_rows(to_pandas(rows), dataset.schema, profiles, accept, data)

        keys, results = _to_config_value(selection), self._store.results
        if (cache_key := repr(keys)) not in self._models:
            known_keys = list_selection_keys(results)
            if unknown_keys := keys.keys() - known_keys:
                raise build_unknown_name_error("keyword", min(unknown_keys), known_keys)
            spec = resolve_model(results, keys)
            self._models[cache_key] = spec, self._store.load_or_refit(spec, check_rows)
        return self._models[cache_key]

    def __repr__(self) -> str:
        return f"Sweep in {self.folder}\n{self.summary.iloc[:, :9].to_string(index=False)}"

    def _repr_html_(self) -> str:
        page = escape(self.report.read_text(encoding="utf-8"))
        return f'<iframe srcdoc="{page}" style="width:100%;height:80vh;border:0"></iframe>'


def sweep(
    frame: Any = None,
    target: Any = None,
    *,
    config_dir: str | Path | None = None,
    quiet: bool = False,
    **overrides: Any,
) -> Sweep | Benchmark:
    """Run a sweep. A failed fit, failed tracking or a rejected dataset gives a `RuntimeWarning`.

    Args:
        frame: A pandas, Polars or Arrow table, or a matrix. Without it, the sweep runs on the
            configured datasets.
        target: The name or index of the column to predict, or else its values, one for each row.
        config_dir: A directory of the user's own YAML files, as `--config-dir`.
        quiet: Whether to print nothing.
        **overrides: The command line's keys, nested as dictionaries: `sweep="quick"`,
            `algorithms=["xgboost"]`, `learning_rate=[0.1, 1]`, `cv={"folds": 3}`. `metric` may
            also be a scikit-learn scorer, and an item of `algorithms` an unfitted estimator.

    Returns:
        The finished sweep, or a `Benchmark` for `sweep="benchmark"`.

    Raises:
        InputError: If an argument or the table is invalid, or a data check needs an override.
    """
    has_values = not isinstance(target, str | int | np.integer | None)
    positional = [] if frame is None else ["frame"]
    if frame is not None:
        frame = _to_frame(frame)
    if has_values:
        positional, (frame, target) = ["X", "y"], _append_target(frame, target)
    if frame is not None and isinstance(overrides.get("datasets"), list | str):
        raise InputError("Give either a DataFrame or `datasets`, not both.")
    keywords = dict(overrides)
    if target is not None:
        keywords["data.target"] = target
    if callable(keywords.get("metric")):
        keywords |= serialize_scorer(keywords["metric"])
    if "algorithms" in keywords:
        keywords = _convert_algorithms(keywords.pop("algorithms")) | keywords
    config_directory = resolve_config_directory(config_dir) if config_dir else None
    values = compose_keywords(_to_config_value(keywords), config_directory)
    sweep_config = build_sweep_config(values, has_frame=frame is not None)
    named = {
        "target": None if has_values else target,
        "config_dir": config_dir,
        "quiet": quiet or None,
    }
    arguments = {key: value for key, value in named.items() if value is not None} | overrides
    format_call = partial(_format_call, positional, arguments)
    destination = Destination.from_config(
        sweep_config.output, sweep_config.tracking.uri, sweep_config.tracking.artifact_root
    )
    with closing(TrackingProcess(destination)) as tracking:
        plan = SweepPlan(
            sweep_config, frame, with_commands=lambda error: error.with_commands(format_call)
        )
        outcome = run_plan(plan, tracking, Terminal(quiet))
    for message in outcome.list_warnings():
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if isinstance(outcome.results, Benchmark):
        return replace(outcome.results, folder=outcome.results.folder.resolve())
    results = replace(outcome.results, directory=outcome.results.directory.resolve())
    # Under copy-on-write, a shallow copy is unaffected by later changes to the frame.
    snapshot = None if frame is None else frame.copy(deep=False)
    store = ModelStore(
        results,
        create_plan=partial(SweepPlan, sweep_config, snapshot),
        notify=lambda message: None,
        warn=partial(warnings.warn, category=RuntimeWarning, stacklevel=4),
    )
    return Sweep(
        summarize_results(results),
        results.cells,
        results.curves,
        results.manifest,
        results.directory,
        results.directory / "report.html",
        store,
        destination,
    )


def _format_call(positional: list[str], arguments: dict[str, Any], resolution: Overrides) -> str:
    """Return the call of `sweep` with `positional`, `arguments` and the keys of `resolution`."""
    kept = {key: value for key, value in arguments.items() if key not in resolution}
    keywords = _to_config_value(kept, keeps_estimators=True)
    for key, value in resolution.items():
        if isinstance(keywords.get(key.partition(".")[0], {}), dict):
            set_dotted_key(keywords, key, value)
        else:  # `datasets` may be a list
            keywords[key] = value
    parts = list(positional)
    dotted = {key: value for key, value in keywords.items() if not key.isidentifier()}
    parts += [f"{key}={value!r}" for key, value in keywords.items() if key not in dotted]
    if dotted:
        parts.append(f"**{dotted!r}")
    return redact_credentials(f"harness.sweep({', '.join(parts)})")


def _to_frame(table: Any) -> pd.DataFrame:
    table = to_pandas(table)
    if isinstance(table, pd.DataFrame):
        return table
    if isinstance(table, np.ndarray | list) and np.ndim(table) == 2:
        return pd.DataFrame(table)
    raise InputError(
        "The table must be a pandas, Polars or Arrow table, or a matrix; got "
        f'{type(table).__name__}. For a file, pass data={{"path": ...}}.'
    )


def _append_target(X: pd.DataFrame | None, y: Any) -> tuple[pd.DataFrame, str | int]:
    """Return `X` with `y` as its last column, matched by order, and a reference to that column."""
    if X is None:
        raise InputError(f"Without a table, target must name a column; got {type(y).__name__}.")
    values = y.array if isinstance(y, pd.Series) else np.asarray(y)
    if values.shape not in ((len(X),), (len(X), 1)):
        raise InputError(
            f"target must name a column, or have one value for each of the {len(X):,} rows; got "
            f"{type(y).__name__} of shape {values.shape}."
        )
    name: str | int = y.name if isinstance(getattr(y, "name", None), str) and y.name else "target"
    if list(X.columns) == list(range(X.shape[1])):
        name = X.shape[1]  # the table has no header
    if name in X.columns:
        raise InputError(
            f"The table has a column {name!r} beside the target of that name. Pass "
            f"target={name!r}, or drop or rename that column."
        )
    frame = X.copy(deep=False)
    frame[name] = values if values.ndim == 1 else values[:, 0]
    return frame, name


def _convert_algorithms(algorithms: Any) -> dict[str, Any]:
    """Return keywords in which each estimator in `algorithms` has become a config entry."""
    if isinstance(algorithms, Mapping):
        items = list(algorithms.items())
    else:
        listed = algorithms if isinstance(algorithms, list | tuple) else [algorithms]
        items = [(None, item) for item in listed]
    if not any(_is_estimator(item) for _, item in items):
        return {"algorithms": algorithms}
    names = [item for key, item in items if key is None and not _is_estimator(item)]
    entries: dict[str, Any] = {}
    for key, item in items:
        if key is None and _is_estimator(item):
            key = stem = type(item).__name__
            numbers = count(2)
            while key in entries or key in names:
                key = f"{stem}_{next(numbers)}"
        if key is not None:
            entries[key] = _build_algorithm_entry(item) if _is_estimator(item) else item
    keywords = {f"algorithms.{name}": entry for name, entry in entries.items()}
    return {"algorithms": {} if isinstance(algorithms, Mapping) else names} | keywords


def _build_algorithm_entry(estimator: Any) -> dict[str, Any]:
    """Parameters that differ from their defaults are fixed; the sweep may vary the others."""
    converted = _to_config_value(estimator)
    bases = reversed(type(estimator).__mro__)  # a subclass may pass parameters on as **kwargs
    signatures = (
        inspect.signature(vars(base)["__init__"]) for base in bases if "__init__" in vars(base)
    )
    defaults = {p.name: p.default for each in signatures for p in each.parameters.values()}
    params = {
        key: value
        for key, value in converted["params"].items()
        if key not in defaults or repr(value) != repr(_to_config_value(defaults[key]))
    }
    size_param = N_ESTIMATORS
    if adapter := find_adapter_name(estimator):
        entry: dict[str, Any] = {"adapter": adapter}
        size_param = ADAPTERS[adapter].schema.size_param
    else:
        role = "classifier" if is_classifier(estimator) else "regressor"
        entry = {role: converted["estimator"]}
    if size := params.pop(size_param, None):
        entry["grid"] = {N_ESTIMATORS: [size]}
    return entry | {"params": params}


def _is_estimator(value: Any) -> bool:
    return hasattr(value, "get_params") and not isinstance(value, type)


def _to_config_value(value: Any, keeps_estimators: bool = False) -> Any:
    """Convert the arrays, ranges, paths and estimators in `value` to lists, text and dicts."""
    if _is_estimator(value):
        if keeps_estimators:
            return value
        params = value.get_params(deep=False)
        if params.get("random_state") is None:  # it then gets the sweep's seed
            params = {key: item for key, item in params.items() if key != "random_state"}
        path = f"{type(value).__module__}.{type(value).__qualname__}"
        return {"estimator": path, "params": _to_config_value(params)}
    if isinstance(value, dict):
        return {key: _to_config_value(item, keeps_estimators) for key, item in value.items()}
    if isinstance(value, list | tuple | range | np.ndarray | pd.Index | pd.Series):
        return [_to_config_value(item, keeps_estimators) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
