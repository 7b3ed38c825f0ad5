"""The fit cache, and a sweep's results directory."""
