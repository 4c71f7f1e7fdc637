import torch

from omniquant.calibration.execution.activation_cache import DiskActivationCache


def test_disk_activation_cache_is_indexed_like_a_tensor(tmp_path):
    expected, cache = torch.randn(7, 3, 5), DiskActivationCache((7, 3, 5), tmp_path)
    cache[4:], cache[:4] = expected[4:], expected[:4]
    for indices in (slice(None), slice(5, 99), torch.tensor([6, 0, 3])):
        assert torch.equal(cache[indices], expected[indices])
    assert not list(tmp_path.iterdir())
