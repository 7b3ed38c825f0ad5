"""Compare boosting algorithms over learning rates and tree counts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from harness.errors import InputError

if TYPE_CHECKING:
    from harness.api import Sweep, sweep
    from harness.benchmark.results import Benchmark
    from harness.inference.prepared import Prepared

__all__ = ["Benchmark", "InputError", "Prepared", "Sweep", "sweep"]


def __getattr__(name: str) -> Any:
    """Import `name` lazily, so that the command line and its workers start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    module = "harness.inference.prepared" if name == "Prepared" else "harness.api"
    return getattr(import_module(module), name)
