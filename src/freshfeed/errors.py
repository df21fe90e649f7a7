"""What is meant for the user's eyes: errors, and lines of progress."""

from collections.abc import Callable

Say = Callable[[str], None]


class FreshfeedError(Exception):
    """Something that the user can mend. The message names the cause and what to do next."""


class GapError(FreshfeedError):
    """Redis has lost a part of the sums, so they must be rebuilt."""


class TooFewSamplesError(FreshfeedError):
    """No model can be trained yet."""
