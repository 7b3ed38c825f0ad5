"""Read a file or a DataFrame, convert its columns, check it and split it."""
