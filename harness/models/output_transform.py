"""The steps from an estimator's raw output to the values, probabilities and labels that ship.

The folds, `predict`, exported models and pasted code all use these two types. Both are plain data.
"""

import numpy as np
from msgspec import Struct

from harness.models.target_scaler import TargetScaler


class TargetTransform(Struct, frozen=True):
    """Maps a dataset's target to what the estimator is fitted on, and predictions back.

    Attributes:
        scaler: The centering and scaling of a regression target, applied after the logarithm.
        is_log: Whether the estimator is fitted on log(1 + y).
        is_non_negative: Whether predictions are clipped at 0.
        class_count: The number of classes in the dataset; 0 for regression.
        class_indexes: The dataset's class index for each of the estimator's classes. Classes that
            the training rows lack are absent.
        log_correction: If `is_log`, multiplies 1 + the prediction.
    """

    scaler: TargetScaler
    is_log: bool = False
    is_non_negative: bool = False
    class_count: int = 0
    class_indexes: tuple[int, ...] = ()
    log_correction: float = 1.0

    def transform(self, y: np.ndarray) -> np.ndarray:
        """Return the estimator's target for `y`. A class that training lacked maps to class 0."""
        if not self.class_count:
            return self.scaler.transform(np.log1p(y) if self.is_log else y)
        codes = np.zeros(self.class_count, dtype=np.intp)
        codes[list(self.class_indexes)] = np.arange(len(self.class_indexes))
        return codes[y]

    def inverse_transform(self, output: np.ndarray) -> np.ndarray:
        """Return the estimator's `output` in the target's units, or with a column per class."""
        output = np.asarray(output, dtype=np.float64)
        if not self.class_count:
            return self._inverse_transform_values(output)
        if self.class_indexes == tuple(range(self.class_count)):
            return output
        probabilities = np.zeros((len(output), self.class_count))
        probabilities[:, self.class_indexes] = output
        return probabilities

    def _inverse_transform_values(self, output: np.ndarray) -> np.ndarray:
        if output.size != len(output):
            raise ValueError(f"predict() returned shape {output.shape}; expected ({len(output)},).")
        values = self.scaler.inverse_transform(output.reshape(len(output)))
        if self.is_log:
            with np.errstate(over="ignore"):  # a diverged model scores as infinite
                values = np.expm1(values + np.log(self.log_correction))
        return np.maximum(values, 0) if self.is_non_negative else values


class DecisionRule(Struct, frozen=True):
    """Turns a classifier's scores into calibrated probabilities and classes.

    The default leaves the scores unchanged, and predicts the most probable class.

    Attributes:
        temperature: Divides the log-probabilities. It never changes which class is most probable.
        threshold: For two classes, the lowest probability at which `positive` is predicted.
        positive: The index of the class to which `threshold` applies.
    """

    temperature: float = 1.0
    threshold: float | None = None
    positive: int | None = None

    def calibrate(self, probabilities: np.ndarray) -> np.ndarray:
        """Return `probabilities` (rows × classes) after temperature scaling."""
        if self.temperature == 1:
            return probabilities
        scaled = (probabilities / probabilities.max(axis=1, keepdims=True)) ** (
            1 / self.temperature
        )
        return scaled / scaled.sum(axis=1, keepdims=True)

    def predict_classes(self, probabilities: np.ndarray) -> np.ndarray:
        """Return a class index for each row of the calibrated `probabilities`."""
        if self.threshold is not None:
            assert self.positive is not None
            is_positive = probabilities[:, self.positive] >= self.threshold
            return np.where(is_positive, self.positive, 1 - self.positive)
        if probabilities.shape[1] == 2:  # several times faster than argmax
            return (probabilities[:, 1] > probabilities[:, 0]).astype(np.intp)
        return probabilities.argmax(axis=1)


DEFAULT_RULE = DecisionRule()
