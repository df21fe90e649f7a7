"""The programs that Freshfeed finds, fetches or starts on this machine."""
