"""The one error that is meant for the user's eyes."""


class FreshfeedError(Exception):
    """Something that the user can mend. The message names the cause and what to do next."""
