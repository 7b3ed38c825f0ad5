"""Statistics computed from stored sweep results: selection, intervals, rankings and curves."""
