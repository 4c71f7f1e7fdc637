import pytest
import torch
from transformers import AutoModelForCausalLM

from omniquant.errors import OmniQuantError
from omniquant.models.loading import load_tokenizer
from omniquant.testing import save_tiny_model
from scripts.gpt2_as_opt import convert_to_opt


def test_converted_model_has_the_logits_and_tokenizer_of_gpt2(tmp_path):
    source = save_tiny_model(tmp_path / "gpt2", "gpt2", tie_word_embeddings=True)
    convert_to_opt(source, tmp_path / "opt")
    gpt2, opt = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("gpt2", "opt"))
    input_ids = torch.arange(60).view(2, 30)
    assert opt.config.model_type == "opt"
    assert (opt(input_ids).logits - gpt2(input_ids).logits).abs().max() < 1e-4
    assert load_tokenizer(tmp_path / "opt").encode("A fox") == load_tokenizer(source).encode(
        "A fox"
    )

    with pytest.raises(OmniQuantError, match="not an empty directory"):
        convert_to_opt(source, tmp_path / "opt")
    with pytest.raises(OmniQuantError, match="model_type 'opt'"):
        convert_to_opt(tmp_path / "opt", tmp_path / "again")
