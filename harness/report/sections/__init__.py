"""The report's sections. Each module builds one section's text, tables and charts."""
