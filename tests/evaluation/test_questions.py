import json

import pytest

from omniquant.errors import OmniQuantError
from omniquant.evaluation.questions import Question, load_questions

SYSTEM = {"role": "system", "content": "Be brief"}
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
ONE = {"role": "user", "content": "One?"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.txt", "\ufeffOne?\r\n\r\n  Two?\r\n"),
        ("q.jsonl", '{"question_id": 1, "text": "One?"}\n{"turns": ["Two?"]}\n'),
        ("q.json", '["One?", {"prompt": "Two?"}]'),
        ("q.csv", "\ufeffID;Question\r\n1;One?\r\n;\r\n2; Two?\r\n"),
    ],
)
def test_load_questions_parses_each_format(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert load_questions(tmp_path / name) == [Question(("One?",)), Question(("Two?",))]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"turns": ["One?", "Two?"]}, Question(("One?", "Two?"))),
        ({"turns": [{"content": "One?"}], "system": "Be brief"}, Question(("One?",), [SYSTEM])),
        ({"instruction": "Add", "input": "1 + 1", "output": "2"}, Question(("Add\n\n1 + 1",))),
        ({"prompt": [SYSTEM, ONE]}, Question(("One?",), [SYSTEM])),
        (
            {"messages": [SYSTEM, *CHAT, ONE, CHAT[1]], "tools": [{"name": "add"}]},
            Question(("One?",), [SYSTEM, *CHAT], [{"name": "add"}]),
        ),
    ],
)
def test_load_questions_keeps_turns_and_context(tmp_path, record, expected):
    (tmp_path / "q.jsonl").write_text(json.dumps(record))
    assert load_questions(tmp_path / "q.jsonl") == [expected]
    (tmp_path / "q.json").write_text(json.dumps(record, indent=1))
    assert load_questions(tmp_path / "q.json") == [expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.txt", "\n", "contains no questions"),
        ("q.jsonl", '{"text": "One?"}\n{"id": 2}', "line 2 has no question"),
        ("q.jsonl", '{"turns": ["One?", " "]}', "line 1 has no question"),
        ("q.jsonl", json.dumps({"messages": [SYSTEM]}), "line 1 has no question"),
        ("q.csv", "One?\nTwo?", "not a header"),
        ("q.yaml", "- One?", "save them as"),
    ],
)
def test_load_questions_rejects_invalid_files(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(OmniQuantError, match=message):
        load_questions(tmp_path / name)
