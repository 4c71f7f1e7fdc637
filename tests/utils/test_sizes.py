import pytest

from omniquant.errors import OmniQuantError
from omniquant.utils.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("8GiB", 8 * 2**30),
        (" 8 gb ", 8 * 10**9),
        ("8.2GB", 8_200_000_000),
        (".5MiB", 2**19),
        ("500MB", 5 * 10**8),
        ("7B", 7),
        (4096, 4096),
    ],
)
def test_parse_size_applies_unit(size, expected):
    assert parse_size(size, "--size") == expected


@pytest.mark.parametrize("size", ["8", "", "7,5GB", "-1GB", "0GiB", "1e9B", "8GiB free", "GB", 0])
def test_parse_size_rejects_ambiguous_or_empty_size(size):
    with pytest.raises(OmniQuantError, match=r"--size is .* such as 8GiB"):
        parse_size(size, "--size")


def test_format_size_switches_unit_at_one_gibibyte():
    assert [format_size(57 * 2**20), format_size(2**30)] == ["57.0 MiB", "1.00 GiB"]
