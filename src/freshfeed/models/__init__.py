"""Rankers: arrays in, arrays out. Scoring needs neither XGBoost nor MLflow."""
