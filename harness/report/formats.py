"""Format numbers, scores and hyperparameters for sentences, tables and charts."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import floor, isfinite, isnan, log10

from harness.analysis.statistics import Estimate
from harness.training.metrics import Metric

MISSING = "–"
STATUS_LABELS = {"failed": "failed", "timeout": "timed out", "stopped": "stopped"}
STOP_REASONS = {"behind": "clearly behind", "slow": "out of time"}


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, without trailing zeros."""
    if isnan(value):
        return MISSING
    rounded = float(f"{value:.{digits}g}")
    return _typeset_number(f"{rounded:,.0f}" if 1e3 <= abs(rounded) < 1e7 else f"{rounded + 0:g}")


@dataclass(frozen=True)
class ScoreFormat:
    """Formats one dataset's scores and their differences in one notation.

    Attributes:
        decimals: The number of decimal places, or None for scientific notation.
    """

    decimals: int | None

    @classmethod
    def from_typical_score(cls, typical: float, metric: Metric) -> ScoreFormat:
        """Return the format for values of `metric` with the magnitude of `typical`."""
        if metric.higher_is_better or not isfinite(typical) or typical <= 0:
            return cls(3)
        magnitude = floor(log10(typical))
        digits = 3 if magnitude < 0 else 4
        return cls(max(digits - 1 - magnitude, 0) if -4 <= magnitude < 7 else None)

    def __call__(self, value: float) -> str:
        """Format `value`, in scientific notation if it is too large for fixed-point."""
        if self._is_fixed_point(value):
            return _typeset_number(f"{value:z,.{self.decimals}f}")
        if value == 0 or not isfinite(value):
            return format_number(value)
        return _typeset_number(re.sub(r"\.?0*e", "e", f"{value:.3e}"))

    def format_signed(self, value: float) -> str:
        """Format `value` with a plus sign if it rounds to a positive number."""
        text = self(value)
        return f"+{text}" if value > 0 and text != self(0) else text

    def format_interval(self, estimate: Estimate) -> str:
        """Format the interval of `estimate` as "LOW to HIGH", or `MISSING` if it has none."""
        if isnan(estimate.low):
            return MISSING
        common = self._select_notation(estimate)
        return f"{common(estimate.low)} to {common(estimate.high)}"

    def format_estimate(self, estimate: Estimate, prefix: str = "") -> str:
        """Format the mean of `estimate`, then `prefix` and any interval in parentheses."""
        if isnan(estimate.low):
            return self(estimate.mean)
        mean = self._select_notation(estimate)(estimate.mean)
        return f"{mean} ({prefix}{self.format_interval(estimate)})"

    def _is_fixed_point(self, value: float) -> bool:
        return self.decimals is not None and abs(value) < 10 ** (8 - min(self.decimals, 4))

    def _select_notation(self, estimate: Estimate) -> ScoreFormat:
        bounds = filter(isfinite, (estimate.low, estimate.high))
        return self if all(map(self._is_fixed_point, bounds)) else ScoreFormat(None)


def format_param_key(name: str) -> str:
    """Return the parameter `name` as a valid MLflow key that no built-in key shadows."""
    key = re.sub(r"[^\w -]", "_", name)[:200]
    return f"{key}_" if name in ("dataset", "algorithm") else key


def format_param_value(value: object) -> str:
    """Format a hyperparameter's `value`: text as it is, and containers as JSON."""
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_params(values: Mapping[str, object]) -> str:
    """Format `values` as in `learning_rate=0.1 n_estimators=100`."""
    return " ".join(f"{name}={format_param_value(value)}" for name, value in values.items())


def format_p_value(p_value: float) -> str:
    """Format `p_value` to two significant digits, or as "< 0.001"."""
    return "< 0.001" if p_value < 0.001 else format_number(p_value, 2)


def format_duration(seconds: float) -> str:
    """Format `seconds` to two significant digits, in s, ms, µs or ns."""
    return _format_with_unit(seconds, {"s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9})


def format_byte_size(byte_count: float) -> str:
    """Format `byte_count` to two significant digits, in GB, MB, kB or B."""
    return _format_with_unit(byte_count, {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1})


def format_ratio(ratio: float) -> str:
    """Format `ratio` as in "1.5×", or as `MISSING` if it is not finite."""
    return f"{format_number(ratio, 2)}×" if isfinite(ratio) else MISSING


def _format_with_unit(value: float, units: dict[str, float]) -> str:
    if not isfinite(value):
        return MISSING
    rounded = float(f"{value:.2g}")
    unit = next((name for name, size in units.items() if rounded >= size), list(units)[-1])
    return f"{format_number(rounded / units[unit], 2)}\N{NO-BREAK SPACE}{unit}"


def _typeset_number(text: str) -> str:
    compact = text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")
    return compact.replace("-", "−").replace("inf", "∞")
