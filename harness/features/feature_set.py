"""Fit the generators of a `FeaturePlan` on some rows, and store them as plain data.

The generators import scikit-learn, so they are loaded only for a table that needs one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Self

import msgspec
import numpy as np
from msgspec import Struct, structs

from harness.features.encoding import MAX_MAGNITUDE
from harness.records import BASIC_KINDS, NO_TEXTS, Texts, TrainingData

if TYPE_CHECKING:
    from harness.features.generator import FeatureGenerator, FitContext

_GENERATORS = {
    "dates": "parts:DateParts",
    "codes": "parts:CodeParts",
    "text": "text:TextScores",
    "linear": "model_scores:LinearScores",
    "kernel": "model_scores:KernelScores",
    "target_encoding": "target_encoding:LevelEncodings",
    "pair_encoding": "target_encoding:PairEncodings",
    "local_means": "target_encoding:LocalMeans",
    "arithmetic": "arithmetic:ArithmeticCombinations",
    "group_statistics": "arithmetic:GroupStatistics",
}
_NPY_EXTENSION_CODE = 1  # the MessagePack extension type of an array in NumPy's .npy format


class FittedGenerator(Struct, frozen=True, dict=True):
    """A fitted generator as plain data.

    Attributes:
        kind: Its key in `FEATURE_KINDS`.
        names: The name of each column that it generates.
        sources: For each of those, the indexes of the dataset's columns that it depends on.
        categorical: The indexes of those that hold category codes.
        state: The transformer's fitted attributes, as MessagePack.
    """

    kind: str
    names: tuple[str, ...]
    sources: tuple[tuple[int, ...], ...]
    categorical: tuple[int, ...]
    state: bytes

    @cached_property
    def transformer(self) -> FeatureGenerator:
        transformer = _create_generator(self.kind)
        transformer.__dict__.update(msgspec.msgpack.decode(self.state, ext_hook=decode_array))
        return transformer


class FeatureSet(Struct, frozen=True):
    """Appends generated columns to rows like `Dataset.X`. The default appends none.

    Attributes:
        generators: In the order of their columns. Each may read the columns of the `BASIC_KINDS`.
        free_text: The dataset's columns of free text. Their values are replaced by their lengths.
    """

    generators: tuple[FittedGenerator, ...] = ()
    free_text: tuple[int, ...] = ()

    @property
    def names(self) -> list[str]:
        """The names of the generated columns."""
        return [name for generator in self.generators for name in generator.names]

    def list_sources(self, input_count: int) -> list[tuple[int, ...]]:
        """Return the indexes of the `input_count` columns that each output column depends on."""
        generated = (sources for generator in self.generators for sources in generator.sources)
        return [*((index,) for index in range(input_count)), *generated]

    def list_categorical(self, input_count: int) -> tuple[int, ...]:
        """Return the indexes of the generated categories, which follow `input_count` columns."""
        indexes: list[int] = []
        for generator in self.generators:
            indexes += (input_count + index for index in generator.categorical)
            input_count += len(generator.names)
        return tuple(indexes)

    def transform(
        self, X: np.ndarray, texts: Texts = NO_TEXTS, known: Mapping[str, np.ndarray] | None = None
    ) -> np.ndarray:
        """Return `X` with the generated columns.

        Args:
            X: Rows like `Dataset.X`.
            texts: The strings to which `X` refers.
            known: By kind, generated columns of these rows that need not be computed again.
        """
        if not (self.generators or self.free_text):
            return X
        inputs, blocks = _measure_free_text(X, self.free_text, texts), []
        for generator in self.generators:
            block = (known or {}).get(generator.kind)
            if block is None:
                block = _round_values(
                    generator.transformer.transform(_select_input(generator.kind, X, inputs), texts)
                )
            if generator.kind in BASIC_KINDS:
                inputs = np.hstack([inputs, block])
            else:
                blocks.append(block)
        return np.hstack([inputs, *blocks])

    def split_blocks(self, expanded: np.ndarray) -> dict[str, np.ndarray]:
        """Return the generated columns of `expanded`, a result of `transform`, by kind."""
        blocks, start = {}, expanded.shape[1] - len(self.names)
        for generator in self.generators:
            blocks[generator.kind] = expanded[:, start : (start := start + len(generator.names))]
        return blocks


NO_FEATURES = FeatureSet()


@dataclass(frozen=True)
class GeneratedRows:
    """Training rows with their generated columns.

    Attributes:
        features: The fitted generators.
        X: The rows' columns. Those learned from the target are cross-fitted, and so differ from
            `features.transform`.
    """

    features: FeatureSet
    X: np.ndarray


class FoldFeatures(Struct, frozen=True, tag=True):
    """One split's generators, computed once for all algorithms.

    Attributes:
        features: The generators, fitted on the training rows.
        values: By kind, the float32 columns of the training, validation and test rows, for the
            kinds that are cross-fitted. The other kinds are quick to compute.
    """

    features: FeatureSet
    values: dict[str, bytes]

    @classmethod
    def from_split(cls, data: TrainingData, split_index: int) -> Self:
        """Fit the plan of `data` on the training rows of one split."""
        split = data.splits[split_index]
        training = generate_features(data, split.train)
        features, held_out = training.features, np.concatenate([split.valid, split.test])
        parts = [training.X, features.transform(data.X[held_out], data.texts)]
        blocks = [features.split_blocks(part) for part in parts]
        values = {
            each.kind: np.vstack([part[each.kind] for part in blocks], dtype="<f4").tobytes()
            for each in features.generators
            if each.transformer.is_cross_fitted
        }
        return cls(features, values)

    def expand_rows(self, X: np.ndarray, texts: Texts) -> np.ndarray:
        """Return the split's training, validation and test rows `X` with the generated columns."""
        known = {
            kind: np.frombuffer(content, "<f4").reshape(len(X), -1)
            for kind, content in self.values.items()
        }
        return self.features.transform(X, texts, known)


class FeatureFitter:
    """Fits generators on the row indexes `rows` of `data`, starting with its basic kinds.

    Attributes:
        basic: The rows with the columns of the basic kinds, which all other generators read.
    """

    def __init__(self, data: TrainingData, rows: np.ndarray) -> None:
        self._data, self._rows, self._X = data, rows, data.X[rows]
        features = FeatureSet(free_text=data.column_types.free_text)
        self.basic = GeneratedRows(features, features.transform(self._X, data.texts))
        self._context: FitContext | None = None
        for kind in BASIC_KINDS:
            if kind in data.feature_plan.kinds:
                self.basic, self._context = self.append_kind(self.basic, kind), None

    @property
    def context(self) -> FitContext:
        """What the generators learn from."""
        from harness.features.generator import FitContext
        from harness.features.probe import ProbeRows

        if self._context is None:
            data, features, count = self._data, self.basic.features, self._X.shape[1]
            y, weight, groups, times = (
                None if values is None else values[self._rows]
                for values in (
                    data.y,
                    data.weight,
                    data.groups if data.units is None else data.units,
                    data.times,
                )
            )
            assert y is not None
            y = np.log1p(y) if data.options.log_target else y
            categorical = data.categorical + features.list_categorical(count)
            rows = ProbeRows(self.basic.X, y, weight, categorical, data.task == "classification")
            excluded = {
                j for j, name in enumerate(data.features) if name in data.feature_plan.excluded
            }
            usable = frozenset(range(self.basic.X.shape[1])) - excluded
            self._context = FitContext(rows, data.column_types, data.texts, usable, groups, times)
        return self._context

    def append_kind(self, generated: GeneratedRows, kind: str) -> GeneratedRows:
        """Fit the generator of `kind`, and return `generated` with its columns, if it has any."""
        transformer, context = _create_generator(kind), self.context
        X = _select_input(kind, self._X, self.basic.X)
        values = transformer.fit_transform(X, context.rows.y, context=context)
        if not (columns := transformer.describe_columns()):
            return generated
        names = [*self._data.list_feature_names(), *self.basic.features.names]
        sources = self.basic.features.list_sources(self._X.shape[1])
        fitted = FittedGenerator(
            kind,
            tuple(c.template.format(*(names[j] for j in c.inputs)) for c in columns),
            tuple(tuple(sorted({s for j in c.inputs for s in sources[j]})) for c in columns),
            tuple(index for index, column in enumerate(columns) if column.is_categorical),
            msgspec.msgpack.encode(vars(transformer), enc_hook=encode_array),
        )
        features = generated.features
        features = structs.replace(features, generators=(*features.generators, fitted))
        return replace(
            generated, features=features, X=np.hstack([generated.X, _round_values(values)])
        )


def generate_features(data: TrainingData, rows: np.ndarray) -> GeneratedRows:
    """Fit the generators of `data.feature_plan` on the row indexes `rows` of `data`."""
    fitter = FeatureFitter(data, rows)
    generated = fitter.basic
    for kind in data.feature_plan.kinds:
        if kind in _GENERATORS and kind not in BASIC_KINDS:
            generated = fitter.append_kind(generated, kind)
    return generated


def import_generators() -> None:
    """Import the code of all generators, so that the time of a later fit does not include that."""
    for kind in _GENERATORS:
        _create_generator(kind)


def encode_array(array: np.ndarray) -> msgspec.msgpack.Ext:
    """Return `array` as a MessagePack extension, for msgspec's `enc_hook`."""
    np.save(buffer := BytesIO(), array, allow_pickle=False)
    return msgspec.msgpack.Ext(_NPY_EXTENSION_CODE, buffer.getvalue())


def decode_array(code: int, content: memoryview) -> np.ndarray:
    """Return the array in the `content` of the extension `code`, for msgspec's `ext_hook`."""
    return np.load(BytesIO(content), allow_pickle=False)


def _create_generator(kind: str) -> FeatureGenerator:
    return resolve_name(f"{__package__}.{_GENERATORS[kind]}")()


def _select_input(kind: str, X: np.ndarray, basic: np.ndarray) -> np.ndarray:
    """Return the dataset's columns `X` for the one kind that reads free text, or else `basic`."""
    return X if kind == "text" else basic


def _measure_free_text(X: np.ndarray, columns: Sequence[int], texts: Texts) -> np.ndarray:
    """Return `X` with each index in `columns` replaced by the length of its string in `texts`."""
    X = X.copy() if columns else X
    for column in columns:
        strings, is_present = texts[column], ~np.isnan(X[:, column])
        X[is_present, column] = [len(strings[int(i)]) for i in X[is_present, column].tolist()]
    return X


def _round_values(values: np.ndarray) -> np.ndarray:
    """Round to float32, in which a fold's columns are stored, so that all paths agree."""
    return values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE).astype(np.float32)
