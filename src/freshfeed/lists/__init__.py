"""Ranked lists of items: DataFrame in, DataFrame out."""

from freshfeed.lists.audience import audience, barred_items
from freshfeed.lists.item_to_item import item_lists
from freshfeed.lists.popular import item_stats, popular_lists
from freshfeed.lists.recommendations import top_n

__all__ = ["audience", "barred_items", "item_lists", "item_stats", "popular_lists", "top_n"]
