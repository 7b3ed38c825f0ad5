"""Detect data leakage: features that determine the target alone, as a sum or as a product."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from harness.data.checks.context import CheckContext, DataIssue, Resolution
from harness.data.checks.groups import sample_whole_groups
from harness.data.checks.probe_model import ProbeSample, sample_probe_rows
from harness.data.checks.time_order import is_monotonic_in_time
from harness.data.messages import format_values, quote_value

_MIN_ROWS = 20
_MIN_MINORITY_ROWS = 10  # outside the most frequent value; fewer can be separated by chance
# The largest error of a leak, as a share of the baseline's.
_MAX_RANK_VARIANCE = 0.01
_MAX_SUM_VARIANCE = 0.003
_MAX_SINGLE_ERROR_RATE = 0.025
_MAX_COMBINED_ERROR_RATE = 0.005
_MAX_COMBINATIONS = 5
_MAX_CANDIDATES = 150
_MAX_SUM_TERMS = 12
_MAX_THRESHOLD_TERMS = 4
_MAX_FACTORS = 4
_MAX_EXPONENT = 3
_MIN_ROWS_PER_TERM = 20
_MAX_MAGNITUDE = 1e100
_MIN_BASELINE_SHARE = 0.002


@dataclass(frozen=True, order=True)
class Leak:
    """Features that together almost determine the target.

    Attributes:
        features: One feature, the terms of a weighted sum, or the factors of a product.
        exponents: The exponent of each factor; empty unless it is a product.
    """

    features: tuple[int, ...]
    exponents: tuple[int, ...] = ()


def list_leak_features(leaks: Iterable[Leak]) -> list[int]:
    """Return the features of all `leaks`."""
    return [feature for leak in leaks for feature in leak.features]


def find_leaks(context: CheckContext, times: list[np.ndarray]) -> list[Leak]:
    """Search a sample of the table for leaks.

    Args:
        context: The table.
        times: Each row's time, for each possible time column. A feature that is monotonic in one
            of them needs a split in time, and is not a leak.

    Returns:
        Leaks that share no feature.
    """
    rows = _drop_duplicates(context, context.shuffled_rows[: context.get_sample_size()])
    X, y = context.X[rows], context.y[rows]
    if not _has_enough_rows(y):
        return []
    target = y if context.is_classification else pd.Series(y).rank().to_numpy()
    is_categorical = np.isin(np.arange(X.shape[1]), context.features.categorical)
    max_error = _MAX_SINGLE_ERROR_RATE if context.is_classification else _MAX_RANK_VARIANCE
    leaks = [
        Leak((feature,))
        for feature, values in enumerate(X.T)
        if _compute_neighbor_error(
            values, target, context.is_classification, is_categorical[feature]
        )
        <= max_error
        and not any(is_monotonic_in_time(values, row_times[rows]) for row_times in times)
    ]
    numeric = np.flatnonzero(~is_categorical)
    for _ in range(_MAX_COMBINATIONS):
        combination = _find_sum(X, y, numeric, context.is_classification) or _find_product(
            X, y, numeric, context.is_classification
        )
        if not combination:
            break
        # A feature that almost determines the target may be part of the exact combination.
        leaks = [leak for leak in leaks if leak.features[0] not in combination.features]
        leaks.append(combination)
        numeric = np.setdiff1d(numeric, combination.features)
    return sorted(leaks)


def select_cross_group_leaks(
    context: CheckContext, leaks: list[Leak], groups: np.ndarray
) -> list[Leak]:
    """Return the `leaks` that also hold for unseen `groups`.

    The others, such as a patient's height, only identify the group of a row.
    """
    rows, features = sample_whole_groups(context, groups), list_leak_features(leaks)
    sample = ProbeSample.from_rows(context, rows, features)
    excluded = sample.drop_features(features).score_shuffled(groups[rows])

    def is_cross_group(leak: Leak) -> bool:
        with_leak = sample.drop_features(set(features) - set(leak.features))
        included = _expose_leaks(with_leak, [leak]).score_shuffled(groups[rows])
        return excluded.is_worse_than(included, _MIN_BASELINE_SHARE)

    return list(filter(is_cross_group, leaks))


def check_leaks(
    context: CheckContext, leaks: list[Leak], alternative: Resolution | None = None
) -> DataIssue | None:
    """Return an issue if the probe model's score depends on `leaks`.

    Args:
        context: The table.
        leaks: The leaks that `data.keep` does not cover.
        alternative: A resolution to offer besides `data.drop` and `data.keep`.
    """
    features = list_leak_features(leaks)
    if len(features) in (0, context.X.shape[1]):  # dropping every feature is no resolution
        return None
    sample = ProbeSample.from_rows(context, sample_probe_rows(context), features)
    excluded = sample.drop_features(features).score_shuffled()
    included = _expose_leaks(sample, leaks).score_shuffled()
    if not excluded.is_worse_than(included, _MIN_BASELINE_SHARE):
        return None
    columns = [context.features.column_indexes[feature] for feature in features]
    columns = [column for column in columns if column not in context.kept_columns]
    names = format_values(list(map(context.get_column_name, columns)))
    references = list(map(context.get_column_reference, columns))
    verb, pronoun = ("is", "it") if len(columns) == 1 else ("are", "them")
    resolutions = [
        Resolution(f"{names} {verb} not known at prediction time", {"data.drop": references}),
        Resolution(f"{names} {verb} known at prediction time", {"data.keep": references}),
    ]
    if alternative:
        resolutions.insert(1, alternative)
    finding = (
        f"{describe_leaks(context, leaks)} A probe model scores {excluded} without {pronoun}, "
        f"and {included} with {pronoun}."
    )
    return DataIssue((finding,), tuple(resolutions))


def describe_leaks(context: CheckContext, leaks: Sequence[Leak]) -> str:
    """Return a sentence that names the target and the columns of `leaks`."""
    single_names, subjects = [], []
    for leak in leaks:
        names = list(map(context.get_feature_name, leak.features))
        if leak.exponents:
            kind = "ratio" if min(leak.exponents) < 0 else "product"
            subjects.append(f"a {kind} of {format_values(names, 20)}")
        elif len(names) > 1:
            subjects.append(f"a weighted sum of {format_values(names, 20)}")
        else:
            single_names += names
    if single_names:
        prefix = "each of " if len(single_names) > 1 else ""
        subjects.insert(0, prefix + format_values(single_names, 20))
    return (
        f"Possible data leakage: the target {quote_value(context.split_input.target.name)} is "
        f"almost determined by {', and by '.join(subjects)}."
    )


def _expose_leaks(sample: ProbeSample, leaks: list[Leak]) -> ProbeSample:
    """Add each sum or product as a feature, and target-encode each category.

    Unlike the models of a sweep, the probe model has too few trees to learn them.
    """
    sample = sample.encode_categories(list_leak_features(leaks))
    for leak in leaks:
        if len(leak.features) == 1:
            continue
        terms = sample.X[:, [sample.features.index(feature) for feature in leak.features]]
        is_complete = (np.abs(terms) < _MAX_MAGNITUDE).all(axis=1)
        if leak.exponents:
            sample = sample.add_feature(_multiply_factors(terms, leak.exponents))
        elif is_complete.any():
            centered = np.where(is_complete[:, None], terms - terms[is_complete].mean(axis=0), 0)
            weights = np.linalg.lstsq(centered, sample.y - sample.y.mean())[0]
            sample = sample.add_feature(np.where(is_complete, centered @ weights, np.nan))
    return sample


def _drop_duplicates(context: CheckContext, rows: np.ndarray) -> np.ndarray:
    """Drop duplicate rows, which cause false leak detections."""
    keys = pd.DataFrame({"x": context.split_input.duplicate_labels[rows], "y": context.y[rows]})
    distinct = rows[~keys.duplicated()]
    if 2 * len(distinct) > len(rows):
        return distinct
    # With only low-cardinality features, rows repeat naturally and their frequency is evidence.
    is_coarse = all(2 * len(np.unique(values)) <= len(distinct) for values in context.X[distinct].T)
    return rows if is_coarse else distinct


def _has_enough_rows(y: np.ndarray) -> bool:
    if len(y) < _MIN_ROWS:
        return False
    return len(y) - int(np.unique(y, return_counts=True)[1].max()) >= _MIN_MINORITY_ROWS


def _compute_neighbor_error(
    values: np.ndarray, target: np.ndarray, is_classification: bool, is_categorical: bool = False
) -> float:
    """Return how much rows that are adjacent in `values` differ, relative to the baseline's error.

    `target` holds class indexes, or the ranks of a numeric target.
    """
    order = np.argsort(values, kind="stable")
    is_pair = np.ones(len(target) - 1, bool)
    if is_categorical:
        is_pair = np.diff(np.nan_to_num(values[order], nan=-1)) == 0
        if is_pair.mean() < 0.5:
            return np.inf
    steps = np.diff(target[order])[is_pair]
    if not is_classification:
        return float(np.mean(steps**2) / 2 / target.var())
    counts = np.bincount(target)
    boundaries = 0 if is_categorical else np.count_nonzero(counts) - 1
    # One misclassified row causes two changes of class.
    errors = (np.count_nonzero(steps) / is_pair.mean() - boundaries) / 2
    baseline_errors = len(target) - counts.max() - boundaries
    return float(errors / baseline_errors) if baseline_errors > 0 else np.inf


def _find_sum(
    X: np.ndarray, y: np.ndarray, features: np.ndarray, is_classification: bool
) -> Leak | None:
    """Find a weighted sum of `features` that equals `y` or separates its two classes."""
    problem = _LeastSquares.from_arrays(X[:, features], y)
    if problem is None:
        return None
    terms = problem.find_exact_terms()
    if not terms and is_classification and len(np.unique(problem.target)) == 2:
        terms = problem.find_separating_terms()
    return Leak(tuple(sorted(features[problem.columns[terms]].tolist()))) if terms else None


def _find_product(
    X: np.ndarray, y: np.ndarray, features: np.ndarray, is_classification: bool
) -> Leak | None:
    """Find a product of integer powers of `features` that determines `y`.

    A linear fit on the logarithms proposes the factors and their exponents. It is tried on
    log|y|, and on the ranks of `y`, which cover monotonic functions of a product such as a
    percentage change or a threshold.
    """
    with np.errstate(divide="ignore"):
        logs, log_y = np.log(np.abs(X[:, features])), np.log(np.abs(y))
    targets = [pd.Series(y).rank().to_numpy()]
    if not is_classification:
        targets.insert(0, log_y)
    for target in targets:
        is_finite = np.isfinite(target)
        problem = _LeastSquares.from_arrays(logs[is_finite], target[is_finite])
        if problem is None:
            continue
        for terms in problem.path[1:_MAX_FACTORS]:
            terms = sorted(terms, key=problem.columns.__getitem__)
            weights = problem.fit_weights(terms) / problem.scales[terms]
            smallest = np.abs(weights).min()
            if np.abs(weights).max() >= (_MAX_EXPONENT + 0.5) * smallest:
                continue
            exponents = np.round(weights / smallest).astype(int)
            if exponents.max() < 0:
                exponents = -exponents
            leak = Leak(tuple(features[problem.columns[terms]].tolist()), tuple(exponents.tolist()))
            if _is_product_leak(X[:, leak.features], leak.exponents, y, is_classification):
                return leak
    return None


def _multiply_factors(factors: np.ndarray, exponents: tuple[int, ...]) -> np.ndarray:
    """Return each row's product of `factors` to the `exponents`; NaN where it is undefined."""
    with np.errstate(all="ignore"):
        product = np.prod(factors ** np.array(exponents, float), axis=1)
    return np.where(np.abs(product) < _MAX_MAGNITUDE, product, np.nan)


def _is_product_leak(
    factors: np.ndarray, exponents: tuple[int, ...], y: np.ndarray, is_classification: bool
) -> bool:
    """Return True if the product determines `y`, and does so better than each factor alone."""
    product = _multiply_factors(factors, exponents)
    is_known = ~np.isnan(product)
    y = y[is_known]
    if is_known.mean() < 0.25 or not _has_enough_rows(y):
        return False
    # On few rows, one of the many candidate products can separate the classes by chance.
    if is_classification and len(y) - np.bincount(y).max() < _MIN_ROWS_PER_TERM * len(exponents):
        return False
    target = y if is_classification else pd.Series(y).rank().to_numpy()
    error = _compute_neighbor_error(product[is_known], target, is_classification)
    return error <= (_MAX_COMBINED_ERROR_RATE if is_classification else _MAX_RANK_VARIANCE) and all(
        _compute_neighbor_error(values, target, is_classification) > 2 * error
        for values in factors[is_known].T
    )


@dataclass(frozen=True)
class _LeastSquares:
    """A linear regression on the columns that are most correlated with the target.

    Attributes:
        Z: Those columns, standardized, with missing values imputed as 0.
        target: The standardized target.
        columns: The index in the input of each column of `Z`.
        scales: The standard deviation of each column in the input.
        path: The subsets of `Z`'s columns from backward elimination, of sizes 1, 2, 3, ...
    """

    Z: np.ndarray
    target: np.ndarray
    columns: np.ndarray
    scales: np.ndarray
    path: list[list[int]]

    @classmethod
    def from_arrays(cls, X: np.ndarray, y: np.ndarray) -> _LeastSquares | None:
        """Use the complete rows if there are enough. Return None if `X` or `y` is constant."""
        if len(y) < _MIN_ROWS:
            return None
        is_known = np.abs(X) < _MAX_MAGNITUDE
        is_complete = is_known[:, is_known.mean(axis=0) > 0.5].all(axis=1)
        if is_complete.sum() >= max(len(y) / 4, _MIN_ROWS):
            X, y, is_known = X[is_complete], y[is_complete], is_known[is_complete]
        means = np.where(is_known, X, 0).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
        Z = np.where(is_known, X - means, 0)
        scales = Z.std(axis=0)
        varying = np.flatnonzero(scales > 0)
        if np.ptp(y) == 0 or not len(varying):
            return None
        target = (y - y.mean()) / y.std()
        order = np.argsort(-np.abs(target @ Z)[varying] / scales[varying], kind="stable")
        columns = varying[order[: min(_MAX_CANDIDATES, len(y) // 3)]]
        Z = Z[:, columns] / scales[columns]
        return cls(Z, target, columns, scales[columns], _eliminate_backward(Z, target))

    def fit_weights(self, terms: list[int]) -> np.ndarray:
        return np.linalg.lstsq(self.Z[:, terms], self.target)[0]

    def find_exact_terms(self) -> list[int]:
        """Return the smallest subset on the path whose weighted sum equals the target, or []."""
        min_variance = self._compute_residual_variance(self.path[-1])
        if min_variance > _MAX_SUM_VARIANCE:
            return []
        tolerance = min(max(100 * min_variance, 1e-8), _MAX_SUM_VARIANCE)
        terms = next(t for t in self.path if self._compute_residual_variance(t) <= tolerance)
        # On few rows, an inexact sum includes unrelated columns.
        is_exact = self._compute_residual_variance(terms) <= 1e-8
        if not is_exact and len(self.Z) < _MIN_ROWS_PER_TERM * len(terms):
            return []
        # One outlier can account for nearly all the variance, so the median row must fit too.
        spread = np.ptp(np.percentile(self.target, [25, 75])) or 1.0
        return terms if np.median(np.abs(self._compute_residuals(terms))) < 0.1 * spread else []

    def find_separating_terms(self) -> list[int]:
        """Return the fewest columns whose weighted sum separates two classes, or []."""
        is_positive = self.target > 0
        minority_count = int(min(is_positive.sum(), (~is_positive).sum()))
        candidates = self.path[:_MAX_THRESHOLD_TERMS][-1]

        def is_separable(terms: list[int]) -> bool:
            errors = _count_linear_errors(self.Z[:, terms], is_positive)
            return errors <= _MAX_COMBINED_ERROR_RATE * minority_count

        if minority_count < 25 * len(candidates) // 2 or not is_separable(candidates):
            return []
        sizes = range(1, len(candidates) + 1)
        subsets = (list(subset) for size in sizes for subset in combinations(candidates, size))
        return next(filter(is_separable, subsets))

    def _compute_residuals(self, terms: list[int]) -> np.ndarray:
        return self.target - self.Z[:, terms] @ self.fit_weights(terms)

    def _compute_residual_variance(self, terms: list[int]) -> float:
        return float(np.sum(self._compute_residuals(terms) ** 2) / (len(self.Z) - len(terms) - 1))


def _eliminate_backward(Z: np.ndarray, target: np.ndarray) -> list[list[int]]:
    """Return the small column subsets that backward elimination visits, the smallest first."""
    gram = Z.T @ Z / len(Z) + 1e-9 * np.eye(Z.shape[1])  # the ridge term allows collinear columns
    moments = target @ Z / len(Z)
    terms, path = list(range(Z.shape[1])), []
    while terms:
        if len(terms) <= _MAX_SUM_TERMS:
            path.append(terms.copy())
        inverse = np.linalg.inv(gram[np.ix_(terms, terms)])
        del terms[np.argmin((inverse @ moments[terms]) ** 2 / np.diag(inverse))]
    return path[::-1]


def _count_linear_errors(Z: np.ndarray, is_positive: np.ndarray) -> int:
    """Return the training errors of a linear classifier.

    Least squares rules out most inputs, which avoids importing scikit-learn.
    """
    order = np.argsort(Z @ np.linalg.lstsq(Z, is_positive - is_positive.mean())[0])
    threshold_errors = np.cumsum(np.where(is_positive[order], 1, -1)) + np.sum(~is_positive)
    if threshold_errors.min() > 0.5 * min(is_positive.sum(), np.sum(~is_positive)):
        return int(threshold_errors.min())
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings(action="ignore"):  # it cannot converge on separable classes
        model = LogisticRegression(C=1e6, solver="newton-cholesky", tol=1e-8).fit(Z, is_positive)
    return int(np.sum(model.predict(Z) != is_positive))
