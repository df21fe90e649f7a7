"""The HTTP API: one loader per host that writes shared arrays, and workers that answer from them. No Spark."""
