"""The base of every error whose message is written for the user."""


class SwarmgateError(Exception):
    """Names a cause and a cure. Commands print it without a traceback."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__
