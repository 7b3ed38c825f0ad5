"""Log sweeps to MLflow. No other package imports MLflow."""
