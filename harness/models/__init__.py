"""Estimator specifications, library adapters and the fitted pipeline."""
