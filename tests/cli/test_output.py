import pytest

from omniquant.cli.output import print_table


def test_print_table_aligns_columns_without_trailing_spaces(capsys):
    print_table([("w3g128", 1.5), ("fp16", 10.25)], ("scheme", "GiB"), right_align_values=True)
    print_table([("kl", "0.1 +/- 0.01"), ("tokens", 16), ("examples", "")])
    assert capsys.readouterr().out.splitlines() == [
        "scheme    GiB",
        "w3g128    1.5",
        "fp16    10.25",
        "kl        0.1 +/- 0.01",
        "tokens    16",
        "examples",
    ]


@pytest.mark.parametrize("terminal_type", ["xterm", "dumb"])
def test_print_table_never_wraps_or_interprets_text(capsys, monkeypatch, terminal_type):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": terminal_type}.items():
        monkeypatch.setenv(name, value)
    text = "[bold]task[/bold] [/x] :smile: 42" + " long" * 100
    print_table([(text, "1")])
    assert tuple(capsys.readouterr()) == (f"{text}  1\n", "")
