import pytest

from harness.inference import model_store
from tests.inference.sweeps import InlineProcess


@pytest.fixture(autouse=True)
def inline_refits(monkeypatch):
    monkeypatch.setattr(model_store, "ChildProcess", InlineProcess)
