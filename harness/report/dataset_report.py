"""One dataset's results, with the labels and formats that its sections share."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from textwrap import wrap

from harness.analysis.cells import Cell
from harness.analysis.curves import Curve, gather_curves, get_loss_metric, select_recommended_curves
from harness.analysis.leaderboard import Leaderboard
from harness.analysis.selection import Recommendation, recommend_model
from harness.analysis.tradeoff import TradeOff, analyze_tradeoff
from harness.analysis.trials import TuningHistory, gather_tuning_histories
from harness.records import LEARNING_RATE, N_ESTIMATORS, HyperparameterConfig
from harness.report.charts import Spec
from harness.report.colors import Style, get_algorithm_styles
from harness.report.document import AlgorithmLabel, Figure, make_slug, sanitize_text
from harness.report.formats import ScoreFormat, format_byte_size, format_duration, format_params
from harness.report.recommendation import create_score_format, format_hyperparameters, format_model
from harness.storage.manifest import Manifest
from harness.storage.results import SweepResults
from harness.training.metrics import Metric

# With more datasets than this, the ranking comes first and each dataset's sections are collapsed.
MAX_EXPANDED_DATASETS = 3
COST_COLUMNS = ("Training", "Predict a row", "Size")

_PANEL_TITLE_LENGTH = 28  # characters per line
_UNCALIBRATED_MARK = "†"


@dataclass(frozen=True, eq=False)
class DatasetReport:
    """The analysis of one dataset, computed on demand.

    Attributes:
        number: The dataset's position in the sweep, from 1.
        results: The whole sweep.
        board: The dataset's leaderboard.
        all_curves: The dataset's learning curves.
    """

    number: int
    results: SweepResults
    board: Leaderboard
    all_curves: list[Curve]

    @property
    def manifest(self) -> Manifest:
        return self.results.manifest

    @property
    def anchor(self) -> str:
        """The dataset's unique name in anchors and file names."""
        return make_slug(f"{self.number}-{self.board.dataset}")

    @property
    def loss(self) -> Metric:
        """The task's default loss: MSE or log loss."""
        return get_loss_metric(self.board.record.task)

    @cached_property
    def recommendation(self) -> Recommendation | None:
        return recommend_model(self.board)

    @property
    def recommended_cell(self) -> Cell | None:
        """The recommended cell, unless the sweep has no model selection."""
        return (
            self.recommendation.cell
            if self.recommendation and self.board.has_model_selection
            else None
        )

    @property
    def selection_label(self) -> str:
        """The name of `Cell.selection_score`, which says on which rows cells are compared."""
        is_pooled = self.board.recommends_first_entry and len(self.board.record.splits) > 1
        return f"{'held-out' if is_pooled else 'validation'} {self.board.metric.label}"

    @cached_property
    def tuning_histories(self) -> list[TuningHistory]:
        """Each algorithm's trials; empty for a grid."""
        if not self.manifest.is_tuning:
            return []
        return gather_tuning_histories(self.results, self.board.dataset)

    @cached_property
    def curves(self) -> dict[HyperparameterConfig, list[Curve]]:
        """A curve for each learning rate, at each algorithm's best other hyperparameters."""
        return select_recommended_curves(self.board, self.all_curves)

    @cached_property
    def tradeoffs(self) -> list[TradeOff]:
        """The trade-off of each algorithm that has a learning rate and a calibrated loss."""
        return [
            analyze_tradeoff(curves, self.loss.name)
            for variant, curves in self.curves.items()
            if self.board.has_model_selection
            and not self.is_uncalibrated(variant.algorithm, self.loss)
            if curves[0].hyperparameters.learning_rate is not None and len(curves[0].rounds) > 1
        ]

    @cached_property
    def slopes(self) -> dict[str, float]:
        """The trade-off's slope, for each algorithm that has one."""
        slopes = {tradeoff.variant.algorithm: tradeoff.slope for tradeoff in self.tradeoffs}
        return {name: slope for name, slope in slopes.items() if not isnan(slope)}

    @cached_property
    def styles(self) -> dict[str, Style]:
        ranked = [entry.algorithm for entry in self.board.entries]
        return get_algorithm_styles([*self.manifest.algorithms, *ranked])

    @cached_property
    def score_format(self) -> ScoreFormat:
        return create_score_format(self.board)

    def has_trees(self, algorithm: str) -> bool:
        """Return whether `algorithm` applies `n_estimators`."""
        return N_ESTIMATORS not in self.manifest.algorithms[algorithm].not_applied

    def is_recommended(self, algorithm: str) -> bool:
        """Return whether the recommended cell belongs to `algorithm`."""
        return self.recommended_cell is not None and self.recommended_cell.algorithm == algorithm

    def is_uncalibrated(self, algorithm: str, metric: Metric) -> bool:
        """Return whether `metric` was computed from uncalibrated probabilities of `algorithm`."""
        if self.manifest.format_version >= 3:  # calibrates every algorithm before scoring
            return False
        uses_probabilities = bool(self.board.record.classes) and metric.name in ("log_loss", "mse")
        return uses_probabilities and not self.manifest.algorithms[algorithm].calibrated

    def describe_calibration(self, metric: Metric) -> str:
        """Return the note that explains the marked algorithms under `metric`, if there are any."""
        if not any(self.is_uncalibrated(entry.algorithm, metric) for entry in self.board.entries):
            return ""
        return (
            f"{_UNCALIBRATED_MARK} Scored on uncalibrated probabilities, which raises log loss "
            "and the Brier score."
        )

    def format_name(self, algorithm: str, metric: Metric) -> str:
        """Return the name of `algorithm`, marked if it is uncalibrated under `metric`."""
        mark = _UNCALIBRATED_MARK if self.is_uncalibrated(algorithm, metric) else ""
        return sanitize_text(algorithm) + mark

    def format_other_axes(self, hyperparameters: HyperparameterConfig) -> str:
        """Format the `hyperparameters` that the grid varies, except the learning rate."""
        values, axes = hyperparameters.values, self.board.varied_axes
        return format_params({a: values[a] for a in values if a in axes and a != LEARNING_RATE})

    def format_hyperparameters(self, cell: Cell) -> str:
        """Format the hyperparameters of `cell` as `name=value` pairs."""
        return format_hyperparameters(self.manifest, cell)

    def format_tooltip(self, cell: Cell) -> str:
        """Describe `cell` with its mean scores and training time, or its failure status."""
        name = format_model(self.manifest, cell)
        if cell.status != "ok":
            return f"{name}: {cell.status}"
        valid, test = self.score_format(cell.mean.valid), self.score_format(cell.mean.test)
        return f"{name}: validation {valid}, test {test}, {format_duration(cell.train_time_s)}"

    def format_panel_title(self, variant: HyperparameterConfig, metric: Metric) -> str:
        """Return the wrapped title of the panel that shows `metric` for `variant`."""
        name, axes = self.format_name(variant.algorithm, metric), self.format_other_axes(variant)
        lines = wrap(name, _PANEL_TITLE_LENGTH) + wrap(sanitize_text(axes), _PANEL_TITLE_LENGTH)
        return "\n".join(lines)

    def get_legend_styles(self, algorithms: Iterable[str]) -> dict[str, Style]:
        """Return the styles of `algorithms`, keyed by their displayed names."""
        return {self.format_name(name, self.board.metric): self.styles[name] for name in algorithms}

    def create_label(self, algorithm: str, is_recommended: bool = False) -> AlgorithmLabel:
        """Return the table entry for `algorithm`, with a suffix if `is_recommended`."""
        name = self.format_name(algorithm, self.board.metric)
        return AlgorithmLabel(name, self.styles[algorithm], is_recommended)

    def create_figure(self, name: str, title: str, chart: Spec, *sentences: str) -> Figure:
        """Return this dataset's figure `name`, whose caption joins the non-empty `sentences`."""
        return Figure(f"{self.anchor}-{name}", title, " ".join(filter(None, sentences)), chart)


def build_dataset_reports(results: SweepResults, boards: list[Leaderboard]) -> list[DatasetReport]:
    """Return a report for each of the `boards` of `results`."""
    curves = gather_curves(results)
    return [
        DatasetReport(number, results, board, curves[board.dataset])
        for number, board in enumerate(boards, 1)
    ]


def format_costs(cell: Cell) -> list[str]:
    """Format the values of `COST_COLUMNS` for `cell`."""
    return [
        format_duration(cell.train_time_s),
        format_duration(cell.predict_us_per_row / 1e6),
        format_byte_size(cell.model_bytes),
    ]
