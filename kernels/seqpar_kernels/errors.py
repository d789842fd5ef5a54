"""The exception that reports a user's mistake."""


class UsageError(ValueError):
    """A bad argument, file or model. The command line prints only its message, whereas other errors get a traceback."""
