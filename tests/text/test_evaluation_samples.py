import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from omniquant.errors import OmniQuantError
from omniquant.text import documents, tokens
from omniquant.text.evaluation_samples import read_evaluation_samples

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def write_json_lines(directory, records, name="data.jsonl"):
    (directory / name).write_text("\n".join(map(json.dumps, records)))
    return directory / name


def read_token_ids(source, tokenizer, num_samples, seq_len):
    samples = read_evaluation_samples(source, tokenizer, num_samples, seq_len, seq_len)
    return [sample.input_ids.tolist() for sample in samples]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.text("abé \n", max_size=30), max_size=6),
    seq_len=st.integers(2, 16),
    num_samples=st.none() | st.integers(1, 4),
)
def test_evaluation_samples_follow_paper_protocol(
    tmp_path_factory, tokenizer, rows, seq_len, num_samples
):
    source = write_json_lines(tmp_path_factory.mktemp("text"), rows)
    ids = tokenizer("\n\n".join(rows)).input_ids
    expected = [ids[end - seq_len : end] for end in range(seq_len, len(ids) + 1, seq_len)]
    if len(expected) < (num_samples or 1):
        with pytest.raises(OmniQuantError, match="contains"):
            read_token_ids(source, tokenizer, num_samples, seq_len)
    else:
        assert read_token_ids(source, tokenizer, num_samples, seq_len) == expected[:num_samples]


def generate_text(seed):
    rng = random.Random(seed)
    words = ["the", " tide", " harbour", "\n", "\n\n", "  ", "12", "é", "世界", " " * 40, "a" * 151]
    return "".join(rng.choices(words, [9] * 9 + [1, 1], k=600))


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def merging_tokenizer(request):
    """A tokenizer whose tokens depend on their context, and which adds BOS and EOS."""
    backend = Tokenizer(models.BPE())
    if request.param == "byte_level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    trainer = trainers.BpeTrainer(
        vocab_size=60, special_tokens=["<s>", "</s>"], max_token_length=8, show_progress=False
    )
    backend.train_from_iterator([generate_text(0)], trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("seed", range(5))
def test_evaluation_segments_have_tokens_of_whole_text(
    tmp_path, merging_tokenizer, monkeypatch, seed
):
    monkeypatch.setattr(documents, "_MAX_PASSAGE_CHARACTERS", 90)
    monkeypatch.setattr(tokens, "_SEGMENT_CHARACTERS", 200)
    monkeypatch.setattr(tokens, "_OVERLAP_CHARACTERS", 120)
    (tmp_path / "a.txt").write_text(text := generate_text(seed), encoding="utf-8")
    expected = merging_tokenizer.encode(text)
    assert read_token_ids(tmp_path / "a.txt", merging_tokenizer, 1, len(expected)) == [expected]


def test_evaluation_reads_only_required_text(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_bytes(b"word " * 100_000 + b"\xff")
    assert len(read_token_ids(tmp_path / "a.txt", tokenizer, 2, 64)) == 2


def test_evaluation_keeps_each_conversation_as_one_sample(tmp_path, tokenizer, capsys):
    source = write_json_lines(tmp_path, ["abcdef", {"messages": CHAT}, {"messages": CHAT * 2}])
    samples = read_evaluation_samples(source, tokenizer, None, 4, 15)
    assert [
        (tokenizer.decode(sample.input_ids), sample.location, sample.messages, sample.is_truncated)
        for sample in samples
    ] == [
        ("<s>abc", "data.jsonl, sample 1", None, False),
        ("<s><user>Hi<end><assistant>Hello<end>", "data.jsonl, line 2", CHAT, False),
        ("<s><user>Hi<end><assistant>Hello<end><user>Hi", "data.jsonl, line 3", CHAT * 2, True),
    ]
    assert samples[0].assistant_mask is None
    for sample in samples[1:]:
        assert tokenizer.decode(sample.input_ids[sample.assistant_mask]) == "Hello<end>"
    stderr = capsys.readouterr().err
    assert "truncated to 15 tokens: 1, from data.jsonl, line 3" in stderr
    assert "The last 3 tokens" in stderr


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": "<s><user>Hi<end><assistant>", "completion": "Hello<end>"},
    ],
)
def test_evaluation_applies_chat_template_to_prompt_once(tmp_path, tokenizer, record):
    (sample,) = read_evaluation_samples(write_json_lines(tmp_path, [record]), tokenizer, 1, 2, 99)
    assert sample.input_ids.tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert tokenizer.decode(sample.input_ids[sample.assistant_mask]) == "Hello<end>"


def test_evaluation_alternates_between_sources(tmp_path, tokenizer):
    sources = [
        write_json_lines(tmp_path, ["aaaaaaa"], "a.jsonl"),
        write_json_lines(tmp_path, [{"messages": CHAT}], "b.jsonl"),
    ]
    samples = read_evaluation_samples(sources, tokenizer, 3, 2, 99)
    expected = ["a.jsonl, sample 1", "b.jsonl, line 1", "a.jsonl, sample 2"]
    assert [sample.location for sample in samples] == expected
    with pytest.raises(OmniQuantError, match=r"a\.jsonl contains 8 tokens"):
        read_evaluation_samples(sources, tokenizer, None, 9, 99)
    with pytest.raises(OmniQuantError, match="use --windows 2 or more"):
        read_evaluation_samples(sources, tokenizer, 1, 2, 99)
