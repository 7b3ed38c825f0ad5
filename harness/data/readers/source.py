"""Read a table from its source: a file, OpenML, a loader function or a DataFrame."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from harness.config.schema import DataSpec
from harness.data.messages import format_error_line
from harness.data.readers.files import read_file
from harness.data.readers.openml import read_openml
from harness.data.table import Table, check_shape, clean_name, to_arrow_column
from harness.errors import InputError


def read_table(spec: DataSpec, cache_dir: Path, frame: pd.DataFrame | None) -> Table:
    """Read the raw table of a dataset.

    Args:
        spec: The source, in one of `path`, `openml` and `loader`, and the options for reading it.
        cache_dir: The directory in which OpenML downloads are stored.
        frame: If given, it replaces the source of `spec`.

    Returns:
        The table, before type inference.

    Raises:
        InputError: The source is not specified exactly once, or cannot be read.
    """
    sources = [key for key in ("path", "openml", "loader") if getattr(spec, key) is not None]
    if frame is not None:
        table = Table.from_frame(frame)
    elif len(sources) != 1:
        actual = f"it has {' and '.join(sources)}" if sources else "it has none"
        raise InputError(f"A dataset needs one of path, openml and loader; {actual}.")
    elif spec.path is not None:
        return read_file(spec.path, spec)
    elif spec.openml is not None:
        return read_openml(spec.openml, spec, cache_dir)
    else:
        table = _call_loader(str(spec.loader), spec.params)
    return table.drop_rows(spec.skip_lines)


def _call_loader(loader: str, params: dict[str, Any]) -> Table:
    try:
        loaded = pkgutil.resolve_name(loader)(**params)
    except Exception as error:  # the user's own code
        raise InputError(f"The loader {loader} failed: {format_error_line(error)}") from error
    if isinstance(loaded, pd.DataFrame):
        return Table.from_frame(loaded)
    if isinstance(loaded, Mapping) and {"data", "target"} <= loaded.keys():
        return _build_table(loaded["data"], loaded["target"], loaded.get("feature_names"))
    if isinstance(loaded, tuple) and len(loaded) == 2:
        return _build_table(*loaded, None)
    raise InputError(
        f"The loader {loader} returned a {type(loaded).__name__}; it must return (X, y), "
        "a Bunch or a DataFrame."
    )


def _build_table(X: Any, y: Any, feature_names: Any) -> Table:
    if np.ndim(X) != 2 or np.shape(y) not in ((np.shape(X)[0],), (np.shape(X)[0], 1)):
        raise InputError(
            f"X has shape {np.shape(X)} and y has shape {np.shape(y)}; X must be a matrix, "
            "and y must have one value for each of its rows."
        )
    if hasattr(X, "toarray"):
        check_shape(*X.shape)
        X = X.toarray()
    features = Table.from_frame(
        X if isinstance(X, pd.DataFrame) else pd.DataFrame(X, columns=feature_names)
    )
    target = y if isinstance(y, pd.Series) else pd.DataFrame(y).iloc[:, 0]
    name = clean_name(target.name) if isinstance(target.name, str) else "target"
    return Table(
        (*features.header, name),
        (*features.columns, to_arrow_column(target)),
        target=len(features.columns),
    )
