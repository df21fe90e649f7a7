"""The sums that the stream keeps: counters, pair counts, factors and the lists made of them.

Each step reads through `Tables` and returns its changes as data, so Redis and the backtest run the same code.
"""
