"""The histogram tree engine that all four estimators share."""
