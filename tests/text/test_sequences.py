import json
import random
import re
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omniquant.errors import OmniQuantError
from omniquant.text import calibration_windows, documents, sequences
from omniquant.text.chat_format import extract_chat_format

NUMBERS = "".join(f"{number:05} " for number in range(500))


def write_json_lines(directory, records, name="data.jsonl"):
    path = directory / name
    path.write_text("\n".join(map(json.dumps, records)))
    return str(path)


def make_conversation(question, answer="ok"):
    turns = {"user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def test_calibration_samples_are_disjoint_seeded_and_start_with_bos(tmp_path, tokenizer):
    source = write_json_lines(tmp_path, [NUMBERS])
    input_ids = calibration_windows(source, tokenizer, 10, 25, seed=1)
    assert (input_ids.shape, input_ids.dtype) == ((10, 25), torch.int64)
    candidates = {"<s>" + NUMBERS[start : start + 24] for start in range(0, len(NUMBERS), 24)}
    assert len(candidates & set(tokenizer.batch_decode(input_ids))) == 10
    assert torch.equal(input_ids, calibration_windows(source, tokenizer, 10, 25, seed=1))
    assert not torch.equal(input_ids, calibration_windows(source, tokenizer, 10, 25, seed=2))


def test_calibration_packs_conversations_with_chat_template(tmp_path, tokenizer, capsys):
    # The template adds 5 tokens, so these have 5, 40 and 600.
    records = [make_conversation("", ""), make_conversation("b" * 33), make_conversation("c" * 593)]
    (sample,) = calibration_windows(write_json_lines(tmp_path, records), tokenizer, 1, 645, seed=0)
    rendered = [tokenizer.apply_chat_template(r["messages"], tokenize=False) for r in records]
    assert sorted(re.split("(?=<s>)", tokenizer.decode(sample))) == sorted(["", *rendered])
    assert "Whole conversations in the samples: 3." in capsys.readouterr().err


def test_calibration_logs_drawn_and_available_token_counts(tmp_path, tokenizer, capsys):
    calibration_windows(write_json_lines(tmp_path, ["x" * 99]), tokenizer, 1, 60, seed=0)
    assert capsys.readouterr().err == (
        f"Calibration text: drew 1 x 60 = 60 tokens at random from {tmp_path}/data.jsonl, "
        "which has 100.\n"
    )


@pytest.mark.parametrize(
    ("options", "record", "expected"),
    [
        ({}, "<s>abc", "<s>abc<s>abc"),
        ({"adds_bos": False}, "abc", "abc</s>abc</s>"),
        ({"chat_template": None}, make_conversation("a", "b"), "<s>a\n\nb<s>a\n\n"),
        (
            {"chat_template": None, "adds_bos": False},
            make_conversation("a", "b"),
            "a\n\nb</s>a\n\n",
        ),
    ],
)
def test_calibration_separates_documents_with_one_token(
    tmp_path, make_tokenizer, options, record, expected
):
    tokenizer = make_tokenizer(**options)
    source = write_json_lines(tmp_path, [record, " \n", record])
    length = len(tokenizer.encode(expected, add_special_tokens=False))
    assert tokenizer.decode(calibration_windows(source, tokenizer, 1, length, 0)[0]) == expected


def test_calibration_samples_entire_large_text_but_tokenizes_subset(
    tmp_path, tokenizer, monkeypatch, capsys
):
    monkeypatch.setattr(documents, "_MAX_PASSAGE_CHARACTERS", 100)
    source = write_json_lines(tmp_path, ["a\n" * 25_000 + "z\n" * 25_000])
    input_ids = calibration_windows(source, tokenizer, 16, 20, seed=0)
    assert {"a", "z"} <= set(tokenizer.decode(input_ids.flatten()))
    assert "which has about 100,000." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("records", "samples", "message"),
    [
        ([], 1, "contains no text"),
        ([" \n", {"messages": []}], 1, "contains no text"),
        (["x" * 20], 3, "21 tokens, enough for 2 of the 3 samples of 10 tokens; .* --samples"),
        (["x" * 20], 0, "at least 1"),
        (["x", {"messages": [{"role": "cat", "content": "x"}]}], 1, "line 2 .*Unknown role"),
    ],
)
def test_calibration_rejects_insufficient_or_invalid_text(
    tmp_path, tokenizer, records, samples, message
):
    with pytest.raises(OmniQuantError, match=message):
        calibration_windows(write_json_lines(tmp_path, records), tokenizer, samples, 10, seed=0)


@pytest.mark.parametrize("max_passages_per_pass", [7, 1000])
def test_calibration_matches_in_memory_shuffle(
    tmp_path, tokenizer, monkeypatch, max_passages_per_pass
):
    monkeypatch.setattr(sequences, "_MAX_PASSAGES_PER_PASS", max_passages_per_pass)
    rows = NUMBERS.split()
    input_ids = calibration_windows(write_json_lines(tmp_path, rows), tokenizer, 4, 6, seed=3)
    rng = random.Random(3)
    rng.shuffle(rows)
    assert tokenizer.batch_decode(input_ids) == [f"<s>{row}" for row in rng.sample(rows[:32], 4)]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_calibration_memory_is_independent_of_file_size(tmp_path, tokenizer, monkeypatch, name):
    monkeypatch.setattr(documents, "_MAX_PASSAGE_CHARACTERS", 5000)
    (tmp_path / name).write_text('"text"\n' + f'"{NUMBERS}"\n' * 3000)
    tracemalloc.start()
    try:
        calibration_windows(tmp_path / name, tokenizer, 2, 16, seed=0)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < (tmp_path / name).stat().st_size / 4


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(lengths=st.lists(st.integers(1, 33), min_size=25, max_size=26), seed=st.integers(0, 9))
def test_calibration_cuts_at_most_last_conversation_of_sample(
    tmp_path_factory, tokenizer, lengths, seed
):
    records = [make_conversation(chr(97 + i) * length) for i, length in enumerate(lengths)]
    source = write_json_lines(tmp_path_factory.mktemp("text"), records)
    rendered = [tokenizer.apply_chat_template(r["messages"], tokenize=False) for r in records]
    whole_conversations = []
    for sample in tokenizer.batch_decode(calibration_windows(source, tokenizer, 3, 40, seed)):
        before_bos, *conversations, last = re.split("(?=<s>)", sample)
        assert before_bos == ""
        assert any(text.startswith(last) for text in rendered)
        assert conversations or last in rendered
        whole_conversations += conversations
    assert set(whole_conversations) <= set(rendered)
    assert len(set(whole_conversations)) == len(whole_conversations)


def test_calibration_uses_every_token_of_scarce_conversations(tmp_path, tokenizer):
    records = [make_conversation(letter * 13) for letter in "abc"]  # 20 tokens each.
    input_ids = calibration_windows(write_json_lines(tmp_path, records), tokenizer, 2, 30, seed=0)
    expected = [tokenizer.apply_chat_template(r["messages"])["input_ids"] for r in records]
    assert sorted(input_ids.flatten().tolist()) == sorted(torch.tensor(expected).flatten().tolist())


def test_calibration_renders_tools_calls_and_reasoning(tmp_path, make_tokenizer, capsys):
    tokenizer = make_tokenizer(
        chat_template="{{ tools | tojson }}{{ style }}{% for m in messages %}<s>"
        "{{ m.reasoning_content }}{{ m.content }}{{ m.tool_call_id }}"
        "{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}{% endfor %}"
    )
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": {"a": None}}}
    tools = [{"type": "function", "function": {"name": "tide"}}]
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "9", "tool_call_id": "c1"},
        {"role": "assistant", "content": "Nine", "reasoning_content": "Convert it."},
    ]
    record = {"messages": messages, "tools": tools, "chat_template_kwargs": {"style": "brief"}}
    expected = tokenizer.apply_chat_template(messages, tools, style="brief")["input_ids"]
    source = write_json_lines(tmp_path, [record])
    assert calibration_windows(source, tokenizer, 1, len(expected), 0).tolist() == [expected]
    assert "omits" not in capsys.readouterr().err

    user_template = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    calibration_windows(source, make_tokenizer(chat_template=user_template), 1, 2, 0)
    assert re.findall("omits (.*), first", capsys.readouterr().err) == [
        "tool calls",
        "tool messages",
    ]


def test_calibration_passes_string_arguments_to_template_that_needs_them(tmp_path, make_tokenizer):
    tokenizer = make_tokenizer(
        chat_template="{% for c in messages[0].tool_calls %}{{ c.function.name + "
        "c.function.arguments }}{% endfor %}"
    )
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": '{"cut'}]
    source = write_json_lines(
        tmp_path, [{"messages": [{"role": "assistant", "tool_calls": calls}]}]
    )
    assert (
        tokenizer.decode(calibration_windows(source, tokenizer, 1, 15, 0)[0]) == 'f{"a": 1}g{"cut'
    )


def test_calibration_renders_fixed_date(tmp_path, make_tokenizer):
    tokenizer = make_tokenizer(chat_template="{{ strftime_now('%d %b %Y') }}")
    source = write_json_lines(tmp_path, [make_conversation("a")])
    assert tokenizer.decode(calibration_windows(source, tokenizer, 1, 11, 0)[0]) == "01 Jan 2025"


@pytest.mark.parametrize("expression", ["messages[0].content + 1", "1 // 0", "'a' |"])
def test_calibration_reports_any_template_error(tmp_path, make_tokenizer, expression):
    tokenizer = make_tokenizer(chat_template=f"{{{{ {expression} }}}}")
    source = write_json_lines(tmp_path, [make_conversation("a")])
    with pytest.raises(OmniQuantError, match="line 1 is rejected by the model's chat template"):
        calibration_windows(source, tokenizer, 1, 2, 0)
    assert extract_chat_format(tokenizer) is None


@pytest.mark.parametrize(
    ("sample_capacities", "expected_counts"), [((50, 9), (4, 4)), ((50, 1, 50), (3, 1, 4))]
)
def test_calibration_divides_samples_among_sources(
    tmp_path, tokenizer, sample_capacities, expected_counts
):
    sources = [
        write_json_lines(tmp_path, [str(index) * 9 * capacity], f"{index}.jsonl")
        for index, capacity in enumerate(sample_capacities)
    ]
    samples = tokenizer.batch_decode(calibration_windows(sources, tokenizer, 8, 10, seed=0))
    counts = tuple(samples.count("<s>" + str(index) * 9) for index in range(len(sources)))
    assert counts == expected_counts
    assert samples != sorted(samples)


def test_calibration_rejects_source_that_would_contribute_nothing(tmp_path, tokenizer):
    sources = [write_json_lines(tmp_path, [NUMBERS]), write_json_lines(tmp_path, ["a"], "b.jsonl")]
    with pytest.raises(OmniQuantError, match=r"b\.jsonl contains 2 tokens"):
        calibration_windows(sources, tokenizer, 2, 10, seed=0)
    with pytest.raises(OmniQuantError, match="use --samples 2 or more"):
        calibration_windows(sources, tokenizer, 1, 2, seed=0)
