"""Real MLflow stores and servers for tests, and queries on them."""

import os
import socket
import subprocess
import sys
from base64 import b64encode
from collections import Counter
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.request import urlopen

import psutil
from mlflow import MlflowClient
from mlflow.entities import ViewType

from harness.analysis.leaderboard import build_leaderboards
from harness.tracking.destination import OFFLINE_ENVIRONMENT
from harness.tracking.sweep_logger import SweepLogger
from tests.sweeps import wait_until


def create_client(output):
    return MlflowClient(f"sqlite:///{output / 'mlflow.db'}")


def search_runs(client, name, query="", view_type=ViewType.ACTIVE_ONLY):
    experiment_id = client.get_experiment_by_name(name).experiment_id
    return client.search_runs([experiment_id], query, view_type)


def list_run_ids(client, name):
    """Return the ids of all runs of experiment `name`, including deleted ones."""
    return {run.info.run_id for run in search_runs(client, name, view_type=ViewType.ALL)}


def get_summary(client, name):
    (summary,) = search_runs(client, name, "tags.level = 'summary'")
    return summary


def count_runs(client, name):
    return Counter((run.data.tags["level"], run.info.status) for run in search_runs(client, name))


def publish_results(tracking, results):
    sweep_logger, boards = SweepLogger(tracking), build_leaderboards(results)
    sweep_logger.log_runs(results, boards)
    return sweep_logger.finish(results, boards)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def start_mlflow_server(directory, port):
    """Serve a database and an artifact store in `directory`."""

    def is_healthy():
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True

    options = f"--backend-store-uri sqlite:///mlflow.db --host 127.0.0.1 --port {port} --workers 1"
    server = psutil.Popen(
        [
            sys.executable,
            "-m",
            "mlflow",
            "server",
            *options.split(),
            "--artifacts-destination=store",
        ],
        cwd=directory,
        env=os.environ | OFFLINE_ENVIRONMENT | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        wait_until(is_healthy)
        yield
    finally:
        for process in [*server.children(recursive=True), server]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


@contextmanager
def start_auth_proxy(port, upstream_port, password):
    """Serve a proxy with basic authentication. Requests hang while the yielded event is clear."""
    expected = f"Basic {b64encode(f'me:{password}'.encode()).decode()}"
    responsive = Event()
    responsive.set()

    class Proxy(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not responsive.is_set():
                responsive.wait()
                return
            if self.headers.get("Authorization") != expected:
                self.send_error(401)
                return
            with closing(HTTPConnection("127.0.0.1", upstream_port)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                content = response.read()
            self.send_response(response.status)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Proxy) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield responsive
        finally:
            responsive.set()
            server.shutdown()
