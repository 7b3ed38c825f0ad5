import warnings

import pytest


@pytest.fixture(autouse=True)
def _warnings_as_errors():
    with warnings.catch_warnings(action="error"):
        yield


@pytest.fixture
def write(tmp_path):
    def write_file(content, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write_file
