"""Grid and hyperparameter search, by ask and tell."""
