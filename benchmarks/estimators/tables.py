"""The benchmark tables: generated, bundled with scikit-learn, or read from files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.io import arff
from sklearn import datasets


@dataclass(frozen=True)
class Table:
    """Features and a target, which holds class indices for classification."""

    X: Any  # an array, or a DataFrame where there are categories
    y: np.ndarray
    class_count: int  # 0 for regression

    def take_rows(self, rows: np.ndarray) -> Table:
        """Return the rows at the indices `rows`."""
        return Table(self.X.take(rows, axis=0), self.y[rows], self.class_count)

    def describe_shape(self) -> str:
        """Return the shape and the task, for a table cell."""
        task = f"{self.class_count} classes" if self.class_count else "regression"
        return f"{len(self.y):,} × {self.X.shape[1]}, {task}"


@dataclass(frozen=True)
class Generated:
    """Normal columns, with a noisy target that sums sines and products of up to 30 of them."""

    row_count: int
    column_count: int
    class_count: int = 0

    def draw_table(self, row_count: int, seed: int) -> Table:
        """Generate `row_count` rows from `seed`."""
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((row_count, self.column_count))
        y = 0.5 * rng.standard_normal(row_count)
        for j in range(min(self.column_count, 30) - 1):
            term = X[:, j] * X[:, j + 1] if j % 3 == 2 else np.sin((1 + j % 2) * X[:, j] + j)
            y += term / (1 + j / 5)
        if self.class_count:
            boundaries = np.quantile(y, np.arange(1, self.class_count) / self.class_count)
            return Table(X, boundaries.searchsorted(y), self.class_count)
        return Table(X, y, 0)

    def split_table(self, seed: int, directory: Path | None) -> tuple[Table, Table]:
        """Return the training and the test rows for `seed`. Files are read from `directory`."""
        test_count = max(20_000, self.row_count // 10)
        return self.draw_table(self.row_count, 2 * seed), self.draw_table(test_count, 2 * seed + 1)


class Clusters(Generated):
    """One normal cluster for each class, around a fixed random center."""

    def draw_table(self, row_count: int, seed: int) -> Table:
        centers = np.random.default_rng(1234).normal(size=(self.class_count, self.column_count))
        rng = np.random.default_rng(seed)
        y = rng.integers(self.class_count, size=row_count)
        X = centers[y] + rng.normal(size=(row_count, self.column_count))
        return Table(X, y, self.class_count)


class Real:
    """A table of which a random fifth is held out."""

    def load_table(self, directory: Path | None) -> Table:
        """Return all rows. Files are read from `directory`."""
        raise NotImplementedError

    def split_table(self, seed: int, directory: Path | None) -> tuple[Table, Table]:
        """Return the training and the test rows for `seed`. Files are read from `directory`."""
        table = self.load_table(directory)
        rows = np.random.default_rng(seed).permutation(len(table.y))
        return table.take_rows(rows[len(rows) // 5 :]), table.take_rows(rows[: len(rows) // 5])


@dataclass(frozen=True)
class Bundled(Real):
    """The table of `sklearn.datasets.load_NAME`."""

    name: str

    def load_table(self, directory: Path | None) -> Table:
        X, y = getattr(datasets, f"load_{self.name}")(return_X_y=True)
        return Table(X, y, 0 if y.dtype.kind == "f" else len(set(y)))


@dataclass(frozen=True)
class File(Real):
    """A CSV, ARFF or XLS file whose target is the column at index `target`."""

    name: str
    target: int
    has_header: bool = True
    is_numeric_only: bool = False  # for scikit-learn's AdaBoost: no categories, no missing values
    separator: str = ","
    dropped_columns: tuple[str, ...] = ()  # identifiers, and columns that leak the target
    has_labels: bool = False  # whether a numeric target holds classes

    def load_table(self, directory: Path | None) -> Table:
        if directory is None:
            raise FileNotFoundError(self.name)
        frame = self._read_frame(directory / self.name)
        target = frame.pop(frame.columns[self.target])
        frame = frame.drop(columns=list(self.dropped_columns))
        frame.columns = [f"x{j}" for j in range(frame.shape[1])]
        text = frame.select_dtypes(exclude="number").columns
        X = frame.astype(dict.fromkeys(text, "category"))
        if self.is_numeric_only or text.empty:
            X = np.ascontiguousarray(frame.drop(columns=text).fillna(0), float)
        if target.dtype.kind in "if" and not self.has_labels:
            return Table(X, target.to_numpy(float), 0)
        labels, classes = pd.factorize(target)
        return Table(X, labels, len(classes))

    def _read_frame(self, path: Path) -> pd.DataFrame:
        if path.suffix == ".arff":
            frame = pd.DataFrame(arff.loadarff(path)[0])
            return frame.map(lambda cell: cell.decode() if isinstance(cell, bytes) else cell)
        if path.suffix == ".xls":
            return pd.read_excel(path, engine="calamine")
        return pd.read_csv(path, sep=self.separator, header=0 if self.has_header else None)
