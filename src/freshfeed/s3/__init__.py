"""A lake on S3: one set of options for all its clients, and the lock that S3's log store lacks."""
