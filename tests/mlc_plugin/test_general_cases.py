"""The tiny models of ``test_general_route.py`` are sharp enough for its KL limit to find errors."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.activations import ACT2CLS

from tests.mlc_plugin.general_cases import classic
from tests.tiny_models import save_named_model
from tests.tvm_schedules.decode_scenario import MAX_MEAN_KL

_ACTIVATION_CLASSES = tuple(cls[0] if isinstance(cls, tuple) else cls for cls in ACT2CLS.values())
_TOKEN_COUNT = 64


def stretch_positions(module, arguments, options):
    return arguments, options | {"position_ids": 2 * torch.arange(_TOKEN_COUNT)[None]}


def apply_relu(module, arguments, output):
    return arguments[0].relu()


def skip_norm_parameters(module, arguments, output):
    """Computes an RMSNorm without weights."""
    return torch.nn.functional.rms_norm(arguments[0], output.shape[-1:])


@pytest.mark.parametrize("name", classic.CASES)
@torch.no_grad()
def test_tiny_model_exceeds_kl_limit_with_wrong_positions_activation_or_norm(name, tmp_path):
    directory = save_named_model(tmp_path, name, **classic.CASES[name].config_overrides)
    model = AutoModelForCausalLM.from_pretrained(directory)
    generator = torch.Generator().manual_seed(0)
    input_ids = torch.randint(model.config.vocab_size, (1, _TOKEN_COUNT), generator=generator)
    expected = model(input_ids).logits.log_softmax(-1)
    activation = next(item for item in model.modules() if isinstance(item, _ACTIVATION_CLASSES))
    *_, norm = (item for item in model.modules() if "Norm" in type(item).__name__)
    for register_error in (
        lambda: model.register_forward_pre_hook(stretch_positions, with_kwargs=True),
        lambda: activation.register_forward_hook(apply_relu),
        lambda: norm.register_forward_hook(skip_norm_parameters),
    ):
        with register_error():
            actual = model(input_ids).logits.log_softmax(-1)
        kl = (expected.exp() * (expected - actual)).sum(-1).mean()
        assert kl > MAX_MEAN_KL
