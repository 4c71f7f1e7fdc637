"""The served size that ``plan`` counts for a general family is that of MLC-LLM's model."""

import pytest

from omniquant.architecture import Architecture
from omniquant.checkpoint.served_size import count_weight_bytes
from omniquant.compiler.support import get_mlc_model_type
from omniquant.models.hub import read_config
from omniquant.scheme import Scheme
from tests.mixed_schemes import make_mixed_scheme
from tests.mlc_plugin.commands import needs_mlc
from tests.mlc_plugin.general_cases import load_cases
from tests.tiny_models import save_named_model
from tvm_schedules.layout import count_array_bytes

CASES = load_cases()


@needs_mlc
@pytest.mark.parametrize("name", CASES)
def test_count_weight_bytes_equals_parameters_of_general_route(name, tmp_path):
    from mlc_llm.model import MODELS

    from mlc_plugin.model import build_model, make_model_entry

    config = read_config(save_named_model(tmp_path, name, **CASES[name].config_overrides))
    architecture = Architecture.from_config(config)
    if (model_type := get_mlc_model_type(architecture)) not in (None, *MODELS):
        pytest.skip(f"this MLC-LLM has no {model_type}")
    for scheme in (Scheme.parse(CASES[name].scheme), make_mixed_scheme(architecture)):
        model = build_model(make_model_entry(architecture).config.from_dict(config), scheme)
        expected = sum(count_array_bytes(p.shape, str(p.dtype)) for p in model.parameters())
        assert count_weight_bytes(architecture, scheme) == expected
