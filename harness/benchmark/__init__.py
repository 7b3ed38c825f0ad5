"""Rank algorithms over many datasets: `+sweep=benchmark`."""

MANIFEST_NAME = "benchmark.json"  # distinguishes a benchmark's directory from a sweep's
