"""Refit, store and apply the recommended model."""
