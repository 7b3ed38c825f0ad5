"""The saved-model encoding: MessagePack with explicit type tags, and no import path of ours.

A scalar is stored as it is, and any other value as `[tag, payload]`. The tags and the field names
of the tagged classes are a file format. A class may be renamed or moved, and may gain a field that
has a default. Any other change needs a new `FORMAT_VERSION`, and a migration of the earlier one.
"""

from dataclasses import fields
from io import BytesIO
from typing import Any

import msgspec
import numpy as np

from harness.config.schema import AlgorithmSpec
from harness.data.columns.schema import (
    CategoryReader,
    ColumnProfile,
    DateReader,
    NumberReader,
    Schema,
    TextReader,
)
from harness.data.columns.tokens import MissingTokens
from harness.data.table import TableOrigin
from harness.features.encoding import FoldEncoder
from harness.features.feature_set import FeatureSet
from harness.inference.intervals import IntervalModel
from harness.models.adapters.base import Adapter
from harness.models.adapters.custom import CustomEstimator
from harness.models.adapters.registry import create_adapter
from harness.models.output_transform import DecisionRule, TargetTransform
from harness.models.pipeline import Pipeline

FORMAT_VERSION = 1

_TYPE_TAGS: dict[type, str] = {
    list: "list",
    tuple: "tuple",
    frozenset: "set",
    dict: "dict",
    np.ndarray: "array",
    Schema: "schema",
    NumberReader: "number_reader",
    DateReader: "date_reader",
    CategoryReader: "category_reader",
    MissingTokens: "missing_tokens",
    TableOrigin: "table_origin",
    ColumnProfile: "column_profile",
    TextReader: "text_reader",
    FeatureSet: "features",
    FoldEncoder: "encoder",
    TargetTransform: "target_transform",
    DecisionRule: "decision_rule",
    Pipeline: "pipeline",
    IntervalModel: "interval_model",
}
_TYPES = {tag: kind for kind, tag in _TYPE_TAGS.items()}
_BIG_INTEGER = "big_integer"  # MessagePack's integers have 64 bits


def serialize_value(value: Any) -> bytes:
    """Encode `value`, which may hold scalars and the types in `_TYPE_TAGS` at any depth."""
    return msgspec.msgpack.encode({"format_version": FORMAT_VERSION, "value": _encode(value)})


def deserialize_value(content: bytes) -> Any:
    """Return the value that `serialize_value` encoded as `content`.

    Raises:
        ValueError: If a later release wrote `content`. A library that cannot load one of the
            estimators raises its own error.
    """
    document = msgspec.msgpack.decode(content)
    if (version := document["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"The model has format_version={version}; this release reads up to {FORMAT_VERSION}"
        )
    return _decode(document["value"])


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int) and abs(value) >= 2**63:
        return [_BIG_INTEGER, str(value)]
    if isinstance(value, bool | int | float | str | bytes | None):
        return value
    return [_TYPE_TAGS[type(value)], _encode_payload(value)]


def _encode_payload(value: Any) -> Any:
    match value:
        case list() | tuple():
            return [_encode(item) for item in value]
        case frozenset():
            return [_encode(item) for item in sorted(value)]
        case dict():
            return {key: _encode(item) for key, item in value.items()}
        case np.ndarray():
            np.save(stream := BytesIO(), value, allow_pickle=False)
            return stream.getvalue()
        case msgspec.Struct():
            return msgspec.to_builtins(value)
    attributes = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Pipeline):
        attributes["adapter"] = _describe_adapter(value.adapter)
        attributes["estimator"] = value.adapter.dump_model(value.estimator)
    return _encode_payload(attributes)


def _describe_adapter(adapter: Adapter) -> dict[str, str | None]:
    """Return the fields of an `AlgorithmSpec` whose adapter predicts as `adapter` does."""
    if isinstance(adapter, CustomEstimator):
        return {
            "classifier": adapter.estimators.get("classification"),
            "regressor": adapter.estimators.get("regression"),
        }
    return {"adapter": adapter.name}


def _decode(encoded: Any) -> Any:
    if not isinstance(encoded, list):
        return encoded
    tag, payload = encoded
    if tag == _BIG_INTEGER:
        return int(payload)
    kind = _TYPES[tag]
    if kind in (list, tuple, frozenset):
        return kind(map(_decode, payload))
    if kind is np.ndarray:
        return np.load(BytesIO(payload), allow_pickle=False)
    if issubclass(kind, msgspec.Struct):
        return msgspec.convert(payload, kind)
    attributes = {key: _decode(item) for key, item in payload.items()}
    if kind is Pipeline:
        adapter = create_adapter("saved_model", AlgorithmSpec(**attributes["adapter"]))
        attributes |= {"adapter": adapter, "estimator": adapter.load_model(attributes["estimator"])}
    return attributes if kind is dict else kind(**attributes)
