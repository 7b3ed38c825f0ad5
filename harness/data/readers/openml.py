"""Download an OpenML dataset once, and read it as an ARFF file."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from harness.config.openml import CorruptDownloadError, download_once, fetch_json, fetch_url
from harness.config.schema import DataSpec
from harness.data.readers.files import read_file
from harness.data.table import Table, check_bytes


def read_openml(data_id: int, spec: DataSpec, cache_dir: Path) -> Table:
    """Read an OpenML dataset, without the columns that OpenML marks as ignored or as row ids.

    Args:
        data_id: The dataset's id on OpenML.
        spec: The options for reading its ARFF file.
        cache_dir: The directory in which downloads are stored.

    Returns:
        The table, with OpenML's target and its status, error and warning texts.

    Raises:
        InputError: The download failed. The message has OpenML's explanation, if it gave one.
    """
    directory = cache_dir.absolute() / str(data_id)
    download_once(directory, f"dataset {data_id}", partial(_download_dataset, data_id))
    table = read_file(str(directory / "data.arff"), spec)
    features = [
        feature
        for feature in json.loads((directory / "features.json").read_bytes())
        if feature["is_target"] == "true"
        or "true" not in (feature["is_ignore"], feature["is_row_identifier"])
    ]
    targets = [index for index, feature in enumerate(features) if feature["is_target"] == "true"]
    return replace(
        table.select_columns([int(feature["index"]) for feature in features]),
        target=targets[0] if len(targets) == 1 else None,
        warnings=tuple(_read_status_messages(data_id, directory)),
    )


def _read_status_messages(data_id: int, directory: Path) -> list[str]:
    path = directory / "description.json"
    description = json.loads(path.read_bytes()) if path.exists() else {}
    messages = []
    if (status := description.get("status", "active")) != "active":
        messages.append(f"OpenML dataset {data_id} has the status {status!r}; it may be faulty.")
    for field in ("error", "warning"):
        if text := description.get(field):
            messages.append(f"OpenML's {field} for dataset {data_id}: {' '.join(text.split())}")
    return messages


def _download_dataset(data_id: int, directory: Path) -> None:
    description = fetch_json(f"data/{data_id}")["data_set_description"]
    features = fetch_json(f"data/features/{data_id}")["data_features"]["feature"]
    directory.mkdir()
    (directory / "description.json").write_text(json.dumps(description))
    (directory / "features.json").write_text(json.dumps(features))
    save = partial(_save_file, directory / "data.arff", description["md5_checksum"])
    fetch_url(description["url"], save)


def _save_file(path: Path, expected_md5: str, response: IO[bytes]) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with path.open("wb") as file:
        while block := response.read(2**20):
            digest.update(block)
            file.write(block)
            check_bytes(file.tell())
    if digest.hexdigest() != expected_md5:
        raise CorruptDownloadError(
            f"the file's MD5 is {digest.hexdigest()}; expected {expected_md5}"
        )
