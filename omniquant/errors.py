"""The exception that the command line reports as a message instead of a traceback."""


class OmniQuantError(ValueError):
    """Invalid input or a missing prerequisite. The message is one line: the cause, then a hint."""


def summarize_error(error: Exception) -> str:
    """Returns the first line of ``error`` without a final period, or else its class name."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
