import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer, RepetitionPenaltyLogitsProcessor

import omniquant
from omniquant import OmniQuantError
from omniquant.models.chat_template import PromptEncoder
from omniquant.models.tokenizer_snapshot import SNAPSHOT_FILE, TokenizerSnapshot
from omniquant.runtime.chat import Conversation
from omniquant.runtime.loading import Model
from tests.runtime.scripted_engine import ScriptedEngine

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Où est {{ 1 + 1 }} <b>東京</b>?"},
    {"role": "assistant", "content": " There.\n"},
    {"role": "user", "content": "Why?"},
]


@pytest.fixture
def model_copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


@pytest.fixture
def engine(monkeypatch):
    scripted_engine = ScriptedEngine()
    monkeypatch.setattr(Model, "load_engine", lambda *_: scripted_engine)
    return scripted_engine


def encode_with_transformers(directory, messages):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize(("prompt", "system"), [(MESSAGES, None), (MESSAGES[1:], "Be brief.")])
def test_chat_encodes_messages_and_decodes_like_transformers(checkpoint, engine, prompt, system):
    reply = omniquant.chat(checkpoint, prompt, system=system, max_tokens=30)
    expected_ids = encode_with_transformers(checkpoint, MESSAGES)
    assert engine.token_ids == expected_ids + reply.token_ids[:-1]
    assert reply.prompt_token_count == len(expected_ids)
    assert reply.text == AutoTokenizer.from_pretrained(checkpoint).decode(reply.token_ids)


def test_checkpoint_without_a_snapshot_resolves_its_tokenizer_once(model_copy, engine, monkeypatch):
    (model_copy / SNAPSHOT_FILE).unlink(missing_ok=True)
    path = model_copy / "tokenizer_config.json"
    tokens = {"300": {"content": "<|user|>", "special": True, "normalized": False}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": tokens}))
    (model_copy / "chat_template.jinja").write_text("<|user|>")
    for _ in range(2):
        omniquant.chat(model_copy, "Hi", max_tokens=1)
        assert engine.token_ids == [300]
        monkeypatch.setattr(TokenizerSnapshot, "resolve", pytest.fail)


def test_chat_resolves_a_tokenizer_without_a_writable_cache(fp_model, engine, monkeypatch):
    monkeypatch.setenv("OMNIQUANT_CACHE", str(fp_model / "config.json"))
    omniquant.chat(fp_model, MESSAGES, max_tokens=1)
    assert engine.token_ids == encode_with_transformers(fp_model, MESSAGES)


def test_new_checkpoint_needs_no_transformers_to_encode(checkpoint):
    actual = PromptEncoder(checkpoint, resolve_snapshot=pytest.fail).encode(MESSAGES)
    assert actual == encode_with_transformers(checkpoint, MESSAGES)


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "tokenizer.json", "generation_config.json"]
)
def test_chat_ignores_a_byte_order_mark_in_a_model_file(checkpoint, model_copy, engine, name):
    (model_copy / name).write_bytes(b"\xef\xbb\xbf" + (model_copy / name).read_bytes())
    omniquant.chat(model_copy, MESSAGES, max_tokens=1, generation_config=True)
    assert engine.token_ids == encode_with_transformers(checkpoint, MESSAGES)


def test_system_prompt_survives_a_cleared_history(checkpoint, engine):
    conversation = Conversation(checkpoint, system="First", max_tokens=2)
    conversation.say("Hello")
    conversation.system = "Second"
    assert [message["content"] for message in conversation.messages[:2]] == ["Second", "Hello"]
    conversation.clear_history()
    assert conversation.messages == [{"role": "system", "content": "Second"}]
    conversation.system = None
    assert conversation.messages == []


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1].content }}", "ignores system messages"),
        ("{{ raise_exception('System role not supported') }}", "System role not supported"),
    ],
)
def test_system_prompt_is_rejected_if_the_template_cannot_use_it(model_copy, template, message):
    (model_copy / "chat_template.jinja").write_text(template)
    with pytest.raises(OmniQuantError, match=message):
        Conversation(model_copy, system="Be brief.")


def test_prompt_with_a_token_outside_the_embedding_is_rejected(model_copy, engine):
    tokenizer = AutoTokenizer.from_pretrained(model_copy)
    tokenizer.add_tokens([f"<extra {index}>" for index in range(21)])
    tokenizer.save_pretrained(model_copy)
    with pytest.raises(OmniQuantError, match=r"no embedding for '<extra 20>' \(token 320\)"):
        omniquant.chat(model_copy, "<extra 19><extra 20>")


def test_repetition_penalty_covers_the_whole_conversation(checkpoint, engine):
    conversation = Conversation(checkpoint, max_tokens=40, repetition_penalty=1.5)
    conversation.say("Hello")
    reply = conversation.say("Again")
    token_ids = encode_with_transformers(checkpoint, conversation.messages[:-1])
    for token_id in reply.token_ids:
        logits = torch.from_numpy(ScriptedEngine().compute_next_logits(token_ids))[None]
        scores = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([token_ids]), logits)
        assert token_id == scores.argmax()
        token_ids.append(token_id)


def test_generation_config_applies_only_when_requested(model_copy, engine):
    def generate_ids(**options):
        return omniquant.chat(model_copy, "Hello", max_tokens=12, seed=1, **options).token_ids

    options = {"temperature": 0.8, "top_k": 9, "top_p": 0.7, "repetition_penalty": 1.2}
    (model_copy / "generation_config.json").write_text(json.dumps(options | {"do_sample": True}))
    assert generate_ids(generation_config=True) == generate_ids(**options)
    assert generate_ids() == generate_ids(top_k=1) != generate_ids(**options)


def test_second_turn_is_the_same_with_and_without_the_kv_cache(checkpoint):
    cached, fresh = (Conversation(checkpoint, max_tokens=8) for _ in range(2))
    cached.say("What is the capital of France?")
    fresh.messages = list(cached.messages)
    fragments = []
    reply = cached.say("And then?", fragments.append)
    assert reply.token_ids == fresh.say("And then?").token_ids
    assert "".join(fragments) == reply.text
    assert (len(reply.token_ids), reply.finished) == (8, False)


def test_conversation_continues_after_an_interrupted_forward_pass(checkpoint, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    conversation = Conversation(checkpoint, max_tokens=6)
    expected_ids = conversation.say("Hello").token_ids
    with monkeypatch.context() as patch:
        patch.setattr(conversation.engine, "_extend", interrupt)
        with pytest.raises(KeyboardInterrupt):
            conversation.say("And then?")
    assert len(conversation.messages) == 2
    conversation.clear_history()
    assert conversation.say("Hello").token_ids == expected_ids


def test_reply_ends_at_a_stop_token_or_the_context_length(checkpoint, model_copy):
    reply_ids = omniquant.chat(checkpoint, "Hello", max_tokens=8).token_ids
    generation_config = {"eos_token_id": [2, reply_ids[3]]}
    (model_copy / "generation_config.json").write_text(json.dumps(generation_config))
    stopped = omniquant.chat(model_copy, "Hello")
    assert (stopped.token_ids, stopped.finished) == (
        reply_ids[: reply_ids.index(reply_ids[3])],
        True,
    )

    prompt_tokens = len(PromptEncoder(checkpoint).encode([{"role": "user", "content": "Hello"}]))
    truncated = omniquant.chat(checkpoint, "Hello", context=prompt_tokens + 2)
    assert (truncated.token_ids, truncated.finished) == (reply_ids[:3], False)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (" ", {}, "empty"),
        ([], {}, "empty"),
        ([{"content": "Hi"}], {}, "Message 0 lacks a role"),
        (["Hi"], {}, "Message 0 lacks a role"),
        (MESSAGES[0], {}, "is a dict"),
        ("\udcff", {}, "UTF-8"),
        ("Hi", {"system": "\udcff"}, "UTF-8"),
        ("word " * 3000, {}, r"longer than the context of 2048 tokens; shorten the prompt\.$"),
        ("word " * 30, {"context": 32}, r"of (\d+) tokens .* --context between \1 and 2048"),
        (MESSAGES, {"context": 32}, "clear the history"),
        ("x" * 10**7, {}, "longer than the context"),
        ("Hi", {"context": 4096}, "1 to 2048 tokens"),
        ("Hi", {"max_tokens": 0}, "at least 1"),
        ("Hi", {"temperature": float("nan")}, "temperature"),
        ("Hi", {"top_p": 1.5}, "--top-p"),
        ("Hi", {"top_k": 2.5}, "--top-k"),
        ("Hi", {"min_p": -1}, "--min-p"),
        ("Hi", {"repetition_penalty": 0}, "--repetition-penalty"),
        ("Hi", {"seed": -1}, "--seed"),
        ("Hi", {"device": "tpu"}, "Unknown device"),
        ("Hi", {"device": "cuda:99"}, "no device"),
    ],
    ids=range(21),
)
def test_chat_rejects_invalid_arguments_before_compiling(
    checkpoint, prompt, options, message, monkeypatch
):
    monkeypatch.setattr(Model, "get_library", pytest.fail)
    with pytest.raises(OmniQuantError, match=message):
        omniquant.chat(checkpoint, prompt, **options)
