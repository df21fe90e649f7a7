"""The state of items and users, and its updates. Time is always an argument, and nothing here does network I/O."""
