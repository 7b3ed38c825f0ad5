"""Download from a loopback server that imitates OpenML."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from harness.config import openml
from harness.config.schema import DataSpec, SplitSpec
from harness.data.loading import load_dataset
from harness.errors import InputError
from harness.search.plan import SweepPlan
from tests.data.checks.issues import list_messages
from tests.data.tables import get_feature, load_table
from tests.sweeps import build_config

ATTRIBUTE_TYPES = {
    "key": "real",
    "x": "integer",
    "t": 'date "ddMMyyyy"',
    "y": "{007,7}",
    "c": "{a,b}",
}
ARFF = "\n".join(
    [
        "@relation r",
        *(f"@attribute {name} {kind}" for name, kind in ATTRIBUTE_TYPES.items()),
        "@data",
        *(
            f"{row / 3},{row / 8},0{row % 7 + 1}011970,{'00' * (row % 2)}7,{'ab'[row % 3 > 0]}"
            for row in range(40)
        ),
    ]
)


def build_splits_arff(repeat_count):
    """Return two folds of the 40 rows: by parity in repeat 0, and by halves in later repeats."""
    header = ["@relation splits", "", "@attribute type {TRAIN,TEST}"]
    header += [f"@attribute {name} numeric" for name in ("rowid", "repeat", "fold")]
    rows = [
        f"{'TEST' if (row // 20 if repeat else row % 2) == fold else 'TRAIN'},{row},{repeat},{fold}"
        for repeat in range(repeat_count)
        for fold in range(2)
        for row in reversed(range(40))
    ]
    return "\n".join([*header, "", "@data", *rows, ""])


def build_task(task_id, type_id, target, root):
    source = {"data_set_id": "7", "target_feature": target}
    procedure = {"id": "1", "type": "crossvalidation", "data_splits_url": f"{root}/splits.arff"}
    inputs = [
        {"name": "source_data", "data_set": source},
        {"name": "estimation_procedure", "estimation_procedure": procedure},
        {"name": "evaluation_measures", "evaluation_measures": {"evaluation_measure": []}},
    ]
    task_type = {1: "Supervised Classification", 2: "Supervised Regression", 5: "Clustering"}
    task = {"task_id": str(task_id), "task_type_id": str(type_id), "task_type": task_type[type_id]}
    return json.dumps({"task": task | {"input": inputs}})


@pytest.fixture
def server(monkeypatch):
    """Serve dataset 7 and two suites. Each (status, body) in `failures[path]` is sent first."""
    requested_paths, failures = [], {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            pending = failures.get(self.path)
            status, body = pending.pop(0) if pending else (200, bodies[self.path])
            if status is not None:  # None closes the connection without a response
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    http_server = HTTPServer(("127.0.0.1", 0), Handler)
    root = f"http://127.0.0.1:{http_server.server_port}"
    description = {"id": "7", "name": "toy v1.0", "url": f"{root}/7.arff"}
    description["md5_checksum"] = hashlib.md5(ARFF.encode()).hexdigest()
    features = [
        {"index": str(index), "name": name, "is_target": str(name == "y").lower()}
        | {"is_ignore": "false", "is_row_identifier": str(name == "key").lower()}
        for index, name in enumerate(ATTRIBUTE_TYPES)
    ]
    bodies = {
        "/data/7": json.dumps({"data_set_description": description}),
        "/data/features/7": json.dumps({"data_features": {"feature": features}}),
        "/7.arff": ARFF,
        "/study/toy-v0.1": json.dumps({"study": {"id": "3", "tasks": {"task_id": ["11", "12"]}}}),
        "/study/4": json.dumps({"study": {"id": "4", "tasks": {"task_id": "13"}}}),
        "/task/11": build_task(11, 1, "c", root),
        "/task/12": build_task(12, 2, "x", root),
        "/task/13": build_task(13, 5, "x", root),
        "/splits.arff": build_splits_arff(3),
    }
    monkeypatch.setattr(openml, "_API_URL", root)
    monkeypatch.setattr(openml, "_RETRY_DELAYS_S", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
    yield SimpleNamespace(requested_paths=requested_paths, bodies=bodies, failures=failures)
    http_server.shutdown()
    http_server.server_close()


def load_openml(data_id, directory):
    return load_dataset("t", DataSpec(openml=data_id), SplitSpec(), 0, directory / "cache")


def test_a_download_is_read_like_a_local_file(server, tmp_path, write):
    dataset = load_openml(7, tmp_path)
    assert (dataset.target, dataset.classes) == ("y", ("007", "7"))
    assert (dataset.features, dataset.categorical) == (("x", "t", "c"), (2,))
    assert get_feature(dataset, "x")[:3].tolist() == [0, 0.125, 0.25]
    assert get_feature(dataset, "t")[:3].tolist() == [0, 1, 2]
    assert (
        dataset.fingerprint
        == load_table(write(ARFF, "t.arff"), target="y", drop=["key"]).fingerprint
    )


def test_a_dataset_is_downloaded_once(server, tmp_path):
    assert load_openml(7, tmp_path).fingerprint == load_openml(7, tmp_path).fingerprint
    assert server.requested_paths == ["/data/7", "/data/features/7", "/7.arff"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            '{"error": {"code": 112, "message": "No access", "additional_information": "Private"}}',
            "No access: Private (HTTP 412, OpenML code 112)",
        ),
        (
            "<oml:error>\n<oml:code>111</oml:code><oml:message>Unknown dataset</oml:message>",
            "Unknown dataset (HTTP 412, OpenML code 111)",
        ),
        ("[1]", "HTTP 412 Precondition Failed"),
    ],
)
def test_a_412_shows_the_explanation_and_is_not_retried(body, expected, server, tmp_path):
    server.failures["/data/8"] = [(412, body)]
    with pytest.raises(InputError) as caught:
        load_openml(8, tmp_path)
    assert str(caught.value) == f"Cannot fetch OpenML dataset 8: {expected}"
    assert server.requested_paths == ["/data/8"]


@pytest.mark.parametrize("failure", [(503, ""), (429, ""), (None, ""), (200, "truncated")])
def test_a_transient_failure_of_any_request_is_retried(failure, server, tmp_path):
    server.failures.update({path: [failure] * 3 for path in server.bodies})
    assert len(load_openml(7, tmp_path).y) == 40
    assert len(server.requested_paths) == 12


def test_a_persistent_failure_is_reported_and_not_cached(server, tmp_path):
    server.failures["/7.arff"] = [(200, ARFF[:-30])] * 4
    with pytest.raises(InputError, match=r"4 attempts failed.*MD5"):
        load_openml(7, tmp_path)
    assert len(load_openml(7, tmp_path).y) == 40


def test_status_error_and_warning_are_shown_from_the_cache_too(server, tmp_path):
    response = json.loads(server.bodies["/data/7"])
    fields = {"status": "deactivated", "error": "Invalid ARFF", "warning": "Duplicate of 6"}
    response["data_set_description"] |= fields
    server.bodies["/data/7"] = json.dumps(response)
    for _ in range(2):
        messages = " ".join(list_messages(load_openml(7, tmp_path), "warning"))
        assert all(text in messages for text in fields.values())


def test_a_file_url_that_is_not_http_is_rejected(server, tmp_path, write):
    response = json.loads(server.bodies["/data/7"])
    response["data_set_description"]["url"] = write(ARFF, "t.arff").as_uri()
    server.bodies["/data/7"] = json.dumps(response)
    with pytest.raises(InputError, match="expected http or https"):
        load_openml(7, tmp_path)


def load_suite(output, *overrides):
    plan = SweepPlan(build_config("suite=openml:toy-v0.1", f"output={output}", *overrides))
    return {name: plan.load_dataset(name) for name in plan.dataset_names}


def test_a_suite_has_its_tasks_targets_and_splits(server, tmp_path):
    datasets = load_suite(tmp_path, "cv.repeats=2", "datasets.toy_v1_0_12.drop=[y,t]")
    assert {name: (each.target, each.task) for name, each in datasets.items()} == {
        "toy_v1_0": ("c", "classification"),
        "toy_v1_0_12": ("x", "regression"),
    }
    expected = {
        (0, 0): range(0, 40, 2),
        (0, 1): range(1, 40, 2),
        (1, 0): range(20),
        (1, 1): range(20, 40),
    }
    for dataset in datasets.values():
        assert [(split.repeat, split.fold) for split in dataset.splits] == list(expected)
        for split, test_rows in zip(dataset.splits, expected.values(), strict=True):
            assert split.test.tolist() == list(test_rows)
            assert sorted([*split.train, *split.valid, *split.test]) == list(range(40))
            assert len(split.valid) == 4


def test_official_splits_skip_rows_without_a_target(server, tmp_path):
    overrides = "datasets.toy_v1_0_12.drop=[y,t]", "datasets.toy_v1_0_12.missing=[0.25]"
    dataset = load_suite(tmp_path, *overrides)["toy_v1_0_12"]
    assert dataset.rows[dataset.splits[0].test].tolist() == [0, *range(4, 40, 2)]


def test_an_interrupted_suite_resumes_and_then_needs_no_request(server, tmp_path):
    server.failures["/task/12"] = [(503, "")] * 4
    with pytest.raises(InputError, match="Cannot fetch OpenML task 12: 4 attempts failed"):
        load_suite(tmp_path)
    server.failures["/splits.arff"] = [(200, server.bodies["/splits.arff"][:-26]), (200, "<html>")]
    assert len(load_suite(tmp_path, "cv.repeats=3")["toy_v1_0"].splits[-1].test) == 20
    for path in ("/study/toy-v0.1", "/task/11", "/7.arff"):
        assert server.requested_paths.count(path) == 1
    server.requested_paths.clear()
    load_suite(tmp_path)
    assert server.requested_paths == []


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["suite=openml:4"], "task 13: its type is 'Clustering'"),
        (["suite=openml:5"], r"suite 5: Study does not exist \(HTTP 412, OpenML code 601\)"),
        (["suite=openml:"], "needs an alias or an id"),
        (["cv.time=t"], "task 11 has its own splits"),
    ],
)
def test_an_unusable_suite_is_refused(overrides, expected, server, tmp_path):
    body = '{"error": {"code": "601", "message": "Study does not exist"}}'
    server.failures["/study/5"] = [(412, body)]
    with pytest.raises(InputError, match=expected):
        load_suite(tmp_path, *overrides)
