"""What the DAGs share. None of it imports Freshfeed, which Airflow's environment does not have."""
