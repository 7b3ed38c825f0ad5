from contextlib import closing

import pytest

from harness.tracking.destination import Destination
from harness.tracking.process import TrackingProcess


@pytest.fixture(scope="session")
def local_tracking(tmp_path_factory):
    """One process and database for all tests. Each test uses its own experiment."""
    destination = Destination.from_config(tmp_path_factory.mktemp("local"), None)
    with closing(TrackingProcess(destination)) as tracking:
        yield tracking
