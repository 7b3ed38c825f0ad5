"""The benchmark cases: a table and the hyperparameters that every library gets."""

from dataclasses import dataclass, replace

from benchmarks.estimators.tables import Bundled, Clusters, File, Generated, Real

MILLION = 1_000_000
CALIFORNIA = File("california_housing.csv.gz", target=8)
ADULT = File("adult.data.gz", target=14, has_header=False)
LETTER = File("letter-recognition.data.gz", target=0, has_header=False)


@dataclass(frozen=True)
class Case:
    """A table, and the hyperparameters that each library's own are derived from."""

    name: str
    source: Generated | Real
    depth: int | None
    thread_count: int = 1
    rounds: int = 100
    split_count: int = 3  # times are medians, and losses are means, over this many random splits
    leaves: int | None = None  # a maximum, with best-first growth
    min_samples_leaf: int = 1
    column_fraction: float = 1.0  # drawn for each split
    is_weighted: bool = False
    early_stopping_rounds: int | None = None  # a value of `rounds` evaluates, but never stops
    learning_rate: float = 0.1
    l2_regularization: float = 1.0
    row_fraction: float = 1.0  # drawn for each round

    def describe_trees(self) -> str:
        """Return the tree size, for a table cell."""
        size = f"{self.leaves} leaves" if self.leaves else f"depth {self.depth}"
        if self.min_samples_leaf > 1:
            return f"{size}, {self.min_samples_leaf} rows per leaf"
        return size


GRADIENT_BOOSTING = [
    Case("diabetes", Bundled("diabetes"), depth=3, split_count=100),
    Case("breast_cancer", Bundled("breast_cancer"), depth=6, split_count=100),
    Case("digits", Bundled("digits"), depth=3, split_count=20),
    Case("small_wide", Generated(500, 500), depth=3, thread_count=2, rounds=50, split_count=20),
    Case("small_deep", Generated(500, 20, 3), depth=10, rounds=20, split_count=20),
    Case("california", CALIFORNIA, depth=6),
    Case("adult", ADULT, depth=6, thread_count=2),
    Case("letter", LETTER, depth=6, rounds=30),
    Case("medium_stock", Generated(20_000, 20, 2), depth=3),
    Case("medium_deep", Generated(20_000, 50), depth=10, thread_count=2, rounds=30),
    Case("medium_wide", Generated(20_000, 500, 2), depth=6, rounds=50, split_count=1),
    Case("large_narrow", Generated(MILLION, 10), depth=3, split_count=1),
    Case(
        "large_binary", Generated(MILLION, 50, 2), depth=6, thread_count=2, rounds=50, split_count=1
    ),
    Case("large_classes", Generated(MILLION, 20, 5), depth=6, rounds=20, split_count=1),
    Case("large_deep", Generated(MILLION, 100), depth=10, thread_count=2, rounds=20, split_count=1),
    Case("tuning_leaves", CALIFORNIA, depth=None, leaves=255),
    Case(
        "tuning_leaves_classes",
        Generated(100_000, 20, 2),
        None,
        rounds=30,
        split_count=1,
        leaves=255,
    ),
    Case("tuning_min_rows", CALIFORNIA, depth=8, min_samples_leaf=20),
    Case("tuning_min_rows_classes", ADULT, depth=None, leaves=31, min_samples_leaf=20),
    Case("tuning_columns", Generated(20_000, 50), depth=6, column_fraction=0.5),
    Case("tuning_weights", ADULT, depth=6, is_weighted=True),
    Case("tuning_early_stopping", CALIFORNIA, depth=6, early_stopping_rounds=100),
]

_EQUAL_LOSS_SOURCES: dict[str, Generated | Real] = {
    "california": replace(CALIFORNIA, is_numeric_only=True),
    "adult": replace(ADULT, is_numeric_only=True),
    "digits": Bundled("digits"),
    "letter": LETTER,
    "100_classes": Clusters(10_000, 20, 100),
}
EQUAL_LOSS = [  # LightGBM's default hyperparameters, with early stopping
    Case(
        f"equal_loss_{name}",
        source,
        depth=None,
        leaves=31,
        min_samples_leaf=20,
        l2_regularization=0.0,
        rounds=3000,
        early_stopping_rounds=20,
    )
    for name, source in _EQUAL_LOSS_SOURCES.items()
]

THREADS = [
    Case("threads_small", Generated(20_000, 50), depth=6, split_count=1),
    Case("threads_large", Generated(MILLION, 50, 2), depth=6, rounds=20, split_count=1),
]

ADABOOST = [
    Case("ada_iris", Bundled("iris"), depth=1, rounds=200, split_count=5),
    Case("ada_breast_cancer", Bundled("breast_cancer"), depth=1, rounds=200, split_count=5),
    Case("ada_digits", Bundled("digits"), depth=1, rounds=200),
    Case("ada_letter", LETTER, depth=1),
    Case("ada_adult", replace(ADULT, is_numeric_only=True), depth=1),
    Case("ada_medium", Generated(20_000, 20, 2), depth=1, split_count=1),
    Case("ada_classes", Generated(20_000, 20, 5), depth=1, split_count=1),
    Case("ada_diabetes", Bundled("diabetes"), depth=3, rounds=200, split_count=10),
    Case("ada_california", replace(CALIFORNIA, is_numeric_only=True), depth=3, rounds=50),
    Case("ada_regression", Generated(20_000, 20), depth=3, rounds=50, split_count=1),
]

MEMORY = [
    Case("memory_narrow", Generated(MILLION, 10), depth=3, rounds=10),
    Case("memory_binary", Generated(MILLION, 10, 2), depth=3, rounds=10),
    Case("memory_classes", Generated(MILLION, 20, 5), depth=6, rounds=5),
    Case("memory_wide", Generated(MILLION, 100, 2), depth=10, thread_count=2, rounds=5),
]
