"""Serve the MLflow UI on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from time import sleep

import psutil

from harness.errors import InputError
from harness.tracking.database import relocate_database
from harness.tracking.destination import LOCAL_URI, OFFLINE_ENVIRONMENT, Destination
from harness.tracking.process import TrackingError, TrackingProcess
from harness.tracking.records import LANDING_LINK_TAG, LANDING_TIME_TAG

_HOST = "127.0.0.1"
_DEFAULT_PORT = 5000


def serve_ui(destination: Destination, port: int | None, print_line: Callable[[str], None]) -> None:
    """Serve the local database until interrupted.

    Args:
        destination: The store whose `output` holds the database.
        port: The port to listen on, or None for 5000 or any free port.
        print_line: Receives status messages, and the latest sweep's URL once the server responds.

    Raises:
        InputError: If there is no database, or `port` is unavailable.
        TrackingError: If the server exits with an error.
    """
    if not destination.database.is_file() and (destination.output / "cache" / "locks").is_dir():
        with closing(TrackingProcess(destination)) as tracking:  # the first sweep is starting
            tracking.call("database.prepare_database")
    if not destination.database.is_file():
        raise InputError(
            f"There is no {destination.database}. Run a sweep first, or set output=DIRECTORY."
        )
    relocate_database(destination)
    port = _find_free_port(port)
    log = destination.output / "cache" / "ui.log"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = _start_server(destination, port, log)
    try:
        print_line("Starting MLflow. Ctrl-C stops it.")
        while server.poll() is None and _fetch_page(port, "/health") is None:
            sleep(0.1)
        if server.poll() is None:
            print_line(f"http://{_HOST}:{port}/{_get_landing_link(port)}")
        if server.wait():
            raise TrackingError(f"The MLflow server exited with an error. See {log}.")
    except KeyboardInterrupt:
        pass
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()


def _start_server(destination: Destination, port: int, log: Path) -> psutil.Popen:
    options = {
        "--backend-store-uri": LOCAL_URI,
        "--artifacts-destination": "artifacts",
        "--host": _HOST,
        "--port": str(port),
        "--workers": "1",
    }
    log.parent.mkdir(exist_ok=True)
    with log.open("wb") as log_file:
        return psutil.Popen(
            [sys.executable, "-P", "-m", "mlflow", "server", *map("=".join, options.items())],
            cwd=destination.output,
            # MLflow's job runners use 2 GB of memory, and the UI does not need them.
            env=os.environ | OFFLINE_ENVIRONMENT | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            stdout=log_file,
            stderr=subprocess.STDOUT,
        )


def _find_free_port(requested: int | None) -> int:
    for port in [_DEFAULT_PORT, 0] if requested is None else [requested]:
        with suppress(OSError, OverflowError), socket.create_server((_HOST, port)) as probe:
            return probe.getsockname()[1]
    raise InputError(f"port={requested} is unavailable. Omit `port` to use a free one.")


def _get_landing_link(port: int) -> str:
    """Return the link to the latest sweep, or an empty string if there is none."""
    response = json.loads(
        _fetch_page(port, "/api/2.0/mlflow/experiments/search?max_results=1000") or "{}"
    )
    experiment_tags = [
        {tag["key"]: tag.get("value", "") for tag in experiment.get("tags", [])}
        for experiment in response.get("experiments", [])
    ]
    links = [
        (int(tags.get(LANDING_TIME_TAG, 0)), tags.get(LANDING_LINK_TAG, ""))
        for tags in experiment_tags
    ]
    return max(links, default=(0, ""))[1]


def _fetch_page(port: int, path: str) -> bytes | None:
    connection = HTTPConnection(_HOST, port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read() if response.status == 200 else None
    except OSError, HTTPException:
        return None
    finally:
        connection.close()
