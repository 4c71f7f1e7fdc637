import pytest

from omniquant.models.license import read_license_metadata


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("---\nlicense: mit\ntags: [a]\n---\n# Model", {"license": "mit"}),
        ("---\r\nlicense:\r\n- mit\r\n---\r\n", {"license": "mit"}),
        (
            "---\nlicense: other\nlicense_name: qwen\nlicense_link: LICENSE\n---\n",
            {"license": "other", "license_name": "qwen", "license_link": "LICENSE"},
        ),
        ("---\nlicense: [\n---\n", {}),
        ("# No metadata", {}),
        (None, {}),
    ],
)
def test_read_license_metadata_parses_local_card(tmp_path, card, expected):
    if card is not None:
        (tmp_path / "README.md").write_bytes(card.encode())
    assert read_license_metadata(tmp_path) == expected
