"""The CUDA kernels' configurations and the tuning database."""

import itertools
import json
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

from omniquant.benchmark.kernels import get_decoder_ops
from omniquant.benchmark.model_presets import MODEL_PRESETS
from omniquant.benchmark.tuning_database import save_gpu_entry
from omniquant.compiler.cache import compute_source_digest
from omniquant.compiler.weight_formats import parse_scheme
from omniquant.runtime.library import PREFILL_CHUNK_SIZE
from tests.tvm_schedules.test_cuda_linear import assert_linear_matches_numpy
from tvm_schedules.cuda import config_store
from tvm_schedules.cuda.config import (
    GemvConfig,
    KernelConfig,
    PrefillConfig,
    SplitKConfig,
    derive_default_config,
    generate_candidate_configs,
)
from tvm_schedules.cuda.gpu import Gpu
from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.layout import MatrixFormat
from tvm_schedules.ops.linear import LinearOp
from tvm_schedules.testing.cases import A100, OPS
from tvm_schedules.versions import tvm_core

OP = LinearOp(MatrixFormat(4096, 4096, 3, 128))
CUSTOM_CONFIG = KernelConfig(
    SplitKConfig(4, 2, 3), SplitKConfig(4, 4, 2), PrefillConfig(2, 8, 128, 2)
)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIQUANT_CACHE", str(tmp_path))


def save_entry(device_name, sm_count, shapes):
    save_gpu_entry(
        80,
        config_store.GpuEntry(device_name, sm_count, shapes),
        config_store.get_user_database_path(),
    )


@cache
def get_preset_ops(shape, scheme):
    return list(get_decoder_ops(MODEL_PRESETS[shape], parse_scheme(scheme)).values())


def test_preset_shapes_have_valid_defaults_and_32_bit_indices():
    for shape in MODEL_PRESETS:
        for scheme in ("fp16", "w4g32", "w2", "w8g32"):
            for op in get_preset_ops(shape, scheme):
                assert all(
                    derive_default_config(op, gpu).is_valid_for(op)
                    for gpu in (Gpu(86, 16), Gpu(80, 108), Gpu(90, 132), Gpu(120, 170))
                )
                matrix = op.matrix
                assert matrix.get_word_offset(matrix.tile_count, 0) < 2**31
                assert 4 * PREFILL_CHUNK_SIZE * max(matrix.rows, matrix.columns) < 2**31


def test_linear_kernel_rejects_matrix_beyond_32_bit_indices():
    with pytest.raises(ValueError, match="32-bit"):
        LinearKernel(LinearOp(MatrixFormat.make_float_format(2**18, 2**14)), A100).build_function()


def test_candidates_start_with_default_and_are_unique():
    default = derive_default_config(OP, Gpu(90, 132))
    configs = generate_candidate_configs(OP, Gpu(90, 132))
    assert configs[0] == default
    assert len(set(configs)) == len(configs) > 4
    assert [type(config.one_token) for config in configs[:2]] == [GemvConfig, SplitKConfig]


def test_default_config_uses_the_sm_count_of_the_installed_gpu(monkeypatch):
    devices = [
        SimpleNamespace(exist=True, compute_version="8.6", multi_processor_count=28),
        SimpleNamespace(exist=True, compute_version="8.9", multi_processor_count=24),
        SimpleNamespace(exist=False),
    ]
    monkeypatch.setattr(tvm_core, "cuda", devices.__getitem__)
    blocks = {
        version: config_store.get_kernel_config(OP, version).one_token.blocks
        for version in (80, 89, 100, 103)
    }
    assert blocks == {80: 108, 89: 24, 100: 148, 103: 148}


def test_default_gemv_leaves_half_of_an_sm_to_the_next_kernel():
    for shape, scheme in itertools.product(MODEL_PRESETS, ("w4g32", "w2", "w8g32")):
        for op in get_preset_ops(shape, scheme):
            config = derive_default_config(op, Gpu(90, 132)).one_token
            assert config.get_shared_layout(op).nbytes + 1024 <= 228 * 1024 // 2
            assert config.warps * 32 * config.registers <= 65536 // 2


def test_saved_config_changes_kernel_and_cache_key():
    default_script, digest = (
        LinearKernel(OP, A100, one_token=True).build_function().script(),
        compute_source_digest(),
    )
    save_entry("A100", 108, {config_store.format_shape_key(OP): CUSTOM_CONFIG})
    assert (
        config_store.get_kernel_config(OP, 80)
        == CUSTOM_CONFIG
        != config_store.get_kernel_config(OP, 90)
    )
    assert LinearKernel(OP, A100, one_token=True).build_function().script() != default_script
    assert compute_source_digest() != digest


def test_database_merges_same_device_and_resets_for_another():
    save_entry("A100", 108, {config_store.format_shape_key(OP): CUSTOM_CONFIG})
    save_entry("A100", 108, {})
    assert config_store.get_kernel_config(OP, 80) == CUSTOM_CONFIG
    save_entry("A30", 56, {})
    assert (
        config_store.get_kernel_config(OP, 80)
        == derive_default_config(OP, Gpu(80, 56))
        != derive_default_config(OP, Gpu(80, 108))
    )


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"stages": 9},
        {"stages": 1},
        {"warps": 3},
        {"tiles": "2"},
        {"tiles": 0},
        {"tiles": 2.0},
        {"rows": 1},
    ],
)
def test_database_rejects_invalid_config(invalid_fields):
    save_entry("A100", 108, {config_store.format_shape_key(OP): CUSTOM_CONFIG})
    values = json.loads(config_store.get_user_database_path().read_text())
    values["sm_80"]["shapes"][config_store.format_shape_key(OP)]["prefill"] |= invalid_fields
    config_store.get_user_database_path().write_text(json.dumps(values))
    with pytest.raises(config_store.TuningDatabaseError, match="delete it"):
        config_store.get_kernel_config(OP, 80)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("{", "top level"),
        ("[]", "top level"),
        ('{"sm_80": {"card": "A"}}', "sm_80.multiprocessors"),
    ],
)
def test_database_error_names_malformed_field(content, reason):
    config_store.get_user_database_path().write_text(content)
    with pytest.raises(config_store.TuningDatabaseError, match=reason):
        config_store.get_kernel_config(OP, 80)


def test_custom_config_matches_numpy():
    op = replace(OPS[1], matrix=MatrixFormat(150, 1888, 3, 32))
    assert CUSTOM_CONFIG.is_valid_for(op)
    assert_linear_matches_numpy(LinearKernel(op, A100, config=CUSTOM_CONFIG), [1, 9, 33, 129])


def test_shared_memory_just_under_48_kib_still_launches():
    op = LinearOp(MatrixFormat(32, 20480, 2, 128), gate="silu")
    config = replace(derive_default_config(op, Gpu(80, 108)), one_token=SplitKConfig(4, 16, 1))
    launches = assert_linear_matches_numpy(
        LinearKernel(op, A100, one_token=True, config=config), [1]
    )
    assert launches[1][0].shared_bytes > 48 * 1024
