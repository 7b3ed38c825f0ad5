"""Numba support: compilation, intrinsics and threads. It does not depend on the tree code."""
