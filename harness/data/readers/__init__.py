"""Read each supported source into a table of raw columns."""
