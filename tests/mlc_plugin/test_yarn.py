from tests.mlc_plugin.commands import compile_for_cpu, convert_checkpoint, needs_mlc
from tests.mlc_plugin.reference import assert_logits_match_pytorch
from tests.tiny_models import YARN_ROPE

pytestmark = needs_mlc


def test_logits_match_with_yarn_in_family_of_upstream_blocks(make_checkpoint, tmp_path):
    checkpoint = make_checkpoint("w4g32", "qwen2", rope_parameters=YARN_ROPE)
    directory = convert_checkpoint(checkpoint, tmp_path / "out")
    assert_logits_match_pytorch(checkpoint, directory, compile_for_cpu(directory))
