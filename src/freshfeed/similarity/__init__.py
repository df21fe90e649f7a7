"""Kernels: arrays in, arrays out, and no Spark."""
