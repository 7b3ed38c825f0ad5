"""Run one task in a worker: fit, stop early and score."""
