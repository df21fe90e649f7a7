"""Freshfeed: an open feed recommender on Spark, Delta and Redis."""
