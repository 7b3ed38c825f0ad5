"""Score a small gradient booster on a sample, to measure whether a finding changes the scores."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from harness.config.schema import SplitSpec
from harness.data.checks.context import CheckContext
from harness.data.splitting.splits import SplitConstraints, make_splits
from harness.records import Split, TaskType
from harness.training.metrics import METRICS, Scoring
from harness.training.scoring import WeightedTargets, score_stages

_CV = SplitSpec(folds=3, valid_size=0)
_HYPERPARAMETERS: dict[str, Any] = {
    "n_estimators": 30,
    "learning_rate": 0.3,
    "max_depth": 6,
    "l2_regularization": 1.0,
    "random_state": 0,
}
_MAX_FEATURES = 100
_MAX_COST = 150_000  # rows × features × trees per round
_MAX_LEVELS = 64  # more levels are split as numbers, which memorizes small groups in fewer trees
_MAX_MAJORITY_SHARE = 0.8  # above it, ROC AUC is reported instead of accuracy
_MIN_RELATIVE_GAIN = 0.2
_MIN_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class ProbeScore:
    """The cross-validated result of the probe model.

    Attributes:
        metric_label: The name of the metric that is shown to the user.
        value: That metric's mean over the folds.
        losses: The squared error of each row; NaN for a row in no test fold.
        baseline_loss: The mean squared error of the best constant.
    """

    metric_label: str
    value: float
    losses: np.ndarray
    baseline_loss: float

    def __str__(self) -> str:
        return f"{self.metric_label} {self.value:z.3f}"

    @property
    def relative_loss(self) -> float:
        """The mean loss as a share of the baseline's."""
        return float(np.nanmean(self.losses) / (self.baseline_loss or 1))

    def is_worse_than(self, other: ProbeScore, min_baseline_share: float) -> bool:
        """Return True if `other`, on the same rows, has a materially lower loss.

        The difference must exceed 20% of this loss, three standard errors, and
        `min_baseline_share` of the baseline's loss.
        """
        differences = self.losses - other.losses
        is_tested = ~np.isnan(differences)
        if is_tested.sum() < 10:
            return False
        differences = differences[is_tested]
        return differences.mean() > max(
            _MIN_RELATIVE_GAIN * self.losses[is_tested].mean(),
            min_baseline_share * self.baseline_loss,
            _MIN_STANDARD_ERRORS * differences.std() / len(differences) ** 0.5,
        )


@dataclass(frozen=True)
class ProbeSample:
    """The rows and features on which the probe model is cross-validated.

    Attributes:
        X: The feature values.
        y: The target; classes are numbered consecutively from 0.
        task: Classification or regression.
        features: The table's feature index for each column of `X`; -1 for a derived column.
        categorical: The table's categorical feature indexes.
        units: Equal for rows that stay on one side of a split.
        target_encoded: Features whose levels are replaced by their mean training target.
    """

    X: np.ndarray
    y: np.ndarray
    task: TaskType
    features: tuple[int, ...]
    categorical: frozenset[int]
    units: np.ndarray
    target_encoded: frozenset[int] = frozenset()

    @classmethod
    def from_rows(
        cls,
        context: CheckContext,
        rows: np.ndarray,
        required_features: Collection[int] = (),
        clip_quantile: float = 0.01,
    ) -> Self:
        """Build a sample. Of a wide table, it has the features most correlated with the target.

        Args:
            context: The table.
            rows: The indexes of the rows to use.
            required_features: Features to include whatever their correlation.
            clip_quantile: A numeric target is clipped at this quantile on both sides, so that
                outliers do not determine the score.
        """
        X, y = context.X[rows], context.y[rows]
        if not context.is_classification:
            y = y.clip(*np.quantile(y, [clip_quantile, 1 - clip_quantile]))
        features = np.arange(X.shape[1])
        if len(features) > _MAX_FEATURES:
            ranks = pd.DataFrame(X).rank(pct=True).fillna(0.5).to_numpy()
            covariances = np.abs((y - y.mean()) @ ranks)
            covariances[list(required_features)] = np.inf
            features = np.sort(np.argsort(-covariances)[:_MAX_FEATURES])
        return cls(
            X[:, features],
            np.unique(y, return_inverse=True)[1] if context.is_classification else y,
            context.split_input.target.task,
            tuple(features.tolist()),
            frozenset(context.features.categorical),
            context.units[rows],
        )

    def drop_features(self, features: Collection[int]) -> Self:
        """Return a copy without `features`."""
        kept = [index for index, feature in enumerate(self.features) if feature not in features]
        return replace(
            self, X=self.X[:, kept], features=tuple(self.features[index] for index in kept)
        )

    def add_feature(self, values: np.ndarray) -> Self:
        """Return a copy with `values` as a derived numeric feature."""
        return replace(self, X=np.column_stack([self.X, values]), features=(*self.features, -1))

    def encode_categories(self, features: Collection[int]) -> Self:
        """Return a copy in which the categorical ones of `features` are target-encoded."""
        return replace(self, target_encoded=self.categorical.intersection(features))

    def score_shuffled(self, groups: np.ndarray | None = None) -> ProbeScore:
        """Cross-validate on random folds, keeping the rows of each of `groups` together."""
        units = pd.factorize(self.units if groups is None else groups)[0]
        return self._score_splits(make_splits(SplitConstraints(units), _CV, seed=0))

    def score_forward(self, times: np.ndarray) -> ProbeScore:
        """Cross-validate forward in `times`, testing on the later half of the rows.

        The mean training size then equals that of `score_shuffled`.
        """
        cv = SplitSpec(folds=min(5, len(np.unique(times)) - 1), valid_size=0)
        return self._score_splits(
            make_splits(SplitConstraints(self.units, times=times), cv, seed=0)[-3:]
        )

    def _score_splits(self, splits: Sequence[Split]) -> ProbeScore:
        if self.task == "classification":
            targets = np.eye(self.y.max() + 1)[self.y]
            is_balanced = targets.mean(axis=0).max() <= _MAX_MAJORITY_SHARE
            metric = "accuracy" if is_balanced else "roc_auc"
        else:
            targets, metric = self.y, "r2"
        losses, fold_scores = np.full(len(self.y), np.nan), []
        for split in splits:
            if len(split.train) and len(split.test):
                predictions = self._fit_predict(split, targets)
                errors = (predictions - targets[split.test]).reshape(len(predictions), -1)
                losses[split.test] = (errors**2).sum(axis=1)
                test_targets = WeightedTargets(self.y[split.test])
                scores = score_stages(Scoring(self.task), test_targets, predictions[None], [metric])
                fold_scores.append(scores[metric][0])
        return ProbeScore(
            METRICS[self.task][metric].label,
            pd.Series(fold_scores, dtype=float).mean(),
            losses,
            targets.var(axis=0).sum(),
        )

    def _fit_predict(self, split: Split, targets: np.ndarray) -> np.ndarray:
        from algorithms import GradientBoostingClassifier, GradientBoostingRegressor

        X, y, X_test = self.X[split.train], self.y[split.train], self.X[split.test]
        predictions = np.repeat(targets[split.train].mean(axis=0)[None], len(X_test), axis=0)
        if not X.shape[1] or np.ptp(y) == 0:
            return predictions
        categorical = []
        for index, feature in enumerate(self.features):
            if feature in self.target_encoded:
                means = pd.Series(y).groupby(X[:, index], dropna=False).mean()
                X[:, index], X_test[:, index] = (means.reindex(A[:, index]) for A in (X, X_test))
            elif feature in self.categorical and len(np.unique(X[:, index])) <= _MAX_LEVELS:
                categorical.append(index)
        params: dict[str, Any] = _HYPERPARAMETERS | {"categorical_features": categorical or None}
        if self.task == "regression":
            return GradientBoostingRegressor(**params).fit(X, y).predict(X_test)
        model = GradientBoostingClassifier(**params).fit(X, y)
        predictions[:, model.classes_] = model.predict_proba(X_test)
        return predictions


def get_probe_size(context: CheckContext) -> int:
    """Return how many rows of `context` the probe model can fit within its cost limit."""
    trees_per_round = 1
    if context.is_classification:
        class_count = len(np.unique(context.y[context.probe_rows[:1000]]))
        trees_per_round = class_count if class_count > 2 else 1
    row_cost = min(context.X.shape[1], _MAX_FEATURES) * trees_per_round
    return context.get_sample_size(min(max(_MAX_COST // row_cost, 1500), 10_000))


def sample_probe_rows(context: CheckContext) -> np.ndarray:
    """Return the indexes of a random sample of `get_probe_size(context)` rows."""
    return context.probe_rows[: get_probe_size(context)]
