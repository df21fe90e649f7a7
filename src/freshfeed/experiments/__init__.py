"""Experiment reports. Spark reduces the log to a few sums per arm, and plain functions do the statistics."""
