from omniquant.publishing.checksummed_files import is_replaceable, write_with_checksum


def test_write_with_checksum_replaces_symlink_instead_of_its_target(tmp_path):
    target, link = tmp_path / "blob", tmp_path / "README.md"
    write_with_checksum(target, "old")
    link.symlink_to(target)
    assert is_replaceable(link)

    write_with_checksum(link, "new")
    assert link.read_text().startswith("new")
    assert target.read_text().startswith("old")
    assert set(tmp_path.iterdir()) == {target, link}
