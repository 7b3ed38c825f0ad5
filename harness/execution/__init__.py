"""Running fits on workers that stay alive, locally or on Dask."""
