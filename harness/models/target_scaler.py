"""Standardize a regression target whose scale or offset a library cannot fit.

XGBoost and LightGBM store the target in float32, and several libraries stop splitting below a fixed
gain. A loss of the residuals has the same minimizer in any units, so such a target is transformed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import floor, log2, log10
from typing import Any, Self

import numpy as np
from msgspec import Struct

from harness.models.estimator_spec import Params

# A placeholder in a parameter's value, replaced once the training rows are known.
HUBER_DELTA = "<typical error>"

_MIN_DEVIATION, _MAX_DEVIATION = 0.05, 1e9
_MAX_OFFSET = 1000  # in deviations from zero; float32 then keeps four digits of the deviation


class TargetScaler(Struct, frozen=True):
    """The transform `(y - center) / scale`. The default is the identity."""

    center: float = 0.0
    scale: float = 1.0

    def transform(self, y: Any) -> Any:
        """Convert `y` from the dataset's units to the library's."""
        return y if self == IDENTITY_SCALER else (y - self.center) / self.scale

    def inverse_transform(self, prediction: np.ndarray) -> np.ndarray:
        """Convert `prediction` from the library's units to the dataset's."""
        return prediction if self == IDENTITY_SCALER else prediction * self.scale + self.center

    def rescale_params(self, params: Params, powers: Mapping[str, int]) -> Params:
        """Return `params` with each one that `powers` names divided by `scale ** power`."""
        return params | {
            name: float(params[name]) / self.scale**power
            for name, power in powers.items()
            if power and params.get(name)
        }


IDENTITY_SCALER = TargetScaler()


@dataclass(frozen=True)
class TargetStatistics:
    """Location and spread of a regression target on the training rows.

    Attributes:
        mean: The weighted mean.
        median: The median.
        deviation: The mean absolute deviation from the median.
    """

    mean: float
    median: float
    deviation: float

    @classmethod
    def from_target(cls, y: np.ndarray, weight: np.ndarray | None = None) -> Self:
        """Compute the statistics of `y`, whose rows have the sample weights `weight`."""
        median = float(np.median(y))
        mean = np.average(y, weights=weight if weight is not None and weight.any() else None)
        return cls(float(mean), median, float(np.abs(y - median).mean()))

    def create_scaler(self, force_centering: bool = False) -> TargetScaler:
        """Create a scaler, which is the identity unless the spread or the offset is extreme.

        Args:
            force_centering: Whether to subtract the median however near to zero it is.
        """
        if not self.deviation:
            return TargetScaler(self.median if force_centering else 0.0)
        center, scale = 0.0, 1.0
        if force_centering or abs(self.median) > _MAX_OFFSET * self.deviation:
            center = round(self.median, -floor(log10(self.deviation)))
        if not _MIN_DEVIATION <= self.deviation <= _MAX_DEVIATION:
            scale = 2.0 ** floor(log2(self.deviation))  # division by a power of two is exact
        return TargetScaler(center, scale)

    def resolve_huber_delta(self, params: Params) -> tuple[Params, TargetScaler]:
        """Replace `HUBER_DELTA` in `params` by the deviation, rounded to three digits.

        The libraries' default delta is about 1 for any target. Some start from zero and take steps
        of at most delta, so the Huber loss also needs a centered target.

        Returns:
            The resolved parameters, and the scaler that suits them.
        """
        delta = float(f"{self.deviation:.3g}") or 1.0
        resolved = {
            name: delta if value == HUBER_DELTA else value.replace(HUBER_DELTA, repr(delta))
            for name, value in params.items()
            if isinstance(value, str) and HUBER_DELTA in value
        }
        return params | resolved, self.create_scaler(force_centering=bool(resolved))
