import json
from unittest.mock import MagicMock

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from omniquant.errors import OmniQuantError

pytest.importorskip("mlc_llm", reason="MLC-LLM is not installed")

from mlc_llm.protocol.conversation_protocol import Conversation
from mlc_llm.protocol.openai_api_protocol import ChatCompletionRequest
from mlc_llm.serve import engine_base

from mlc_plugin.conv_template import load_prompt_encoder, resolve_conv_template
from tests.deployment.model_configs import save_config
from tests.mlc_plugin.commands import make_config_arguments, read_chat_config, run_mlc

OMITS_EMPTY_SYSTEM = "render_empty_system_message" in Conversation.model_fields
SPECIAL_TOKENS = ["#", "<s>", "</s>", "<end>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]"]
SPLIT_SYSTEM = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% set system = messages[0].content if has_system else '' %}"
    "{% set turns = messages[1:] if has_system else messages %}"
)
GEMMA_TURNS = (
    "<s>{% for m in turns %}<turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    "{{ system + '\n\n' if system and loop.first else '' }}{{ m.content }}<end>\n"
    "{% endfor %}<turn>model\n{{ '' }}"
)
WITHOUT_REASONING = "{{ m.content.split('</think>')[-1] }}"


def resolve_template(directory, name):
    return resolve_conv_template(directory, load_prompt_encoder(directory, name), name)


def make_mistral_template(space):
    return (
        SPLIT_SYSTEM + "<s>{% for m in turns %}{% if m.role == 'user' %}[INST]" + space
        + "{{ system + '\n\n' if system and loop.last else '' }}{{ m.content }}[/INST]{% else %}"
        + "{{ '" + space + "' + m.content }}</s>{% endif %}{% endfor %}"
    )  # fmt: skip


# Name: a template of that family's shape, and the token that ends a reply.
TEMPLATES = {
    "mistral-v0.3": (make_mistral_template(" "), "</s>"),
    "mistral-nemo": (make_mistral_template(""), "</s>"),
    "tinyllama": (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"
        "<|assistant|>\n{{ '' }}",
        "</s>",
    ),
    "phi-3": (
        "<s>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<end>\n{% endfor %}"
        "<|assistant|>\n{{ '' }}",
        "<end>",
    ),
    "phi-4-mini": (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<end>{% endfor %}<|assistant|>",
        "<end>",
    ),
    "llama-3.1": (
        SPLIT_SYSTEM + "<s><h>system</h>\n\nToday: 1 May\n\n{{ system }}<end>"
        "{% for m in turns %}<h>{{ m.role }}</h>\n\n{{ m.content }}<end>{% endfor %}"
        "<h>assistant</h>\n\n{{ '' }}",
        "<end>",
    ),
    "gemma-2": (
        SPLIT_SYSTEM + "{{ raise_exception('No system') if has_system else '' }}" + GEMMA_TURNS,
        "<end>",
    ),
    "gemma-3": (SPLIT_SYSTEM + GEMMA_TURNS, "<end>"),
    "qwen3": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + WITHOUT_REASONING + "<|im_end|>\n"
        "{% endfor %}<|im_start|>assistant\n{{ '' }}",
        "<|im_end|>",
    ),
    "r1-distill": (
        SPLIT_SYSTEM + "<s>{{ system }}{% for m in turns %}<{{ m.role }}>" + WITHOUT_REASONING
        + "{{ '</s>' if m.role == 'assistant' else '' }}{% endfor %}<assistant><think>\n{{ '' }}",
        "</s>",
    ),
}  # fmt: skip


def save_model_files(directory, chat_template, eos_token_id=2):
    """Writes a byte-level tokenizer and a config, and returns transformers' view of them."""
    alphabet = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - {"#"})
    vocabulary = {token: index for index, token in enumerate(SPECIAL_TOKENS + alphabet)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS[1:])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template)
    tokenizer.save_pretrained(directory)
    config = {"model_type": "llama", "eos_token_id": eos_token_id}
    (directory / "config.json").write_text(json.dumps(config))
    return tokenizer


def assert_same_token_ids(template, tokenizer, system, *contents):
    turns = [(("user", "assistant")[index % 2], text) for index, text in enumerate(contents)]
    conversation = Conversation.from_json_dict(
        template | {"messages": [*turns, ("assistant", None)]}
    )
    if system:
        conversation.system_message = system
        turns.insert(0, ("system", system))
    actual = tokenizer.encode(conversation.as_prompt()[0], add_special_tokens=False)
    messages = [{"role": role, "content": text} for role, text in turns]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (conversation.system_prefix_token_ids or []) + actual == expected


@pytest.mark.parametrize("family", TEMPLATES)
def test_auto_template_matches_transformers_token_ids(tmp_path, family):
    chat_template, end_of_turn = TEMPLATES[family]
    tokenizer = save_model_files(tmp_path, chat_template)
    template, remark = resolve_template(tmp_path, "auto")
    turns = ("Hi", "<think>\nGreet.\n</think>Hello!", "2 + 2?", "4", "Größer?")

    assert template["stop_token_ids"] == sorted({2, SPECIAL_TOKENS.index(end_of_turn)})
    if family != "gemma-2":
        assert_same_token_ids(template, tokenizer, "You are a pirate.", "Hi")
    if family.startswith("mistral"):  # It moves the system message to the last turn.
        assert "differs" in remark
    elif family != "gemma-2":
        assert_same_token_ids(template, tokenizer, "You are a pirate.", *turns)
    if OMITS_EMPTY_SYSTEM or family in ("llama-3.1", "gemma-2", "r1-distill"):
        assert_same_token_ids(template, tokenizer, None, *turns)
        assert ("differs" in remark) == family.startswith("mistral")
    else:
        assert "differs from the model's chat template without a system message" in remark


def test_auto_template_prefers_registered_template_with_default_system_message(tmp_path):
    default = (
        "{{ '' if messages[0].role == 'system' else '<|im_start|>system\nTiny.<|im_end|>\n' }}"
    )
    tokenizer = save_model_files(tmp_path, default + TEMPLATES["qwen3"][0])
    template, _ = resolve_template(tmp_path, "auto")
    assert template["name"] != "derived"
    assert template["system_message"] == "Tiny."
    assert_same_token_ids(template, tokenizer, None, "Hi", "Hello!", "Bye")


def test_named_template_stops_on_model_stop_tokens(tmp_path):
    save_model_files(tmp_path, TEMPLATES["phi-4-mini"][0], eos_token_id=[1, 7])
    template, remark = resolve_template(tmp_path, "chatml")
    assert (template["name"], template["stop_token_ids"]) == ("chatml", [1, 3, 7])
    assert "--conv-template auto" in remark


def test_named_template_without_tokenizer_json_stops_on_config_tokens(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 9}')
    assert resolve_template(tmp_path, "chatml")[0]["stop_token_ids"] == [9]


def test_auto_template_continues_plain_text_without_chat_template(tmp_path):
    save_model_files(tmp_path, None, eos_token_id=[0, 2])
    template, _ = resolve_template(tmp_path, "auto")
    assert (template["name"], template["system_prefix_token_ids"]) == ("LM", [])
    assert template["stop_token_ids"] == [0, 2]


@pytest.mark.parametrize(
    ("name", "message"), [("auto", "name the closest one"), ("morse", "'morse'")]
)
def test_resolve_conv_template_rejects_inexpressible_or_unknown_template(tmp_path, name, message):
    save_model_files(
        tmp_path, "{% for m in messages|reverse %}{{ loop.length }}{{ m }}{% endfor %}"
    )
    with pytest.raises(OmniQuantError, match=message):
        resolve_template(tmp_path, name)


def generate_config(directory, chat_template):
    """Returns the chat config of a model with ``chat_template``, and transformers' tokenizer."""
    tokenizer = save_model_files(directory, chat_template)
    save_config(directory, "llama-8b")
    arguments = make_config_arguments(directory, "omniquant_w4g128", directory / "out", "auto")
    run_mlc("gen_config", *arguments)
    return read_chat_config(directory / "out"), tokenizer


def encode_request(config, tokenizer, messages):
    """Returns the token ids that MLC-LLM's Python engines make of a chat request."""
    prompts, *_ = engine_base.process_chat_completion_request(
        ChatCompletionRequest(messages=messages),
        "request",
        engine_base.EngineState(enable_tracing=False),
        config,
        lambda text: tokenizer.encode(text, add_special_tokens=False),
        4096,
        Conversation.from_json_dict(config["conv_template"]),
    )
    return prompts[0]


@pytest.mark.parametrize("family", ["mistral-v0.3", "tinyllama", "phi-3", "qwen3", "trimming"])
def test_engine_prompt_matches_transformers_token_ids(tmp_path, family):
    trimming = "<s>{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}<end>{% endfor %}"
    source = trimming if family == "trimming" else TEMPLATES[family][0]
    config, tokenizer = generate_config(tmp_path, source)
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": f" Größe {index}\n"} for index, role in enumerate(roles)]
    for turns in (messages, messages[1:], messages[1:2]):
        expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        assert encode_request(config, tokenizer, turns) == expected


def test_engine_prompt_has_date_of_request(tmp_path):
    source = "{{ strftime_now('%f') }}" * 2 + TEMPLATES["phi-3"][0]
    config, tokenizer = generate_config(tmp_path, TEMPLATES["phi-3"][0])
    config["omniquant_chat_template"]["source"] = source
    messages = [{"role": "user", "content": "Hi"}]
    first_ids = encode_request(config, tokenizer, messages)
    assert encode_request(config, tokenizer, messages) != first_ids


@pytest.mark.parametrize("system_handling", ["{{ raise_exception('No') if has_system }}", ""])
def test_engine_prompt_keeps_system_message_that_template_refuses(tmp_path, system_handling):
    source = SPLIT_SYSTEM + system_handling + "{% set system = '' %}" + GEMMA_TURNS
    config, tokenizer = generate_config(tmp_path, source)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert "Be brief.\n\nHi" in tokenizer.decode(encode_request(config, tokenizer, messages))


def test_engine_prompt_follows_edited_conv_template(tmp_path):
    config, tokenizer = generate_config(tmp_path, TEMPLATES["llama-3.1"][0])
    config["conv_template"]["system_message"] = "Edited."
    input_ids = encode_request(config, tokenizer, [{"role": "user", "content": "Hi"}])
    assert "Edited." in tokenizer.decode(input_ids)


@pytest.mark.parametrize(("prefix_ids", "expected"), [([], ["Hi"]), ([1], ["", "", "Hi"])])
def test_chat_sends_no_prompt_without_tokens(prefix_ids, expected, tmp_path):
    from mlc_llm.interface.chat import ChatState

    template = {"name": "LM", "system_prefix_token_ids": prefix_ids}
    config = {"quantization": "omniquant_w4g128", "conv_template": template}
    (tmp_path / "mlc-chat-config.json").write_text(json.dumps(config))
    engine = MagicMock()
    engine.engine_config.model = str(tmp_path)
    state = ChatState(engine)
    state.process_system_prompts()
    state.generate("")
    state.generate("Hi")
    requests = engine.chat.completions.create.call_args_list
    assert [request.kwargs["messages"][-1]["content"] for request in requests] == expected
