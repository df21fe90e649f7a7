"""The funnel, as functions of user and item arrays; and `Published`, which answers from Redis alone."""

from freshfeed.feed.published import MAX_ITEMS, Json, Published

__all__ = ["MAX_ITEMS", "Json", "Published"]
