"""Fast custom estimators that fail in a different way at each of some learning rates."""

import os
import signal
import time
from pathlib import Path

import numpy as np

RAISES, CRASHES, HANGS, WAITS = 0.2, 0.3, 0.4, 0.5


class Shrunk:
    """Least squares with boosting's shrinkage. With a `gate`, it fails until that file exists."""

    def __init__(self, learning_rate=0.1, n_estimators=1, gate=None):
        self.learning_rate, self.n_estimators, self.gate = learning_rate, n_estimators, gate

    def fit(self, X, y):
        print("noise that must not reach the terminal")
        if self.gate and not Path(self.gate).exists():
            self._inject_failure()
        shrinkage = 1 - (1 - self.learning_rate) ** self.n_estimators
        self.center_, self.mean_ = X.mean(axis=0), y.mean()
        X -= self.center_  # in place, which must not reach other fits
        y -= self.mean_
        self.weights_ = shrinkage * np.linalg.lstsq(X, y)[0]
        return self

    def predict(self, X):
        return self.mean_ + (X - self.center_) @ self.weights_

    def _inject_failure(self):
        if self.learning_rate == RAISES:
            raise ArithmeticError("[bold]no[/bold] luck")
        if self.learning_rate == CRASHES:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.learning_rate == HANGS:
            time.sleep(600)
        if self.learning_rate == WAITS:
            Path(f"{self.gate}.waiting").touch()
            while not Path(self.gate).exists():
                time.sleep(0.05)


class Broken(Shrunk):
    def fit(self, X, y):
        raise AttributeError("injected failure")


def create_logged_table(directory, name):
    """Load a dataset, and log the number of cached fits. A file NAME.changed changes its rows."""
    directory = Path(directory)
    with (directory / "loads").open("a") as log:
        print(name, "after", len(list(directory.rglob("*.fit"))), "fits", file=log)
    random = np.random.default_rng([ord(name), (directory / f"{name}.changed").exists()])
    return random.normal(size=(60, 3)), random.normal(size=60)
