"""Escapes text from users and models for Markdown."""

import re


def escape_markdown(text: object) -> str:
    """Returns ``text`` on one line, with Markdown's special characters escaped."""
    return re.sub(r"([\\`*_\[\]<>|&#!~$@:])", r"\\\1", " ".join(str(text).split()))


def fence_code(text: str) -> str:
    """Returns a code block whose fence is longer than any run of backticks in ``text``."""
    fence = "`" * (1 + max(map(len, ["``", *re.findall("`+", text)])))
    return f"{fence}text\n{text}\n{fence}"
