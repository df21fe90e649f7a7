"""VK's list builder, on arrays: candidates, relevance as the filter, attractiveness as the ranker.

The nightly job, the near-line refresh and the backtest run this same code.
"""
