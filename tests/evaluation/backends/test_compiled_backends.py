import importlib.util
import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import omniquant
from omniquant.errors import OmniQuantError
from omniquant.evaluation.backends.mlc_build import compile_mlc_library
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.runtime.devices import find_device
from omniquant.testing import save_tiny_model

HAS_MLC = importlib.util.find_spec("mlc_llm") is not None
requires_mlc = pytest.mark.skipif(not HAS_MLC, reason="MLC-LLM is not installed")
BACKENDS = ["tvm", pytest.param("mlc", marks=requires_mlc)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_backend_matches_pytorch(checkpoint, model, data, backend):
    result = omniquant.eval(checkpoint, data, windows=2, baseline=checkpoint, backend=backend)
    assert result.perplexity == pytest.approx(result.baseline_perplexity, rel=0.005)
    # The CPU kernels quantize activations; that error must be small relative to the weights' error.
    assert result.kl < 0.01 * omniquant.eval(checkpoint, data, windows=2, baseline=model).kl


@pytest.mark.parametrize("backend", ["torch", *BACKENDS])
def test_step_matches_iter_logits(checkpoint, backend):
    input_ids = torch.arange(270)
    reference = ModelSpec.open(checkpoint).load(270)
    expected = torch.cat(list(reference.iter_logits([input_ids]))).cpu()[-3:]
    loaded_model = ModelSpec.open(checkpoint, backend).load(270)
    for _ in range(2):
        loaded_model.reset()
        actual = [loaded_model.step(chunk.tolist()).cpu() for chunk in input_ids.split([268, 1, 1])]
        relative_errors = (torch.stack(actual) - expected).norm(dim=1) / expected.norm(dim=1)
        assert relative_errors.max() < 0.05


def test_eval_of_compiled_model_matches_its_checkpoint(tmp_path, checkpoint, model, data):
    compiled = omniquant.compile(checkpoint, tmp_path / "compiled")
    options = {"windows": 2, "seq_len": 30, "baseline": model}
    expected = omniquant.eval(checkpoint, data, backend="tvm", **options)
    # A compiled directory does not record the checksum of its source model.
    assert omniquant.eval(compiled, data, **options) == replace(expected, baseline_is_source=None)

    with pytest.raises(OmniQuantError, match="is compiled; use --backend tvm"):
        omniquant.eval(compiled, data, backend="torch")
    with pytest.raises(OmniQuantError, match="pass a --baseline or other --data"):
        omniquant.eval(compiled, "self")
    with pytest.raises(OmniQuantError, match="does not run in PyTorch"):
        omniquant.eval(model, data, baseline=compiled)


@pytest.mark.skipif(HAS_MLC, reason="MLC-LLM is installed")
def test_mlc_backend_reports_missing_mlc_llm(checkpoint, data):
    with pytest.raises(OmniQuantError, match="MLC-LLM is not installed"):
        omniquant.eval(checkpoint, data, backend="mlc")


@requires_mlc
def test_mlc_upstream_scheme_matches_fake_quantized_model(tmp_path, data):
    # A non-default RoPE base under transformers 5's key, which MLC-LLM does not read.
    rope = {"rope_type": "default", "rope_theta": 500000.0}
    model = save_tiny_model(tmp_path / "fp_model", "llama", rope_parameters=rope)
    fake_quantized = shutil.copytree(model, tmp_path / "fake_quantized")
    weights = load_file(model / "model.safetensors")
    for (
        weight
    ) in weights.values():  # MLC-LLM stores this scheme's scales and norm weights as bfloat16.
        if weight.ndim == 1:
            weight.copy_(weight.bfloat16())
        else:
            groups = weight.view(-1, 32)
            scales = groups.abs().amax(1, keepdim=True) / 7
            groups.copy_((groups / scales + 7).round().sub(7) * scales.bfloat16())
    save_file(weights, fake_quantized / "model.safetensors", {"format": "pt"})

    options = {"windows": 2, "seq_len": 300, "baseline": fake_quantized}
    result = omniquant.eval(model, data, quantization="q4f32_1", **options)
    assert result.perplexity == pytest.approx(result.baseline_perplexity, rel=0.005)
    assert result.kl < 1e-3
    with pytest.raises(OmniQuantError, match=r"gen_config.*invalid choice"):
        omniquant.eval(model, data, quantization="q9", **options)


@requires_mlc
def test_mlc_backend_rejects_mismatched_library_and_weights(tmp_path, checkpoint, data):
    directory = shutil.copytree(
        ModelSpec.open(checkpoint, "mlc").get_mlc_directory(), tmp_path / "converted"
    )
    options = {"windows": 1, "model_lib": compile_mlc_library(directory, find_device("auto"), 300)}
    expected = omniquant.eval(checkpoint, data, windows=1, backend="mlc")
    assert omniquant.eval(directory, data, **options) == expected

    with pytest.raises(OmniQuantError, match="as an MLC-LLM library"):
        omniquant.eval(directory, data, model_lib=data)
    config = directory / "mlc-chat-config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization": "q4f16_1"}))
    with pytest.raises(OmniQuantError, match=r"omniquant_w3g64.* does not match .*q4f16_1"):
        omniquant.eval(directory, data, **options)
    (directory / "params_shard_0.bin").write_bytes(b"")
    with pytest.raises(OmniQuantError, match="missing or truncated"):
        omniquant.eval(directory, data, **options)


@pytest.mark.parametrize("chunk_size", [100, 128, 256, 600])
def test_mlc_backend_yields_standard_chunks_for_any_prefill_chunk_size(chunk_size):
    from omniquant.evaluation.backends.mlc import MlcBackend

    def forward_identity(_, token_ids):
        assert len(token_ids) <= chunk_size
        return torch.tensor(token_ids)[:, None]

    backend = object.__new__(MlcBackend)
    backend._has_extend = False
    backend._chunk_size, backend._forward, backend.reset = (
        chunk_size,
        forward_identity,
        lambda: None,
    )
    input_ids = torch.arange(600)
    chunks = [chunk[:, 0].tolist() for chunk in backend.iter_logits([input_ids])]
    assert chunks == [chunk.tolist() for chunk in input_ids.split(256)]
