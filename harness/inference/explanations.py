"""Explain each row's prediction by SHAP contributions of the user's columns.

A pipeline's raw score is additive, so its contributions are exact on that score's scale. Where a
nonlinear function follows (a softmax, or the inverse links of an ensemble's members), they are
carried through it along the straight line from the base value, and are estimates.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from scipy.special import exprel, softmax

from harness.data.columns.schema import NumberReader
from harness.features.feature_set import FeatureSet
from harness.models.adapters.base import (
    ScoreExplainer,
    apply_inverse_link,
    expand_binary_probabilities,
)
from harness.models.pipeline import Pipeline
from harness.records import Texts

if TYPE_CHECKING:
    from harness.inference.predictor import Predictor

type Scale = Literal["prediction", "log", "log1p", "probability", "log-odds"]
type Explanation = tuple[np.ndarray, np.ndarray]  # contributions [row, column], and base [row]

_MAX_CHUNK_VALUES = 2**22
_PERMUTATION_COUNT = 32
_PATH_POINTS = 24
_SLOPE_SHRINKAGE = 0.5
_LINK_CHECK_ROWS = 16
_LINK_TOLERANCE = 1e-3  # far above the rounding errors of float32


class Explainer:
    """Computes the contributions of the columns to the predictions of `predictor`.

    For two classes it explains the positive class, and for more each row's most probable class.

    Attributes:
        columns: The names of the user's columns.
        scale: What a row's contributions and base value add up to.
        is_exact: Whether the contributions are exact Shapley values, and not estimates.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._positive = predictor.positive or 0
        self.columns = tuple(predictor.schema.readers)
        self._members = [
            (weight, _create_member(pipeline, predictor)) for weight, pipeline in predictor.members
        ]
        # All members have the same generated features.
        self._allocator = _SourceAllocator(predictor.members[0][1].features, predictor)
        members = [member for _, member in self._members]
        default: Scale = "probability" if predictor.classes else "prediction"
        self.scale: Scale = (members[0].exact_scale if len(members) == 1 else None) or default
        is_rescaled = self.scale == "probability" and predictor.decision_rule.temperature != 1
        self.is_exact = (
            self._allocator.is_exact
            and not is_rescaled
            and all(member.exact_scale == self.scale for member in members)
        )
        if not self._allocator.is_exact:
            texts = predictor.schema.get_level_texts()
            self._allocator.fit_slopes(self._explain_features(predictor.background, texts)[0])

    @property
    def description(self) -> str:
        """Sentences for the user on what the contributions add up to, and on their exactness."""
        classes = self._predictor.classes
        label = "the most probable class"
        if len(classes) == 2:
            label = repr(classes[self._positive])
        total = {
            "prediction": "the prediction",
            "log": "log(prediction)",
            "log1p": "log(1 + prediction)",
            "probability": f"the probability of {label}",
            "log-odds": f"the log-odds of {label}",
        }[self.scale]
        kind = "exact SHAP values" if self.is_exact else "estimates of SHAP values"
        return f"The contributions and contribution_base add up to {total}. They are {kind}."

    def explain(self, X: np.ndarray, texts: Texts | None = None) -> Explanation:
        """Explain the rows of `X`, a matrix like `Dataset.X`, each independently of the others.

        Args:
            X: The rows.
            texts: The strings to which its text columns refer; by default, the training levels.

        Returns:
            The contributions, of shape (rows, columns), and each row's base value.
        """
        texts = texts or self._predictor.schema.get_level_texts()
        contributions, base = np.zeros(X.shape), np.zeros(len(X))
        values_per_row = max(member.values_per_row for _, member in self._members)
        chunk_size = max(1, _MAX_CHUNK_VALUES // values_per_row)
        for start in range(0, len(X), chunk_size):
            rows = slice(start, start + chunk_size)
            contributions[rows], base[rows] = self._explain_chunk(X[rows], texts)
        return contributions, base

    def _explain_chunk(self, X: np.ndarray, texts: Texts) -> Explanation:
        contributions, base, total = self._explain_features(X, texts)
        return _distribute_residual(self._allocator.allocate(contributions, X, texts), base, total)

    def _explain_features(self, X: np.ndarray, texts: Texts) -> tuple[np.ndarray, ...]:
        """Return the contributions [row, feature], the base values, and the required sums."""
        classes, total = np.full(len(X), self._positive), None
        if self.scale != "log-odds":  # which probabilities that round to 0 or 1 would lose
            total = self._predictor.compute_output(X, texts)
            if self._predictor.classes:
                classes = total.argmax(axis=1) if total.shape[1] > 2 else classes
                total = total[np.arange(len(X)), classes]
            elif self.scale != "prediction":
                total = np.log(total) if self.scale == "log" else np.log1p(total)
        contributions, base = np.zeros((len(X), self._allocator.feature_count)), np.zeros(len(X))
        for weight, member in self._members:
            member_contributions, member_base = member.explain(X, texts, classes, self.scale)
            # A sampled member has values only for the user's columns, which come first.
            contributions[:, : member_contributions.shape[1]] += weight * member_contributions
            base += weight * member_base
        return contributions, base, base + contributions.sum(axis=1) if total is None else total


@dataclass(frozen=True)
class _AdditiveMember:
    """Explains a pipeline through the contributions to its estimator's raw score.

    Attributes:
        pipeline: The pipeline.
        score_explainer: Explains the raw score by the encoded columns.
        has_link: Whether the estimator applies exp, expit or softmax to that score.
        temperature: Divides a classifier's score.
    """

    pipeline: Pipeline
    score_explainer: ScoreExplainer
    has_link: bool
    temperature: float

    @property
    def values_per_row(self) -> int:
        return self.pipeline.encoder.spans[-1].stop * max(
            self.pipeline.target_transform.class_count, 1
        )

    @property
    def exact_scale(self) -> Scale | None:
        """The scale on which the contributions are exact, if there is one."""
        transform = self.pipeline.target_transform
        if not self.score_explainer.is_exact:
            return None
        if not transform.class_count:
            return "log" if self.has_link else "log1p" if transform.is_log else "prediction"
        if not self.has_link:
            return "probability"
        return "log-odds" if transform.class_count == 2 else None

    def explain(
        self, X: np.ndarray, texts: Texts, classes: np.ndarray, scale: Scale
    ) -> Explanation:
        contributions, base = self.score_explainer.explain(self.pipeline.encode(X, texts))
        contributions, base = contributions.astype(np.float64), base.astype(np.float64)
        if self.pipeline.task == "regression":
            contributions, base = self._convert_values(contributions[:, 0], base[:, 0], scale)
        else:
            contributions, base = self._convert_classes(contributions, base, classes, scale)
        starts = [span.start for span in self.pipeline.encoder.spans]
        return np.add.reduceat(contributions, starts, axis=1), base  # sums one-hot columns

    def _convert_values(
        self, contributions: np.ndarray, base: np.ndarray, scale: Scale
    ) -> Explanation:
        transform = self.pipeline.target_transform
        if self.has_link:
            base = base + np.log(transform.scaler.scale)
        else:
            contributions = contributions * transform.scaler.scale
            base = transform.scaler.inverse_transform(base)
        if transform.is_log:
            base = base + np.log(transform.log_correction)
        if scale != "prediction" or not (self.has_link or transform.is_log):
            return contributions, base
        slope = np.exp(base) * exprel(contributions.sum(axis=1))  # of exp, from base to score
        return contributions * slope[:, None], np.expm1(base) if transform.is_log else np.exp(base)

    def _convert_classes(
        self, contributions: np.ndarray, base: np.ndarray, classes: np.ndarray, scale: Scale
    ) -> Explanation:
        rows, outputs = np.arange(len(base)), self.pipeline.target_transform.transform(classes)
        if self.has_link:
            contributions, base = contributions / self.temperature, base / self.temperature
        if base.shape[1] == 1:  # the score is that of the estimator's class 1
            if scale == "log-odds" or not self.has_link:
                signs, offsets = 2 * outputs - 1, 0 if self.has_link else 1 - outputs
                return signs[:, None] * contributions[:, 0], offsets + signs * base[:, 0]
            contributions = np.pad(contributions, ((0, 0), (1, 0), (0, 0)))
            base = np.pad(base, ((0, 0), (1, 0)))
        if not self.has_link:
            return contributions[rows, outputs], base[rows, outputs]
        gradient = _average_softmax_gradient(base, contributions.sum(axis=2), outputs)
        return np.einsum("rk,rkc->rc", gradient, contributions), softmax(base, 1)[rows, outputs]


@dataclass(frozen=True)
class _SamplingMember:
    """Explains any pipeline by sampling: a row's values replace those of a background row in turn.

    Every row gets the same background rows and the same orders of the columns.
    """

    pipeline: Pipeline
    background: np.ndarray
    exact_scale = None

    @property
    def values_per_row(self) -> int:
        return _PERMUTATION_COUNT * self.background.shape[1]

    def explain(
        self, X: np.ndarray, texts: Texts, classes: np.ndarray, scale: Scale
    ) -> Explanation:
        row_count, column_count = X.shape
        samples = np.arange(_PERMUTATION_COUNT)
        orders = np.random.default_rng(0).random((len(samples) // 2, column_count)).argsort(axis=1)
        orders = np.concatenate([orders, orders[:, ::-1]])  # antithetic pairs lower the variance
        background = self.background[samples % len(self.background)]
        background[:, list(texts)] = np.nan  # its codes index other texts
        mixed = np.repeat(background[:, np.newaxis], row_count, axis=1)  # [sample, row, column]

        def predict_mixed() -> np.ndarray:
            output = self.pipeline.predict(mixed.reshape(-1, column_count), texts)
            output = output.reshape(len(samples), row_count, -1)
            return output[:, np.arange(row_count), classes if scale == "probability" else 0]

        contributions, previous = np.zeros((column_count, row_count)), predict_mixed()
        base = previous.mean(axis=0)
        for columns in orders.T:
            mixed[samples, :, columns] = X[:, columns].T
            current = predict_mixed()
            np.add.at(contributions, columns, current - previous)
            previous = current
        return contributions.T / len(samples), base


class _SourceAllocator:
    """Passes the contributions of generated features on to the columns that they are computed from.

    A feature with several sources is divided by their main effects on it: its change when that
    column alone of a reference row takes the explained row's value. An equal split would credit a
    linear score to all of its inputs, including those with a coefficient near 0.

    Attributes:
        feature_count: The number of the user's columns and the generated ones.
        is_exact: Whether every feature has a single source.
    """

    def __init__(self, features: FeatureSet, predictor: Predictor) -> None:
        self._features, self._background = features, predictor.background
        sources = features.list_sources(len(predictor.schema.readers))
        self.feature_count = len(sources)
        self._source_counts = np.array([len(columns) for columns in sources])
        self._single = [(index, each[0]) for index, each in enumerate(sources) if len(each) == 1]
        self._shared: dict[int, list[int]] = {}  # by column, its features with several sources
        for index in np.flatnonzero(self._source_counts > 1).tolist():
            for column in sources[index]:
                self._shared.setdefault(column, []).append(index)
        self.is_exact = not self._shared
        # The effects of continuous columns are interpolated between their background values.
        self._grids = {}
        for column, reader in enumerate(predictor.schema.readers.values()):
            values = np.unique(self._background[np.isfinite(self._background[:, column]), column])
            if isinstance(reader, NumberReader) and len(values) > len(self._background) // 2:
                self._grids[column] = values
        self._background_texts = predictor.schema.get_level_texts()
        self._means = {
            column: self._vary_column(column, self._background, self._background_texts).mean(axis=0)
            for column in self._shared
        }
        self._slopes = np.zeros(self.feature_count)

    def fit_slopes(self, contributions: np.ndarray) -> None:
        """Regress the background rows' `contributions` on each feature's summed effects."""
        _, net, _ = self._compute_effects(self._background, self._background_texts)
        self._slopes = _divide((contributions * net).sum(axis=0), (net**2).sum(axis=0))

    def allocate(self, contributions: np.ndarray, X: np.ndarray, texts: Texts) -> np.ndarray:
        """Convert `contributions[row, feature]` of the rows `X` to [row, user's column]."""
        result = np.zeros(X.shape)
        for index, column in self._single:
            result[:, column] += contributions[:, index]
        if not self._shared:
            return result
        effects, net, gross = self._compute_effects(X, texts)
        # A row's own slope, contribution / net, is unbounded where the effects cancel. So it is
        # shrunk towards the background's, and the remainder is divided by the effects' sizes.
        penalty = (_SLOPE_SHRINKAGE * gross) ** 2
        slopes = _divide(contributions * net + penalty * self._slopes, net**2 + penalty)
        remainder = contributions - slopes * net
        for column, indexes in self._shared.items():
            shares = _divide(np.abs(effects[column]), gross[:, indexes])
            shares += (gross[:, indexes] == 0) / self._source_counts[indexes]
            parts = slopes[:, indexes] * effects[column] + shares * remainder[:, indexes]
            result[:, column] += parts.sum(axis=1)
        return result

    def _compute_effects(
        self, X: np.ndarray, texts: Texts
    ) -> tuple[dict[int, np.ndarray], np.ndarray, np.ndarray]:
        """Return each column's effects, and by feature their sum and the sum of their sizes."""
        effects = {}
        net, gross = np.zeros((2, len(X), self.feature_count))
        for column, indexes in self._shared.items():
            effects[column] = self._vary_column(column, X, texts) - self._means[column]
            net[:, indexes] += effects[column]
            gross[:, indexes] += np.abs(effects[column])
        return effects, net, gross

    def _vary_column(self, column: int, X: np.ndarray, texts: Texts) -> np.ndarray:
        """Return the shared features of `column` for the reference row with each value in `X`."""
        if column not in self._grids:
            values, inverse = np.unique(X[:, column], return_inverse=True)
            return self._transform_reference(column, values, texts)[inverse]
        grid = self._grids[column]
        features = self._transform_reference(column, np.append(grid, np.nan), texts)
        result = np.column_stack([np.interp(X[:, column], grid, each) for each in features[:-1].T])
        result[np.isnan(X[:, column])] = features[-1]
        return result

    def _transform_reference(self, column: int, values: np.ndarray, texts: Texts) -> np.ndarray:
        rows = np.tile(self._background[0], (len(values), 1))
        rows[:, list(texts)] = np.nan  # the reference row's codes index other texts
        rows[:, column] = values
        features = self._features.transform(rows, texts)[:, self._shared[column]]
        return np.nan_to_num(features, posinf=0, neginf=0)


def _create_member(pipeline: Pipeline, predictor: Predictor) -> _AdditiveMember | _SamplingMember:
    score_explainer = pipeline.adapter.create_explainer(pipeline.estimator, pipeline.task)
    has_link = None
    if score_explainer and not score_explainer.is_exact:
        has_link = False
    elif score_explainer:
        rows = predictor.background[:_LINK_CHECK_ROWS]
        encoded = pipeline.encode(rows, predictor.schema.get_level_texts())
        has_link = _infer_link(pipeline, score_explainer, encoded)
    if not score_explainer or has_link is None or (has_link and pipeline.target_transform.is_log):
        return _SamplingMember(pipeline, predictor.background)
    temperature = pipeline.decision_rule.temperature
    if len(predictor.members) == 1:
        temperature *= predictor.decision_rule.temperature
    return _AdditiveMember(pipeline, score_explainer, has_link, temperature)


def _infer_link(pipeline: Pipeline, score_explainer: ScoreExplainer, X: np.ndarray) -> bool | None:
    """Return whether the usual link function or the identity gives the predictions for `X`.

    None means that neither does, as under a one-vs-rest objective.
    """
    contributions, base = score_explainer.explain(X)
    scores = base + contributions.sum(axis=2)
    scores = scores[:, 0] if scores.shape[1] == 1 else scores
    expected = pipeline.predict_raw(X)
    candidates = {
        True: apply_inverse_link(scores, pipeline.task, has_log_link=True),
        False: expand_binary_probabilities(scores, pipeline.task),
    }
    for has_link, candidate in candidates.items():
        if np.abs(candidate - expected).max() <= _LINK_TOLERANCE * np.abs(expected).max():
            return has_link
    return None


def _average_softmax_gradient(
    start: np.ndarray, step: np.ndarray, outputs: np.ndarray
) -> np.ndarray:
    """Average the gradient of the probability of `outputs[row]` from `start` to `start + step`."""
    rows, gradient = np.arange(len(start)), np.zeros(start.shape)
    for point, weight in zip(*np.polynomial.legendre.leggauss(_PATH_POINTS), strict=True):
        probabilities = softmax(start + (point + 1) / 2 * step, axis=1)
        weighted = weight / 2 * probabilities[rows, outputs]
        gradient -= weighted[:, None] * probabilities
        gradient[rows, outputs] += weighted
    return gradient


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, with 0 where `denominator` is 0."""
    return np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=denominator != 0)


def _distribute_residual(
    contributions: np.ndarray, base: np.ndarray, total: np.ndarray
) -> Explanation:
    """Make each row add up to `total`, changing its contributions in proportion to their sizes.

    The residual comes from clipping at 0, calibration, a weighted median or rounding.
    """
    residual = total - base - contributions.sum(axis=1)
    sizes = np.abs(contributions)
    size_sums = sizes.sum(axis=1)
    factors = _divide(residual, size_sums)
    return contributions + sizes * factors[:, None], np.where(size_sums == 0, total, base)
