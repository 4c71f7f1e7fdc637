import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import omniquant
from omniquant.errors import OmniQuantError
from omniquant.testing import save_tiny_model
from omniquant.text.sampling import sample_windows
from tests.tiny_models import EDGE_CASE_MODELS


def compute_perplexity(model_directory, data, num_samples, seq_len):
    """The reference implementation, which uses only transformers."""
    ids = AutoTokenizer.from_pretrained(model_directory)(
        data.read_text(), return_tensors="pt"
    ).input_ids
    input_ids = ids[0, : num_samples * seq_len].view(num_samples, seq_len)
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    with torch.no_grad():
        return model(input_ids, labels=input_ids).loss.exp().item()


@pytest.mark.parametrize("model_name", EDGE_CASE_MODELS)
def test_eval_perplexity_matches_transformers(tmp_path, data, model_name):
    family, overrides = EDGE_CASE_MODELS[model_name]
    model_directory = save_tiny_model(tmp_path, family, **overrides)
    result = omniquant.eval(model_directory, data, windows=2, seq_len=300)
    assert result.perplexity == pytest.approx(
        compute_perplexity(model_directory, data, 2, 300), rel=1e-4
    )


def test_eval_compares_checkpoint_with_baseline(checkpoint, model, data):
    result = omniquant.eval(checkpoint, data, windows=3, baseline=model, device="cpu")
    assert result.seq_len == 300
    assert result.perplexity == pytest.approx(
        compute_perplexity(checkpoint, data, 3, 300), rel=1e-4
    )
    assert result.baseline_perplexity == pytest.approx(
        compute_perplexity(model, data, 3, 300), rel=1e-4
    )
    assert 0 < result.kl < result.kl_p99
    assert 0 < result.top1 < 1


def test_eval_against_itself_has_zero_divergence(checkpoint, data):
    result = omniquant.eval(checkpoint, data, seq_len=100, baseline=checkpoint)
    assert (result.kl, result.kl_p99, result.top1) == (0, 0, 1)


def test_eval_self_data_uses_baseline_and_non_calibration_seed(checkpoint, model, monkeypatch):
    seeds = []

    def record_seed(*arguments):
        seeds.append(arguments[-1])
        return sample_windows(*arguments)

    monkeypatch.setattr("omniquant.evaluation.data.sample_windows", record_seed)
    baseline_only = omniquant.eval(model, "self", windows=3, seq_len=20)
    with_baseline = omniquant.eval(checkpoint, "self", windows=3, seq_len=20, baseline=model)
    assert with_baseline.baseline_perplexity == baseline_only.perplexity
    assert seeds[0] != 0


@pytest.mark.usefixtures("forbid_loading")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": 301}, "use --seq-len 300 or less"),
        ({"seq_len": 1}, "at least 2"),
        ({"windows": 0, "data": "self"}, "at least 1"),
        ({"windows": 99}, "of the 99 samples"),
        ({"backend": "onnx"}, "use torch, tvm or mlc"),
        ({"backend": "mlc"}, "is a full-precision model; pass an MLC-LLM scheme"),
        ({"backend": "torch", "quantization": "q4f16_1"}, "--model-lib; use --backend mlc"),
        ({"quantization": "q4f16_1", "model_lib": "missing.so"}, "missing.so is not a file"),
        ({"backend": "tvm", "blockwise": True}, "--blockwise; use --backend torch"),
        ({"data": "self", "blockwise": True}, "cannot generate --data self"),
        ({"device": "cuda:99"}, "no device"),
        ({"data": "missing.txt"}, "no file"),
        ({"baseline": "./missing"}, "no directory"),
    ],
)
def test_eval_rejects_invalid_options_before_loading(model, data, options, message):
    with pytest.raises(OmniQuantError, match=message):
        omniquant.eval(model, **{"data": data} | options)


@pytest.mark.usefixtures("forbid_loading")
def test_eval_rejects_mismatched_models_before_loading(tmp_path, model, data):
    small = save_tiny_model(tmp_path / "small", "llama", vocab_size=100)
    with pytest.raises(OmniQuantError, match=r"vocab_size 320, .* vocab_size 100"):
        omniquant.eval(model, data, baseline=small)
    with pytest.raises(OmniQuantError, match="outside the model's vocabulary"):
        omniquant.eval(small, data, seq_len=50)

    other = save_tiny_model(tmp_path / "other", "llama", max_position_embeddings=64)
    with pytest.raises(OmniQuantError, match="other; use --seq-len 64"):
        omniquant.eval(model, data, baseline=other, seq_len=65)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(OmniQuantError, match="different tokenizers"):
        omniquant.eval(model, data, baseline=other)


def test_eval_rejects_corrupt_checkpoint(tmp_path, checkpoint, data):
    corrupt = shutil.copytree(checkpoint, tmp_path / "corrupt")
    file = max(corrupt.glob("model*.safetensors"))
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(OmniQuantError, match="altered;"):
        omniquant.eval(corrupt, data)


def test_eval_command_prints_only_json(model, data, run_command):
    output = json.loads(
        run_command("eval", model, "--data", data, "--windows=2", "--seq-len=9", "--json")
    )
    assert output["perplexity"] == pytest.approx(compute_perplexity(model, data, 2, 9), rel=1e-4)
    assert [output[key] for key in ("kl", "top1", "windows", "tokens")] == [None, None, 2, 16]


def test_eval_command_prints_table(model, data, run_command):
    output = run_command("eval", model, "--data", data, "--seq-len=20", "--baseline", model)
    assert "top-1 agreement      100.00% +/- 0.00%\n" in output
    assert "Too few" not in output


def test_eval_command_explains_missing_error_bars(model, data, run_command):
    output = run_command("eval", model, "--data", data, "--windows=2", "--seq-len=20")
    assert "+/-" not in output
    assert "Too few independent samples for error bars: 2," in output


def test_eval_assistant_perplexity_matches_transformers(checkpoint, model, chats):
    tokenizer = AutoTokenizer.from_pretrained(model)
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    losses, token_count = [], 0
    for line in chats.read_text().splitlines():
        messages = json.loads(line)["messages"]
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        token_count += len(ids) - 1
        with torch.no_grad():
            log_probs = reference(ids[None]).logits[0].log_softmax(-1)
        for index in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)
            start = len(prompt["input_ids"])
            end = ids.tolist().index(tokenizer.eos_token_id, start) + 1
            losses += [-log_probs[i - 1, ids[i]] for i in range(start, end)]

    result = omniquant.eval(checkpoint, chats, baseline=model)
    assert (result.windows, result.conversations, result.tokens) == (9, 9, token_count)
    assert (result.assistant.tokens, result.assistant.independent_samples) == (len(losses), 9)
    expected = torch.stack(losses).mean().exp().item()
    assert result.assistant.baseline_perplexity == pytest.approx(expected, rel=1e-4)
    assert result.baseline_is_source is True
    worst_kls = [case.kl for case in result.worst]
    assert worst_kls == sorted(worst_kls, reverse=True)
    assert worst_kls[0] > result.assistant.kl
    blockwise = omniquant.eval(checkpoint, chats, baseline=model, blockwise=True)
    assert blockwise.assistant.kl == pytest.approx(result.assistant.kl, rel=1e-3)


def test_eval_command_lists_worst_cases_and_labels_other_baseline(
    tmp_path, checkpoint, chats, run_command
):
    other = save_tiny_model(tmp_path, "llama", max_position_embeddings=300, intermediate_size=64)
    output = run_command("eval", checkpoint, "--data", chats, "--baseline", other)
    assert output.split()[:4] == ["all", "tokens", "assistant's", "tokens"]
    assert output.count("chats.jsonl, line ") == output.count("the baseline predicts") == 5
    assert "The baseline is not the model that" in output
