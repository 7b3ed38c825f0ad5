# An existing Dask cluster. Needs the dask extra.
kind: dask
address: null
