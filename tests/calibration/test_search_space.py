import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import omniquant
from omniquant.architecture import Architecture
from omniquant.calibration.config import build_calibration_config
from omniquant.calibration.mixed.selection import allocate_formats
from omniquant.calibration.search_space import SearchSpace
from omniquant.checkpoint.served_size import check_scheme, count_weight_bytes
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme

TIED = Architecture(576, 1536, 12, 9, 3, 64, 49153, 8192, tied=True)
MOE = Architecture(512, 96, 4, 8, 2, 64, 1000, 8192, "qwen3_moe", num_experts=3, qk_norm=True)


@pytest.fixture(scope="module")
def config_directory(llama, tmp_path_factory):
    """A model without weights or a tokenizer, so only errors from before a download can occur."""
    directory = tmp_path_factory.mktemp("config_only")
    shutil.copy(llama / "config.json", directory)
    return directory


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    st.sampled_from([TIED, MOE]),
    st.sampled_from(["mixed", "mixed_h16_bf16"]),
    st.sampled_from([{}, {"layers.1.*": "8", "layers.1.*.o_proj": "w2g32"}]),
    st.floats(1, 5),
    st.integers(0, 2**32),
)
def test_selected_scheme_never_exceeds_max_size(architecture, name, pins, size_ratio, seed):
    request, rng = Scheme.parse(name), np.random.default_rng(seed)
    max_size = int(size_ratio * SearchSpace.create(architecture, request, 2**40, pins).min_size)
    space = SearchSpace.create(architecture, request, max_size, pins)
    divergences = {
        matrix: rng.lognormal() * np.array([4.0**-f.bits * f.group_size**0.2 for f in formats])
        for matrix, formats in space.candidates.items()
    }
    scheme = space.build_scheme(allocate_formats(space, divergences))
    check_scheme(architecture, scheme)
    assert scheme.name == name
    size_bytes = count_weight_bytes(architecture, scheme)
    planned_bytes = count_weight_bytes(architecture, space.build_planning_scheme())
    assert 0.9 * min(max_size, planned_bytes) < size_bytes <= min(max_size, planned_bytes)


def test_pins_apply_to_fused_matrices_by_specificity():
    pins = {"down_proj": "w3", "layers.1.mlp.down_proj": "w8g512", "v_proj": "6"}
    pins |= {"lm_head": "w4g128"}
    space = SearchSpace.create(TIED, Scheme.parse("mixed"), 2**40, pins)
    names = {
        matrix.module_names[0]: [item.name for item in formats]
        for matrix, formats in space.candidates.items()
    }
    assert names["model.embed_tokens"] == ["w4g64"]
    assert names["model.layers.1.mlp.down_proj"] == ["w8g512"]
    assert names["model.layers.11.mlp.down_proj"] == ["w3g1536"]
    assert names["model.layers.0.self_attn.q_proj"] == ["w6g64", "w6g576"]
    assert len(names["model.layers.0.self_attn.o_proj"]) == 10


def test_impossible_size_is_rejected_with_the_smallest_size(config_directory, tmp_path):
    with pytest.raises(OmniQuantError, match="smallest mixed model has") as error:
        omniquant.quantize(config_directory, "mixed", tmp_path / "out", max_size="1KB")
    assert not list(tmp_path.iterdir())
    match = re.search(r"has ([\d,]+); pass --max-size (\S+) or more", str(error.value))
    min_size, arguments = (
        int(match[1].replace(",", "")),
        (config_directory, "mixed", "fast", 4, 8, 0),
    )
    for max_size in (min_size, match[2]):
        assert build_calibration_config(*arguments, max_size=max_size).search_space
    with pytest.raises(OmniQuantError, match="smallest"):
        build_calibration_config(*arguments, max_size=min_size - 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": None}, r"pass --max-size, such as 1MiB \(as w3g128\)"),
        ({"max_size": "3"}, "--max-size is '3'; pass a positive size"),
        ({"scheme": "w3g128"}, "remove --max-size, or use -q mixed"),
        ({"scheme": "w3", "max_size": None, "settings": {"lm_head": 6}}, "remove --set lm_head"),
        ({"recipe": "rtn"}, "pass --recipe gptq"),
        ({"settings": {"layers.7.*": 4}}, "matches no quantized layer; use .*1.mlp.down_proj"),
        ({"scheme": "mixed_h16", "settings": {"lm_head": 6}}, "matches no quantized layer"),
        ({"settings": {"o_proj": 5}}, "Cannot pin o_proj to '5'"),
        ({"settings": {"o_proj": "w4g48"}}, "Cannot pin o_proj to 'w4g48'"),
        ({"settings": {"o_proj": "w4g0"}}, "Cannot pin o_proj to 'w4g0'"),
        ({"settings": {"q_proj": 3, "v_proj": 6}}, "both pin the fused matrix"),
        ({"settings": {"*": 8}, "max_size": "200KB"}, "smallest mixed model with these pins"),
        ({"settings": {"code_epoch": 4}}, "try code_epochs"),
    ],
)
def test_invalid_mixed_arguments_are_rejected(config_directory, tmp_path, options, message):
    options = {"scheme": "mixed", "max_size": "1MB"} | options
    with pytest.raises(OmniQuantError, match=message):
        omniquant.quantize(config_directory, output=tmp_path / "out", **options)
