import torch

from labrig.calibration.surrogates.pcnet.model import PCNet
from labrig.calibration.surrogates.pcnet.muon import apply_muon_step
from labrig.runtime.backend import select_backend
from labrig.runtime.optimization import seed_global_generator


def test_pcnet_has_the_same_state_and_results_with_and_without_fast_kernels():
    with seed_global_generator(0, torch.device("cpu")):
        fast, plain = (PCNet(96, 128, 32, select_backend("cpu", precision)) for precision in ("float32", "baseline"))
        plain.grid.uniform_(-1, 1)
        plain.scene.uniform_(0.3, 0.7)
        plain.confidence.fill_(1)
        patterns = torch.rand(2, 3, 32, 32)
    fast.load_state_dict(plain.state_dict())
    torch.testing.assert_close(fast(patterns), plain(patterns))
    actual, expected = (
        torch.autograd.grad(model(patterns).square().mean(), [*model.shading.parameters()]) for model in (fast, plain)
    )
    assert max((a - e).norm() / e.norm() for a, e in zip(actual, expected, strict=True)) < 0.01


def test_muon_step_has_equal_singular_values_and_descends():
    weight, gradient = torch.zeros(8, 4, 3, 3), torch.randn(8, 4, 3, 3, generator=torch.Generator().manual_seed(0))
    weight.grad = gradient = gradient * torch.logspace(-5, -4, 8)[:, None, None, None]
    apply_muon_step(weight, torch.zeros_like(weight), learning_rate=0.5)
    torch.testing.assert_close(torch.linalg.svdvals(weight.flatten(1)), torch.full([8], 0.5), atol=0.17, rtol=0)
    assert (weight * gradient).sum() < 0
    assert weight.grad is None
