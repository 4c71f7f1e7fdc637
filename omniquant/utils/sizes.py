"""Parses and formats sizes in bytes."""

import re
from decimal import Decimal

from omniquant.errors import OmniQuantError

_UNIT_BYTES = {"b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for infix, base in (("", 1000), ("i", 1024))
}
# pydantic's ByteSize matches only a prefix, and so reads "7,5GB" as 7 bytes.
_SIZE_PATTERN = re.compile(rf"(\d{{1,18}}(?:\.\d*)?|\.\d+) *({'|'.join(_UNIT_BYTES)})")


def parse_size(size: str | int, option_name: str) -> int:
    """Returns the bytes of ``size``: a number of bytes, or text with a unit such as "7.5GiB".

    Raises:
        OmniQuantError: ``size`` is malformed or not positive. The message names ``option_name``.
    """
    size_bytes = 0
    if not isinstance(size, str):
        size_bytes = int(size)
    elif match := _SIZE_PATTERN.fullmatch(size.strip().lower()):
        size_bytes = int(Decimal(match[1]) * _UNIT_BYTES[match[2]])
    if size_bytes < 1:
        raise OmniQuantError(
            f"{option_name} is {size!r}; pass a positive size in B, MB, MiB, GB or GiB, such as "
            "8GiB."
        )
    return size_bytes


def format_size(size_bytes: int) -> str:
    """Returns ``size_bytes`` as text such as "57.0 MiB" or "3.25 GiB"."""
    if size_bytes < 2**30:
        return f"{size_bytes / 2**20:.1f} MiB"
    return f"{size_bytes / 2**30:.2f} GiB"
