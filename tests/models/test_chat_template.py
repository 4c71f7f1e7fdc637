import json
import random
import shutil

import pytest
from transformers import AutoTokenizer

from omniquant import OmniQuantError
from omniquant.models.chat_template import PromptEncoder
from omniquant.models.tokenizer_snapshot import SNAPSHOT_FILE, write_tokenizer_snapshot
from tests.tokenizer_cases import TOKENIZER_CASES, save_tokenizer

TEMPLATES = {
    "none": None,
    "roles": "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|> {{ m.content }}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<|end|><think>{% endif %}",
    "extensions": """{{ pad_token }}{{ strftime_now('%Y')[:2] }}\r
{% for message in messages %}
    {% if loop.index > 3 %}{% break %}{% endif %}
    {% generation %}{% set inner = 1 %}{{ message | tojson(indent=1) }}{% endgeneration %}
    {{ inner is defined }}{{ message.content | tojson(true) }}
{% endfor %}
{{ tools is none }}{{ documents is none }}{{ add_bos_token is defined }}
""",
}
TEXT_FRAGMENTS = [
    *(" ", "  ", "\n", "Hi", "a", "12", " .", "é", "e\u0301", "東京", "🙂", "{{ 1 + 1 }}"),
    *("<s>", "</s>", "<|user|>", "<|end|>", "<think>", "\U000f0000"),
]
HELLO = [{"role": "user", "content": "Hello"}]


def sample_messages(rng):
    roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randrange(2) + ["user"]
    extra_fields = [{}, {}, {"name": None}, {"reasoning": "So"}, {"thinking": "Hm"}]
    return [
        {"role": role, "content": "".join(rng.choices(TEXT_FRAGMENTS, k=rng.randrange(5)))}
        | rng.choice(extra_fields)
        for role in roles
    ]


def encode_with_transformers(tokenizer, messages):
    if tokenizer.chat_template is None:
        return tokenizer("".join(message["content"] for message in messages)).input_ids
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("template_name", TEMPLATES)
@pytest.mark.parametrize("case", TOKENIZER_CASES)
def test_prompt_ids_from_a_snapshot_match_transformers(tmp_path, case, template_name):
    save_tokenizer(tmp_path, case)
    if template := TEMPLATES[template_name]:
        (tmp_path / "chat_template.jinja").write_bytes(template.encode())
    write_tokenizer_snapshot(tmp_path)
    encoder = PromptEncoder(tmp_path, resolve_snapshot=pytest.fail)
    reference, rng = AutoTokenizer.from_pretrained(tmp_path), random.Random(case + template_name)
    for _ in range(12):
        messages = sample_messages(rng)
        assert encoder.encode(messages) == encode_with_transformers(reference, messages), messages


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", "<|user|>{{ messages[0].content }}"),
        ("tokenizer_config.json", '{"tokenizer_class": "LlamaTokenizer"}'),
        (SNAPSHOT_FILE, '{"source_digest": '),
    ],
)
def test_encoder_ignores_a_stale_or_damaged_snapshot(tmp_path, name, content):
    write_tokenizer_snapshot(save_tokenizer(tmp_path, "byte_fallback"))
    (tmp_path / name).write_text(content)
    messages = [{"role": "user", "content": " Hi</s>a"}]
    expected = encode_with_transformers(AutoTokenizer.from_pretrained(tmp_path), messages)
    assert PromptEncoder(tmp_path).encode(messages) == expected


def test_snapshot_is_independent_of_the_directory(tmp_path):
    (first := tmp_path / "first").mkdir()
    second = shutil.copytree(save_tokenizer(first, "byte_fallback_as_llama"), tmp_path / "second")
    for directory in (first, second):
        write_tokenizer_snapshot(directory)
    assert (first / SNAPSHOT_FILE).read_bytes() == (second / SNAPSHOT_FILE).read_bytes()


def test_encoder_reads_a_tokenizer_without_tokenizer_json(tmp_path):
    reference = AutoTokenizer.from_pretrained(save_tokenizer(tmp_path, "byte_level_as_gpt2"))
    reference.backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert PromptEncoder(tmp_path).encode(HELLO) == reference("Hello").input_ids


def test_encoder_selects_the_default_of_named_templates(tmp_path):
    path = save_tokenizer(tmp_path, "byte_level") / "tokenizer_config.json"
    templates = [{"name": "rag", "template": "R"}, {"name": "default", "template": "D"}]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": templates}))
    assert PromptEncoder(tmp_path).render(HELLO) == "D"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": templates[:1]}))
    with pytest.raises(OmniQuantError, match="rag but no default"):
        PromptEncoder(tmp_path)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__[1] }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_template_failure_is_a_one_line_error(tmp_path, template, message):
    (save_tokenizer(tmp_path, "byte_level") / "chat_template.jinja").write_text(template)
    with pytest.raises(OmniQuantError, match=rf"\A.*chat template failed.*{message}.*\Z"):
        PromptEncoder(tmp_path).encode(HELLO)
