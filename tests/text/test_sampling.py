import re

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers import AutoModelForCausalLM as AutoModel

from omniquant.errors import OmniQuantError
from omniquant.testing import save_tiny_model
from omniquant.text import decoding
from omniquant.text.chat_format import extract_chat_format
from omniquant.text.sampling import TextKind, load_calibration_kinds, sample_windows
from tests.tiny_models import EDGE_CASE_MODELS

MODEL_CONFIGS = EDGE_CASE_MODELS | {
    "sliding": ("mistral", {"sliding_window": 4}),
    "one-sliding-layer": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
}


@pytest.fixture
def model(tmp_path):
    return AutoModel.from_pretrained(save_tiny_model(tmp_path, "llama"))


def set_output_distribution(model, tokenizer, probabilities):
    logits = torch.full((model.config.vocab_size,), -torch.inf)
    ids = tokenizer.convert_tokens_to_ids(list(probabilities))
    logits[ids] = torch.tensor(list(probabilities.values())).log()
    model.lm_head.register_forward_hook(lambda _, __, output: logits.expand_as(output))


@pytest.mark.parametrize("model_name", MODEL_CONFIGS)
def test_decode_steps_match_single_forward_pass(tmp_path, model_name):
    model_type, overrides = MODEL_CONFIGS[model_name]
    model = AutoModel.from_pretrained(save_tiny_model(tmp_path, model_type, **overrides))
    input_ids = torch.randint(300, (3, 12), generator=torch.Generator().manual_seed(0))
    with decoding.start_decoding(model, 12) as decode_step:
        step_logits = torch.stack([decode_step(column) for column in input_ids.T], dim=1)
    assert (step_logits - model(input_ids).logits).abs().max() < 1e-4


def test_sampling_depends_on_seed_but_not_batch_size(model, tokenizer, monkeypatch):
    samples = sample_windows(model, tokenizer, 5, 24, seed=0)
    assert (samples.shape, samples.dtype) == ((5, 24), torch.int64)
    assert samples.max() < len(tokenizer) < model.config.vocab_size
    assert len(samples.unique(dim=0)) == 5
    assert not torch.equal(samples, sample_windows(model, tokenizer, 5, 24, seed=1))
    monkeypatch.setattr(decoding, "_MAX_BATCH", 2)
    assert torch.equal(samples, sample_windows(model, tokenizer, 5, 24, seed=0))


def test_sampling_follows_model_distribution(model, make_tokenizer):
    tokenizer = make_tokenizer(chat_template=None)
    probabilities = {"a": 0.7, "b": 0.25, "c": 0.05}
    set_output_distribution(model, tokenizer, probabilities)
    text = tokenizer.decode(sample_windows(model, tokenizer, 64, 66, seed=0)[:, 2:].flatten())
    assert set(text) == set(probabilities)
    assert max(abs(text.count(c) / len(text) - p) for c, p in probabilities.items()) < 0.025


@pytest.mark.parametrize(("adds_bos", "pattern"), [(True, r"(<s>\w7*)+"), (False, r"(\w7*<end>)+")])
def test_sampling_alternates_conversations_and_plain_text(model, make_tokenizer, adds_bos, pattern):
    tokenizer = make_tokenizer(adds_bos)
    set_output_distribution(model, tokenizer, {"7": 0.7, "<end>": 0.3})
    texts = tokenizer.batch_decode(sample_windows(model, tokenizer, 6, 64, seed=0))
    for sample_text in texts[0::2]:
        assert re.match(r"<s>(<user>7*<end><assistant>7*<end>){2}", sample_text)
    for sample_text in texts[1::2]:
        assert re.fullmatch(pattern + r"(<s>|\w7*)?", sample_text)
        assert sample_text.count("<") > 2


def test_sampling_interleaves_kinds_and_uses_each_prompt_before_repeating(model, tokenizer):
    set_output_distribution(model, tokenizer, {"7": 1.0})
    kinds = [TextKind(["a", "b", "c"], share=3), TextKind(["q"], is_conversation=True)]
    texts = tokenizer.batch_decode(sample_windows(model, tokenizer, 8, 16, 0, kinds=kinds))
    for cycle_texts in (texts[:4], texts[4:]):
        assert cycle_texts.pop(2).startswith("<s><user>q7777<end><assistant>7")
        assert sorted(cycle_texts) == [f"<s>{prompt}" + "7" * 14 for prompt in "abc"]


def test_sampling_leaves_half_of_a_short_sample_to_the_model(model, tokenizer):
    set_output_distribution(model, tokenizer, {"7": 1.0})
    samples = sample_windows(model, tokenizer, 1, 8, 0, kinds=[TextKind(["x1x2x3x4x5"])])
    assert tokenizer.batch_decode(samples) == ["<s>x1x2777"]


@pytest.mark.parametrize("has_template", [True, False])
def test_calibration_text_is_independent_of_the_sample_slice(model, make_tokenizer, has_template):
    tokenizer = make_tokenizer() if has_template else make_tokenizer(chat_template=None)
    arguments, kinds = (model, tokenizer, 16, 24, 0), load_calibration_kinds()
    samples = sample_windows(*arguments, kinds=kinds)
    assert sum("<user>" in text for text in tokenizer.batch_decode(samples[:, :2])) == (
        4 * has_template
    )
    assert torch.equal(
        samples[9:12], sample_windows(*arguments, kinds=kinds, sample_slice=slice(9, 12))
    )


def test_sampling_truncates_unterminated_user_turn(model, tokenizer):
    set_output_distribution(model, tokenizer, {"7": 1.0})
    (sample_text,) = tokenizer.batch_decode(sample_windows(model, tokenizer, 1, 16, seed=0))
    assert sample_text == "<s><user>7777<end><assistant>77777777"


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{{ messages[0].content }}"])
def test_sampling_falls_back_to_plain_text_for_unusable_template(model, make_tokenizer, template):
    samples = [
        sample_windows(model, make_tokenizer(chat_template=chat_template), 2, 8, seed=0)
        for chat_template in (template, None)
    ]
    assert torch.equal(*samples)


def test_chat_format_excludes_space_before_content():
    vocabulary = ["▁", "▁[INST]", "▁[/INST]", "▁[END]", "▁?"]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "▁?"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }} [END] {% endif %}{% endfor %}"
    )
    chat = extract_chat_format(
        PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    )
    assert (chat.prefix_ids, chat.assistant_turn_ids, chat.user_turn_ids) == ([1], [2], [3, 1])


def test_sampling_rejects_nan_logits_and_restores_model(model, tokenizer):
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(OmniQuantError, match="not finite"):
        sample_windows(model, tokenizer, 2, 8, seed=0)
    assert model.config._attn_implementation == "sdpa"


def test_batch_size_is_limited_by_kv_cache():
    config = AutoConfig.for_model("llama", num_key_value_heads=8)
    with torch.device("meta"):
        model = AutoModel.from_config(config, dtype=torch.bfloat16)
    # Llama-3-8B's KV cache takes 128 KiB per token.
    assert decoding.get_max_batch_size(model, 2048) == 4
    assert decoding.get_max_batch_size(model, 100_000) == 1
