"""The batch runtime: jobs that read the lake, call the transforms and write."""
