"""The error for a user's mistake."""


class UsageError(ValueError):
    """A bad argument, file or model. Its message is all that the command line shows; other errors keep a traceback."""
