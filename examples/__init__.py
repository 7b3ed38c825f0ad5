"""Boosting in plain NumPy, to read and to step through in a debugger."""
