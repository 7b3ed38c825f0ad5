import os
import sys

import pytest

# Before any library loads: the suite runs in parallel, and must reach no outside server.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
# The tests start hundreds of processes, and each would compile our source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_runtest_setup(item):
    if "catboost" in item.nodeid and sys.version_info >= (3, 15):
        pytest.skip("CatBoost has no build for this Python")
