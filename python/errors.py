"""The exception for every failure that a user can cause."""


class Error(Exception):
    """Bad input, or a request that kpad cannot meet. The message names the place and the cause."""
