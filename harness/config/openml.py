"""Call OpenML's REST API, and look up the tasks of a suite. Each response is requested once."""

import json
import re
import time
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import urlopen

from harness.errors import InputError

_API_URL = "https://www.openml.org/api/v1/json"
_TIMEOUT_S = 60
_RETRY_DELAYS_S = (0.5, 1, 2)
_MAX_ERROR_BYTES = 2**16
_TASK_TYPES = {1: "classification", 2: "regression"}  # by OpenML's `task_type_id`


class CorruptDownloadError(Exception):
    """A response differs from what OpenML describes, so the request is repeated."""


_TRANSIENT_ERRORS = (
    URLError,
    ConnectionError,
    TimeoutError,
    HTTPException,
    json.JSONDecodeError,
    CorruptDownloadError,
)


class OpenMLTask(NamedTuple):
    """A supervised task.

    Attributes:
        name: Its dataset's name.
        data_id: Its dataset's id.
        target: The column to predict.
        task: "classification" or "regression".
        splits_url: The URL of its splits, an ARFF file.
    """

    name: str
    data_id: int
    target: str
    task: str
    splits_url: str


def list_suite_datasets(suite: str, cache_dir: Path) -> dict[str, dict[str, Any]]:
    """Return the `data` keys of each task of an OpenML suite, by the name of its dataset.

    Args:
        suite: The suite's alias or id.
        cache_dir: The directory in which responses are stored.

    Raises:
        InputError: If a request fails, or a task is neither classification nor regression.
    """
    if not re.fullmatch(r"\w[\w.-]*", suite, re.ASCII):
        raise InputError(
            f"suite=openml:{suite} needs an alias or an id, as in suite=openml:tabarena-v0.1."
        )

    def download_task_ids() -> list[int]:
        if not (tasks := fetch_json(f"study/{suite}")["study"].get("tasks")):
            raise InputError("it has no tasks.")
        return list(map(int, _to_list(tasks["task_id"])))

    datasets = {}
    for task_id in _load_cached("suite", suite, cache_dir, download_task_ids):
        task = load_task(task_id, cache_dir)
        name = re.sub(r"[^\w-]+", "_", task.name)  # so that datasets.NAME.KEY is a valid override
        datasets[f"{name}_{task_id}" if name in datasets else name] = {
            "openml": task.data_id,
            "openml_task": task_id,
            "target": task.target,
            "task": task.task,
            "cv": {"independent": True},  # the task's splits settle how the rows are treated
        }
    return datasets


def load_task(task_id: int, cache_dir: Path) -> OpenMLTask:
    """Return the task `task_id`, from `cache_dir` if it is stored there, or raise InputError."""

    def download_task() -> OpenMLTask:
        description = fetch_json(f"task/{task_id}")["task"]
        if not (task := _TASK_TYPES.get(int(description["task_type_id"]))):
            raise InputError(
                f"its type is {description['task_type']!r}; expected classification or regression."
            )
        inputs = {item["name"]: item for item in description["input"]}
        source = inputs["source_data"]["data_set"]
        data_id = int(source["data_set_id"])
        name = fetch_json(f"data/{data_id}")["data_set_description"]["name"]
        url = inputs["estimation_procedure"]["estimation_procedure"]["data_splits_url"]
        return OpenMLTask(str(name), data_id, source["target_feature"], task, url)

    return OpenMLTask(*_load_cached("task", task_id, cache_dir, download_task))


def fetch_json(path: str) -> Any:
    """Return the API's response to `path`, such as "data/61"."""
    return fetch_url(f"{_API_URL}/{path}", json.load)


def fetch_url(url: str, read_response: Callable[[IO[bytes]], Any]) -> Any:
    """Return `read_response` of the response to `url`, retrying after a transient failure.

    Raises:
        InputError: With a clause that has OpenML's explanation, if it gave one.
    """
    if urlsplit(url).scheme not in ("http", "https"):
        raise InputError(f"the URL of its file is {url!r}; expected http or https.")
    for delay_s in (0, *_RETRY_DELAYS_S):
        time.sleep(delay_s)
        try:
            with urlopen(url, timeout=_TIMEOUT_S) as response:
                return read_response(response)
        except HTTPError as error:
            with error:
                failure = _describe_http_error(error)
            if error.code < 500 and error.code not in (408, 429):
                raise InputError(failure) from error
        except _TRANSIENT_ERRORS as error:
            failure = str(error) or type(error).__name__
    raise InputError(f"{len(_RETRY_DELAYS_S) + 1} attempts failed; the last with: {failure}")


def download_once(path: Path, subject: str, download: Callable[[Path], object]) -> None:
    """Create the file or directory `path` atomically, unless it exists.

    Args:
        path: The destination.
        subject: What is downloaded, for the error message: "dataset 61".
        download: Writes to the temporary path that it is given.

    Raises:
        InputError: If `download` raises any error.
    """
    if path.exists():
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as temporary_directory:
            download(staging := Path(temporary_directory) / path.name)
            if not path.exists():  # a concurrent sweep may have created it
                staging.replace(path)
    except Exception as error:  # the network, the disk, or an unexpected response
        cause = f"the response lacks {error}." if isinstance(error, KeyError) else str(error)
        raise InputError(f"Cannot fetch OpenML {subject}: {' '.join(cause.split())}") from error


def _load_cached(kind: str, name: object, cache_dir: Path, download: Callable[[], Any]) -> Any:
    path = cache_dir / f"{kind}s" / f"{name}.json"
    download_once(path, f"{kind} {name}", lambda file: file.write_text(json.dumps(download())))
    return json.loads(path.read_bytes())


def _to_list(value: Any) -> list[Any]:
    """OpenML converts XML to JSON, so a list of one element arrives as that element."""
    return value if isinstance(value, list) else [value]


def _describe_http_error(error: HTTPError) -> str:
    """Return the HTTP status, and the explanation in the JSON or XML body if there is one."""
    body = error.read(_MAX_ERROR_BYTES).decode(errors="replace")
    try:
        fields = dict(json.loads(body)["error"])
    except ValueError, LookupError, TypeError:
        fields = dict(re.findall(r"<oml:(\w+)>([^<]+)</", body))
    texts = [str(fields[key]) for key in ("message", "additional_information") if fields.get(key)]
    if not texts:
        return f"HTTP {error.code} {error.reason}"
    explanation = ": ".join(texts)[:300]
    return f"{explanation} (HTTP {error.code}, OpenML code {fields.get('code', 'unknown')})"
