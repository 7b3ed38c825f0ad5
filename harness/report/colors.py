"""Colors and markers, shared by the report and MLflow."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

FOREGROUND, MUTED, BORDER, BACKGROUND = "#1c2430", "#5b6573", "#e3e7ec", "#ffffff"
HIGHLIGHT = "#ff9d00"
# The replacement for each color in the page's dark theme.
DARK_THEME_COLORS = {
    FOREGROUND: "#e4e8ee",
    MUTED: "#a3adba",
    BORDER: "#2f3640",
    BACKGROUND: "#14181e",
    "#332288": "#9488ec",
    "#882255": "#d9679f",
    "#555555": "#aaaaaa",
    "#000000": "#eeeeee",
    "#0072B2": "#2b8fd6",
    "#117733": "#3fae66",
}
# Luminance decreases monotonically, so the scale works in grayscale and for color-blind readers.
SCORE_COLORS = ("#fcfae8", "#c7e7be", "#68c0be", "#2474ac", "#18347c")
# Medium luminance, for contrast in both themes.
_RATE_COLORS = np.array(
    [(222, 160, 16), (232, 98, 56), (204, 58, 140), (134, 88, 220), (24, 132, 204)]
)


class Style(NamedTuple):
    """An algorithm's hex color and the name of its marker shape."""

    color: str
    marker: str


# From Okabe and Ito's and Paul Tol's color-blind safe palettes. An entry here is optional: it only
# keeps an algorithm's style the same in every sweep.
_FIXED_STYLES = {
    "scratch_adaboost": Style("#E69F00", "triangle"),
    "scratch_adaboost_real": Style("#999933", "triangle-left"),
    "scratch_gbm": Style("#D55E00", "circle"),
    "sklearn_adaboost": Style("#CC79A7", "triangle-down"),
    "sklearn_gbm": Style("#56B4E9", "square"),
    "sklearn_hist_gbm": Style("#332288", "diamond"),
    "xgboost": Style("#0072B2", "cross"),
    "lightgbm": Style("#009E73", "plus"),
    "catboost": Style("#882255", "star"),
    "random_forest": Style("#555555", "triangle-right"),
}
_OTHER_COLORS = ("#000000", "#AA4499", "#117733", "#CC6677", "#997700", "#6699CC", "#999999")
_OTHER_MARKERS = ("hexagon", "pentagon", "diamond-tall")


def get_algorithm_styles(names: Iterable[str]) -> dict[str, Style]:
    """Return a style for each of `names`; those without a fixed one are styled alphabetically."""
    names = list(names)
    other_names = sorted(set(names) - set(_FIXED_STYLES))
    other_styles = map(Style, cycle(_OTHER_COLORS), cycle(_OTHER_MARKERS))
    styles = _FIXED_STYLES | dict(zip(other_names, other_styles, strict=False))
    return {name: styles[name] for name in names}


def get_algorithm_colors(names: Iterable[str]) -> dict[str, str]:
    """Return the hex color of each algorithm in `names`."""
    return {name: style.color for name, style in get_algorithm_styles(names).items()}


def compute_rate_colors(rates: Sequence[float]) -> dict[float, str]:
    """Return a hex color for each of the sorted `rates`, visible in light and dark themes."""
    stops = np.arange(len(_RATE_COLORS))
    positions = np.linspace(0, stops[-1], len(rates)) if len(rates) > 1 else [3] * len(rates)
    channels = np.array([np.interp(positions, stops, channel) for channel in _RATE_COLORS.T])
    colors = (f"#{bytes(rgb).hex()}" for rgb in channels.T.round().astype(int).tolist())
    return dict(zip(rates, colors, strict=True))
