"""What each person likes: DataFrame in, DataFrame out."""

from freshfeed.profiles.feedback import implicit_feedback, with_min_rating
from freshfeed.profiles.interests import fold, interest_sums, strongest_interests
from freshfeed.profiles.people import alias_owners, groups, merge_aliases

__all__ = [
    "alias_owners",
    "fold",
    "groups",
    "implicit_feedback",
    "interest_sums",
    "merge_aliases",
    "strongest_interests",
    "with_min_rating",
]
