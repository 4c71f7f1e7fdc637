import re
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard

import omniquant
from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint
from omniquant.models.hub import read_config
from omniquant.publishing.card import render_card
from omniquant.publishing.loaders import get_transformers_support, get_vllm_support
from omniquant.publishing.package import ModelPackage
from omniquant.runtime.decoder import Decoder
from omniquant.scheme import Scheme
from omniquant.testing import save_tiny_model
from tests.mixed_schemes import quantize_mixed
from tests.tiny_models import save_named_model


def run_python_example(card):
    (code,) = re.findall("```python\n(.*?)```", card, re.DOTALL)
    exec(code.replace("max_new_tokens=32", "max_new_tokens=2"), {})


def test_card_transformers_example_runs(checkpoint, monkeypatch, capsys):
    card = render_card(ModelPackage.open(checkpoint))
    monkeypatch.chdir(checkpoint)
    run_python_example(card)
    assert "<|im_start|>user\nWhy is the sky blue?" in capsys.readouterr().out
    assert "--quantization omniquant_w3g64 --conv-template auto" in card
    assert "- License: acme-1.0 (see LICENSE)\n" in card


def test_card_transformers_example_runs_for_falcon_without_template(tmp_path, monkeypatch, capsys):
    model = save_tiny_model(tmp_path / "model", "falcon")
    (model / "chat_template.jinja").unlink()
    checkpoint = omniquant.quantize(model, "w4g32_h16", tmp_path / "out", recipe="rtn").path
    monkeypatch.chdir(checkpoint)
    run_python_example(render_card(ModelPackage.open(checkpoint)))
    assert "The sky is blue because" in capsys.readouterr().out


def test_card_takes_license_of_earlier_checkpoint_from_hub_model(checkpoint, monkeypatch):
    licenses = {"owner/base": {"license": "mit"}}
    monkeypatch.setattr("omniquant.publishing.card.read_license_metadata", licenses.get)
    package = ModelPackage.open(checkpoint)
    manifest = package.manifest.model_copy(update={"model": "owner/base", "license": {}})
    metadata = ModelCard(render_card(replace(package, manifest=manifest))).data.to_dict()
    expected = {"base_model": "owner/base", "base_model_relation": "quantized", "license": "mit"}
    assert expected.items() <= metadata.items()


EXPERTS = {"model_type": "mixtral", "num_experts": 2, "chosen_experts": 1}


@pytest.mark.parametrize(
    ("scheme_name", "fields", "expected"),
    [
        ("w4g128", {"tied": True}, ("direct", "any")),
        ("w4g128_h16", {}, ("direct", "any")),
        ("w4g128", {}, ("direct", "humming")),
        ("w4g128", {"vocab_size": 32001}, ("direct", "none")),
        ("w3g128", {"tied": True, "vocab_size": 32001}, ("direct", "humming")),
        ("w4a4", {}, ("none", "none")),
        ("w4g128_h16", EXPERTS, ("none", "any")),
        ("w4g128_sym_h16", EXPERTS, ("direct", "any")),
        ("w4g128_sym_h16", EXPERTS | {"intermediate_size": 192}, ("none", "none")),
    ],
)
def test_loader_support_follows_documented_limits(
    licensed_checkpoint, scheme_name, fields, expected
):
    architecture = replace(Checkpoint.open(licensed_checkpoint).architecture, **fields)
    arguments = (architecture, Scheme.parse(scheme_name))
    assert (get_transformers_support(*arguments), get_vllm_support(*arguments)) == expected


def test_card_of_mixed_checkpoint_states_mean_bits_and_both_sizes(tmp_path):
    model = save_tiny_model(tmp_path / "model", "llama", vocab_size=4096)
    checkpoint = quantize_mixed(model, tmp_path / "out")
    card = render_card(ModelPackage.open(checkpoint.path))
    # A block's matrices have 2, 1, 4 and 2 ninths of its weights: 4, 2, 8, 3 and 4, 6, 3, 8 bits.
    assert f"quantized to {(48 + 42) / 18:.2f} bits per weight on average (`mixed`)" in card
    sizes = re.search(r"Download size: (.*) MiB\n- Weights in memory.*: (.*) MiB\n", card).groups()
    file_bytes = sum(path.stat().st_size for path in checkpoint.path.iterdir())
    served_bytes = Decoder(checkpoint.architecture, checkpoint.scheme).weight_bytes
    assert sizes == (f"{file_bytes / 2**20:.1f}", f"{served_bytes / 2**20:.1f}")
    assert file_bytes > 1.3 * served_bytes
    assert "--quantization omniquant_mixed --conv-template auto" in card


@pytest.mark.parametrize(("name", "expected"), [("gpt2", "none"), ("phi", "direct")])
def test_transformers_support_of_general_family_follows_its_row(name, expected, tmp_path):
    architecture = Architecture.from_config(read_config(save_named_model(tmp_path, name)))
    assert get_transformers_support(architecture, Scheme.parse("w4g32")) == expected
