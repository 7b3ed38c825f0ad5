"""Score predictions as a whole, by segment and by period, for `evaluate` and the report."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf, nan, sqrt

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from harness.analysis.statistics import ALPHA
from harness.data.columns.schema import CategoryReader, DateReader, NumberReader
from harness.data.dataset import Dataset
from harness.training.metrics import CUSTOM, METRICS, Metric, Scoring
from harness.training.scoring import WeightedTargets, score_stages

SCORE_TABLE_COLUMNS = ["column", "value", "row_count", "metric", "score", "score_low", "score_high"]
MISSING_SEGMENT, OTHER_SEGMENT = "(missing)", "(other)"

# The metrics that are computed here, in addition to those of the sweep.
_EXTRA_METRICS = {
    "recall": Metric("recall", "recall", True, 0, 1, uses_labels=True),
    "precision": Metric("precision", "precision", True, 0, 1, uses_labels=True),
    "calibration_error": Metric("calibration_error", "calibration error", False, 0, 1),
}
_CALIBRATION_BINS = 10
_MAX_REPORT_COLUMNS, _MAX_REPORT_LEVELS, _MAX_SCREENED_COLUMNS = 4, 8, 100
_MIN_SEGMENT_ROWS, _MAX_SCREENED_ROWS = 20, 20_000
_MAX_PERIODS, _MIN_PERIOD_ROWS = 60, 10


@dataclass(frozen=True)
class PredictedRows:
    """One model's predictions for labelled rows.

    Attributes:
        scoring: The metric and the positive class.
        targets: The true values or class indexes, and the weights.
        output: The predicted values, or the probabilities (rows × classes).
        classes: The predicted class indexes; None for regression.
    """

    scoring: Scoring
    targets: WeightedTargets
    output: np.ndarray
    classes: np.ndarray | None = None

    @property
    def positive(self) -> int | None:
        """The index of the positive class; None unless there are two classes."""
        return self.scoring.positive if self.output.shape[1:] == (2,) else None

    def take(self, rows: np.ndarray) -> PredictedRows:
        """Return the subset at the indexes `rows`."""
        classes = None if self.classes is None else self.classes[rows]
        return PredictedRows(self.scoring, self.targets.take(rows), self.output[rows], classes)

    def compute_scores(self, names: Sequence[str]) -> np.ndarray:
        """Return the score of each metric in `names`; NaN where it is undefined on these rows."""
        y, weight = self.targets
        if not len(y) or (weight is not None and not weight.any()):
            return np.full(len(names), nan)
        with warnings.catch_warnings(action="ignore"):
            return np.array([self._compute_score(name) for name in names])

    def count_trials(self, name: str) -> int:
        """Return the number of rows of which metric `name` is a proportion; 0 if it is none."""
        return int(mask.sum()) if (mask := self._get_trial_mask(name)) is not None else 0

    def get_calibration_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's prediction and outcome, whose means are equal if it is calibrated.

        With two classes they concern the positive class, and with more the most probable one.
        """
        y = self.targets.y
        if self.classes is None:
            return self.output, y
        if self.positive is not None:
            return self.output[:, self.positive], y == self.positive
        return self.output.max(axis=1), y == self.output.argmax(axis=1)

    def _get_trial_mask(self, name: str) -> np.ndarray | None:
        if name == "accuracy":
            return np.ones(len(self.output), bool)
        labels = {"recall": self.targets.y, "precision": self.classes}.get(name)
        return None if labels is None else labels == self.positive

    def _compute_score(self, name: str) -> float:
        y, weight = self.targets
        if (mask := self._get_trial_mask(name)) is not None:
            trials = mask if weight is None else mask * weight
            return (trials * (self.classes == y)).sum() / trials.sum()
        if name == "calibration_error":
            predicted, outcome = self.get_calibration_pairs()
            weight = np.ones(len(y)) if weight is None else weight
            bins = (predicted * _CALIBRATION_BINS).astype(int).clip(0, _CALIBRATION_BINS - 1)
            return np.abs(np.bincount(bins, weight * (outcome - predicted))).sum() / weight.sum()
        try:
            if name == CUSTOM:
                from harness.training.scorers import compute_custom_score

                return compute_custom_score(self.scoring, y, weight, self.output, self.classes)
            output = self.output
            if self.classes is not None and get_metric(self.scoring, name).uses_labels:
                output = np.eye(output.shape[1])[self.classes]
            return score_stages(self.scoring, self.targets, output[np.newaxis], [name])[name][0]
        except ValueError:  # such as ROC AUC on one class, or RMSLE on a negative target
            return nan


def get_metric(scoring: Scoring, name: str) -> Metric:
    """Return the description of metric `name` in a table of scores under `scoring`."""
    return (METRICS[scoring.task] | _EXTRA_METRICS | {scoring.name: scoring.metric})[name]


def compute_wilson_interval(proportion: float, count: int, alpha: float) -> tuple[float, float]:
    """Return the Wilson interval of `proportion` of `count` rows; (inf, -inf) if `count` is 0.

    Resampling gives an interval of zero width for a proportion of 0 or 1, so both are combined.
    """
    if not count:
        return inf, -inf
    z_squared = ndtri(1 - alpha / 2) ** 2
    center = (count * proportion + z_squared / 2) / (count + z_squared)
    variance = z_squared * (count * proportion * (1 - proportion) + z_squared / 4)
    margin = sqrt(max(variance, 0)) / (count + z_squared)
    return center - margin, center + margin


def split_by_level(
    codes: np.ndarray, levels: Sequence[str], max_count: int
) -> dict[str, np.ndarray]:
    """Return the row indexes of each of `levels`, given each row's index into them in `codes`.

    The rarest levels beyond `max_count` form one segment, and NaN codes form another.
    """
    is_missing = np.isnan(codes)
    counts = np.bincount(codes[~is_missing].astype(int), minlength=len(levels))
    kept = np.sort(np.argsort(-counts, kind="stable")[:max_count])
    masks = {levels[code]: codes == code for code in kept}
    masks |= {OTHER_SEGMENT: ~is_missing & ~np.isin(codes, kept), MISSING_SEGMENT: is_missing}
    return {label: np.flatnonzero(mask) for label, mask in masks.items() if mask.any()}


def split_by_value(values: np.ndarray, is_date: bool, max_count: int) -> dict[str, np.ndarray]:
    """Return the row indexes of each distinct value, or beyond `max_count` of each quartile."""
    present = values[~np.isnan(values)]
    upper_bounds = lower_bounds = distinct = np.unique(present)
    if len(distinct) > max_count:
        upper_bounds = np.unique(np.quantile(present, [0.25, 0.5, 0.75, 1], method="lower"))
        lower_bounds = distinct[np.append(0, distinct.searchsorted(upper_bounds[:-1], "right"))]
    texts = _format_values(np.union1d(lower_bounds, upper_bounds), is_date)
    labels = [
        " to ".join(texts[bound] for bound in dict.fromkeys(bounds))
        for bounds in zip(lower_bounds, upper_bounds, strict=True)
    ]
    codes = np.where(np.isnan(values), nan, upper_bounds.searchsorted(values))
    return split_by_level(codes, labels, len(labels))


def _format_values(values: np.ndarray, is_date: bool) -> dict[float, str]:
    """Return the text of each of the distinct `values`, at the lowest precision that differs."""
    if is_date:
        timestamps = np.round(values * 86_400e3).astype("datetime64[ms]")
        versions = (
            [str(time.astype(f"datetime64[{unit}]")).replace("T", " ") for time in timestamps]
            for unit in ("D", "m", "s", "ms")
        )
    else:
        versions = (
            [f"{v:.0f}" if 10**digits <= abs(v) < 1e17 else f"{v:.{digits}g}" for v in values]
            for digits in range(4, 18)
        )
    texts = next((t for t in versions if len(set(t)) == len(t)), list(map(str, values)))
    return dict(zip(values, texts, strict=True))


def build_segment_table(
    dataset: Dataset, scoring: Scoring, predictions: pd.DataFrame, groups: np.ndarray | None = None
) -> pd.DataFrame:
    """Score out-of-fold predictions by segment, for the columns by which their error varies most.

    Args:
        dataset: The dataset.
        scoring: Its scoring.
        predictions: One model's rows of predictions.parquet. Only the first repeat is used.
        groups: The `cv.group` code of each row of `dataset`, if any.

    Returns:
        The rows of segments.csv: `dataset`, `SCORE_TABLE_COLUMNS` and `is_worse`. Those for all
        rows come first, and have an empty `column`. `is_worse` means significantly worse than all
        rows, with a Bonferroni correction for every segment that was considered.
    """
    if predictions.empty:
        return pd.DataFrame()
    indexes, predicted = _align_predictions(dataset, scoring, predictions)
    # R² within a segment has that segment's variance as its reference, so it is not comparable.
    names = ["rmse" if not dataset.classes and scoring.name in ("mse", "r2") else scoring.name]
    if predicted.positive is not None:
        names.append("recall")
    units = np.arange(len(indexes)) if groups is None else groups[indexes]
    features, comparison_count = _screen_features(dataset, indexes, predicted)
    all_names = [*names, "calibration_error"] if dataset.classes else names
    rows = [
        ("", "", len(indexes), *row[:4], False) for row in _jackknife(predicted, all_names, units)
    ]
    overall = {row[3]: row[4] for row in rows}
    strict_alpha = ALPHA / max(comparison_count * len(names), 1)
    for feature in features:
        for label, segment in _split_feature(dataset, feature, indexes).items():
            estimates = _jackknife(predicted.take(segment), names, units[segment], strict_alpha)
            for name, score, low, high, strict_low, strict_high in estimates:
                is_worse = strict_low > overall[name]
                if get_metric(scoring, name).higher_is_better:
                    is_worse = strict_high < overall[name]
                key = dataset.features[feature], label, len(segment)
                rows.append((*key, name, score, low, high, bool(is_worse)))
    table = pd.DataFrame(rows, columns=[*SCORE_TABLE_COLUMNS, "is_worse"])
    table.insert(0, "dataset", dataset.name)
    return table


def find_worst_segments(table: pd.DataFrame, scoring: Scoring) -> pd.DataFrame:
    """Return for each metric the worst row of one dataset's segment `table` that `is_worse`.

    Rows are compared by their interval's better end. `overall_score` is the score on all rows.
    """
    overall = table[table["column"] == ""].set_index("metric")["score"]
    worst = []
    for name, rows in table[table["is_worse"]].groupby("metric", sort=False):
        higher_is_better = get_metric(scoring, str(name)).higher_is_better
        worst.append(
            rows["score_high"].idxmin() if higher_is_better else rows["score_low"].idxmax()
        )
    return table.loc[worst].assign(overall_score=lambda rows: rows["metric"].map(overall))


def build_period_table(
    dataset: Dataset,
    scoring: Scoring,
    predictions: pd.DataFrame,
    times: np.ndarray | None,
    time_column: str = "",
) -> pd.DataFrame:
    """Average the out-of-fold predictions and the targets over consecutive periods.

    Args:
        dataset: The dataset.
        scoring: Its scoring.
        predictions: One model's rows of predictions.parquet. Only the first repeat is used.
        times: The `cv.time` value of each row of `dataset`; None gives an empty table.
        time_column: The name of that column.

    Returns:
        The rows of periods.csv: `dataset`, `kind` (date, number or rank), `time` (the period's
        mean; days since 1970 for a date), `row_count`, and the means `predicted` and `actual` of
        `PredictedRows.get_calibration_pairs`.
    """
    if times is None or predictions.empty:
        return pd.DataFrame()
    indexes, predicted = _align_predictions(dataset, scoring, predictions)
    reader, ranks = dataset.schema.readers.get(time_column), np.sort(times).searchsorted(times)
    kind, positions = "rank", ranks
    if isinstance(reader, DateReader | NumberReader):
        values = dataset.X[:, dataset.features.index(time_column)]
        if np.array_equal(values, times):  # numbers such as 20240131 are converted in `times`
            kind, positions = "date" if isinstance(reader, DateReader) else "number", values
    period_count = int(np.clip(len(indexes) // _MIN_PERIOD_ROWS, 1, _MAX_PERIODS))
    test_ranks = np.sort(times[indexes]).searchsorted(times[indexes])  # equal for equal times
    periods = np.unique(test_ranks * period_count // len(indexes), return_inverse=True)[1]
    weight = np.ones(len(indexes)) if dataset.weight is None else dataset.weight[indexes]
    row_counts = np.bincount(periods)
    with np.errstate(invalid="ignore"):
        predicted_means, actual_means = (
            np.bincount(periods, weight * values) / np.bincount(periods, weight)
            for values in predicted.get_calibration_pairs()
        )
    columns = {
        "dataset": dataset.name,
        "kind": kind,
        "time": np.bincount(periods, positions[indexes]) / row_counts,
        "row_count": row_counts,
        "predicted": predicted_means,
        "actual": actual_means,
    }
    return pd.DataFrame(columns)


def _align_predictions(
    dataset: Dataset, scoring: Scoring, predictions: pd.DataFrame
) -> tuple[np.ndarray, PredictedRows]:
    """Return the index in `dataset` of each row of the first repeat, and their predictions."""
    table = predictions[predictions["repeat"] == predictions["repeat"].min()]
    indexes = dataset.rows.searchsorted(table["row"].to_numpy())
    targets = WeightedTargets(dataset.y, dataset.weight).take(indexes)
    if not dataset.classes:
        return indexes, PredictedRows(
            scoring, targets, table["prediction"].astype(float).to_numpy()
        )
    labels = pd.Index(list(map(str, dataset.classes)))
    output = table[[f"p_{label}" for label in labels]].to_numpy(float)
    classes = labels.get_indexer(table["prediction"].astype(str))
    return indexes, PredictedRows(scoring, targets, output, classes)


def _split_feature(dataset: Dataset, feature: int, indexes: np.ndarray) -> dict[str, np.ndarray]:
    """Return the segments of the rows at `indexes` that are large enough to report."""
    reader, values = dataset.schema.readers[dataset.features[feature]], dataset.X[indexes, feature]
    segments = {}
    if isinstance(reader, CategoryReader):
        segments = split_by_level(values, reader.levels, _MAX_REPORT_LEVELS)
    elif isinstance(reader, DateReader | NumberReader):
        segments = split_by_value(values, isinstance(reader, DateReader), _MAX_REPORT_LEVELS)
    return {label: rows for label, rows in segments.items() if len(rows) >= _MIN_SEGMENT_ROWS}


def _screen_features(
    dataset: Dataset, indexes: np.ndarray, predicted: PredictedRows
) -> tuple[list[int], int]:
    """Return the features that best explain the rows' errors, and the number of segments seen."""
    sample = np.random.default_rng(0).permutation(len(indexes))[:_MAX_SCREENED_ROWS]
    y = predicted.targets.y[sample]
    if predicted.classes is None:
        errors = [pd.Series(np.abs(predicted.output[sample] - y)).rank().to_numpy()]
    else:
        errors = [(predicted.classes[sample] != y).astype(float)]
        if predicted.positive is not None:  # among the positive rows, for recall
            errors.append(np.where(y == predicted.positive, errors[0], nan))
    candidates = dict.fromkeys([*dataset.categorical, *range(len(dataset.features))])
    statistics, segment_count = {}, 0
    for feature in list(candidates)[:_MAX_SCREENED_COLUMNS]:
        segments = _split_feature(dataset, feature, indexes[sample]).values()
        if len(segments) > 1:
            statistics[feature] = sum(_compute_chi_squared(each, segments) for each in errors)
            segment_count += len(segments)
    ranked = sorted(statistics, key=lambda feature: -statistics[feature])
    return ranked[:_MAX_REPORT_COLUMNS], segment_count


def _compute_chi_squared(errors: np.ndarray, segments: Iterable[np.ndarray]) -> float:
    """Return the between-segment sum of squares of standardized `errors`, minus its null mean."""
    is_known = ~np.isnan(errors)
    if not is_known.any() or not (spread := errors[is_known].std()):
        return 0.0
    scores = np.where(is_known, (errors - errors[is_known].mean()) / spread, 0)
    counts = ((scores[rows].sum(), is_known[rows].sum()) for rows in segments)
    return sum(total**2 / count - 1 for total, count in counts if count)


def _jackknife(
    predicted: PredictedRows, names: Sequence[str], units: np.ndarray, strict_alpha: float = ALPHA
) -> Iterator[tuple[str, float, float, float, float, float]]:
    """Yield each metric's name, score, 95% interval, and interval at `strict_alpha`.

    The delete-a-group jackknife takes 20 evaluations where a bootstrap takes hundreds. Rows with
    equal `units` are deleted together.
    """
    codes = pd.factorize(units)[0]
    unit_count = codes.max() + 1
    group_count = min(20 if len(units) <= _MAX_SCREENED_ROWS else 10, unit_count)
    groups = np.random.default_rng(0).permutation(unit_count)[codes] % group_count
    replicates = np.array(
        [
            predicted.take(np.flatnonzero(groups != group)).compute_scores(names)
            for group in range(group_count)
        ]
    )
    with np.errstate(all="ignore"):
        errors = np.sqrt((group_count - 1) * replicates.var(axis=0))
    for name, score, error in zip(names, predicted.compute_scores(names), errors, strict=True):
        metric, bounds = get_metric(predicted.scoring, name), []
        for alpha in ALPHA, strict_alpha:
            margin = error * stdtrit(group_count - 1, 1 - alpha / 2)
            low, high = compute_wilson_interval(score, predicted.count_trials(name), alpha)
            bounds += [np.minimum(score - margin, low), np.maximum(score + margin, high)]
        low, high, strict_low, strict_high = np.clip(bounds, metric.low, metric.high).tolist()
        yield name, score, low, high, strict_low, strict_high
