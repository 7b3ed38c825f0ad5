"""Cross-fitted scores of text: a ridge regression on the TF-IDF of words and character n-grams."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.preprocessing import normalize

from harness.features.generator import (
    FeatureGenerator,
    FitContext,
    GeneratedColumn,
    list_strings,
    stack_columns,
)
from harness.records import Texts

_FOLD_COUNT = 5
_MAX_TEXT_COLUMNS = 8
_MAX_CHARACTERS = 5000  # of one cell
_MAX_TERMS = 50_000  # of words and word pairs, and again of character n-grams
_BLOCK_STRINGS = 10_000  # bounds the memory of a transform
_ALPHA = 3.0
_MAX_ITERATIONS, _TOLERANCE = 40, 0.03  # of the conjugate gradient method
_HASHING = {"n_features": 2**20, "alternate_sign": False, "norm": None, "dtype": np.float32}
_WORDS = HashingVectorizer(token_pattern=r"\w+|[^\w\s.,]", ngram_range=(1, 2), **_HASHING)
_NGRAMS = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), **_HASHING)


class _Vocabulary(NamedTuple):
    """The sorted `hashes` of the frequent terms, and their inverse document frequencies `idf`."""

    hashes: np.ndarray
    idf: np.ndarray

    @classmethod
    def fit(cls, counts: sparse.csr_matrix, multiplicities: np.ndarray, total: int) -> Self:
        """Each row of `counts` occurs in `multiplicities` of the `total` strings."""
        frequencies = counts.sign().T @ multiplicities
        hashes = np.flatnonzero(frequencies > 1)
        hashes = np.sort(hashes[np.argsort(-frequencies[hashes], kind="stable")[:_MAX_TERMS]])
        idf = 1 + np.log(total / frequencies[hashes].clip(max=total))
        return cls(hashes.astype(np.int32), idf.astype(np.float32))

    def weight_terms(self, counts: sparse.csr_matrix) -> sparse.csr_matrix:
        """Return the sublinear TF-IDF of the hashed `counts`, with a last column of zeros."""
        weighted = counts[:, self.hashes].sorted_indices()
        weighted.data = (1 + np.log(weighted.data)) * self.idf[weighted.indices]
        weighted.resize(counts.shape[0], len(self.hashes) + 1)  # a matrix needs a column
        return weighted


@dataclass(frozen=True)
class _TermMatrix:
    """Strings by terms, as the product `tokens @ terms`.

    Each distinct token is cut into n-grams once. The factors have a fifth of the product's entries.

    Attributes:
        tokens: For each string, its words and word pairs, and then its tokens between spaces.
        terms: The identity for the words and word pairs, and the n-grams of each token.
        vocabularies: Those of the words and word pairs, and of the n-grams.
    """

    tokens: sparse.csr_matrix
    terms: sparse.csr_matrix
    vocabularies: list[_Vocabulary]

    @classmethod
    def from_strings(cls, strings: list[str], vocabularies: list[Any] | None = None) -> Self:
        """Count the terms of `strings`. Without `vocabularies`, learn those from them."""
        strings = [string[:_MAX_CHARACTERS] for string in strings]
        splitter = CountVectorizer(token_pattern=r"\S+|^$", binary=True, dtype=np.float32)
        tokens = splitter.fit_transform([*strings, ""])[:-1].sorted_indices()
        words, ngrams = (
            _WORDS.transform(strings),
            _NGRAMS.transform(splitter.get_feature_names_out()),
        )
        vocabularies = vocabularies or [
            _Vocabulary.fit(words, np.ones(len(strings)), len(strings)),
            _Vocabulary.fit(ngrams, tokens.getnnz(axis=0), len(strings)),
        ]
        vocabularies = [_Vocabulary(*each) for each in vocabularies]
        words, ngrams = vocabularies[0].weight_terms(words), vocabularies[1].weight_terms(ngrams)
        lengths = np.sqrt(tokens @ np.ravel(ngrams.power(2).sum(axis=1))).clip(1e-9)
        return cls(
            sparse.hstack([normalize(words), sparse.diags(1 / lengths) @ tokens], format="csr"),
            sparse.block_diag([sparse.identity(words.shape[1], np.float32), ngrams], format="csr"),
            vocabularies,
        )

    def multiply(self, coefficients: np.ndarray) -> np.ndarray:
        """Return each string's score under each column of `coefficients`."""
        return self.tokens @ (self.terms @ coefficients)

    def solve_ridge(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the coefficients of one fit for each column of `targets` and `weights`.

        Both have a row for each string. Conjugate gradients on all columns at once take a fifth of
        the time of calls to scikit-learn's Ridge, which also needs the product of the factors.
        """
        scale = np.sqrt(weights, dtype=np.float32)
        residual = scale * targets.astype(np.float32)
        solution, direction = np.zeros_like(residual), residual.copy()
        initial_norms = norms = (residual**2).sum(axis=0) + 1e-20
        for _ in range(_MAX_ITERATIONS):
            product = scale * self.multiply(self._sum_terms(scale * direction)) + _ALPHA * direction
            step = norms / ((direction * product).sum(axis=0) + 1e-20)
            solution += step * direction
            residual -= step * product
            previous_norms, norms = norms, (residual**2).sum(axis=0) + 1e-20
            if (norms <= _TOLERANCE**2 * initial_norms + 1e-19).all():
                break
            direction = residual + norms / previous_norms * direction
        return self._sum_terms(scale * solution)

    def _sum_terms(self, factors: np.ndarray) -> np.ndarray:
        return self.terms.T @ (self.tokens.T @ factors)


class TextScores(FeatureGenerator):
    """A linear model's prediction from each column of words; one for each of over two classes.

    Attributes:
        models_: For each column: its index, its vocabularies, the coefficients and the intercepts.
    """

    is_cross_fitted: ClassVar[bool] = True

    def fit_transform(self, X: np.ndarray, y: Any = None, *, context: FitContext) -> np.ndarray:
        self.models_: list[tuple[int, list[Any], np.ndarray, np.ndarray]] = []
        types, folds, blocks = context.column_types, context.assign_folds(_FOLD_COUNT), []
        # The rows' weights in each fold's fit, and last in the fit on all rows.
        weights = np.zeros((len(X), len(folds) + 1))
        for fit, rows in enumerate([*(learned for learned, _ in folds), np.arange(len(X))]):
            weights[rows, fit] = context.weight[rows]
        intercepts = context.targets.T @ weights / weights.sum(axis=0)
        columns = [j for j in (*types.free_text, *types.phrases) if j in context.usable and folds]
        for column in columns[:_MAX_TEXT_COLUMNS]:
            strings, inverse = list_strings(X[:, column], context.texts[column])
            matrix = _TermMatrix.from_strings(strings)
            # Rows with equal strings are one row, with their total weight and mean target.
            merge = sparse.csr_matrix((np.ones(len(X)), (inverse, np.arange(len(X)))))
            totals, scores, final = merge @ weights, np.full(context.targets.shape, np.nan), []
            for output, target in enumerate(context.targets.T):
                means = merge @ (weights * target[:, np.newaxis]) / totals.clip(1e-300)
                coefficients = matrix.solve_ridge(means - intercepts[output], totals)
                predictions = matrix.multiply(coefficients) + intercepts[output]
                for fit, (_, rows) in enumerate(folds):
                    scores[rows, output] = predictions[inverse[rows], fit]
                final.append(coefficients[:, -1])
            self.models_.append((column, matrix.vocabularies, np.array(final).T, intercepts[:, -1]))
            blocks.append(scores)
        return stack_columns(blocks, len(X))

    def transform(self, X: np.ndarray, texts: Texts) -> np.ndarray:
        blocks = []
        for column, vocabularies, coefficients, intercepts in self.models_:
            strings, inverse = list_strings(X[:, column], texts[column])
            scores = np.empty((len(strings), len(intercepts)))
            for start in range(0, len(strings), _BLOCK_STRINGS):
                block = slice(start, start + _BLOCK_STRINGS)
                matrix = _TermMatrix.from_strings(strings[block], vocabularies)
                scores[block] = matrix.multiply(coefficients.astype(np.float64))
            blocks.append(scores[inverse] + intercepts)
        return stack_columns(blocks, len(X))

    def describe_columns(self) -> list[GeneratedColumn]:
        return [
            GeneratedColumn("text score of {}", [column])
            for column, *_, intercepts in self.models_
            for _ in intercepts
        ]
