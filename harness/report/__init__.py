"""Present a sweep's results as text, tables and charts."""
