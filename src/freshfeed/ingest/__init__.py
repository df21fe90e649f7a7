"""From users' files and tables to valid rows."""
