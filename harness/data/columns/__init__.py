"""Type inference and parsing of columns: numbers, dates, categories and the target."""
