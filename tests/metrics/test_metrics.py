import numpy as np
import pytest
import torch
from skimage.color import deltaE_ciede2000, rgb2lab
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from labrig.metrics.delta_e import compute_ciede2000, compute_delta_e
from labrig.metrics.psnr import compute_psnr
from labrig.runtime.tensors import to_tensor
from labrig.sessions.scoring.metrics import compute_stealth
from tests.support import make_textures

# From Sharma, Wu and Dalal (2005), Table I: the blue region, greys, and both sides of the hue's wrap.
SHARMA = [
    ((50, 2.6772, -79.7751), (50, 0, -82.7485), 2.0425),
    ((50, -1.3802, -84.2814), (50, 0, -82.7485), 1.0),
    ((50, 0, 0), (50, -1, 2), 2.3669),
    ((50, 2.49, -0.001), (50, -2.49, 0.0009), 7.1792),
    ((50, 2.49, -0.001), (50, -2.49, 0.0011), 7.2195),
    ((50, 2.5, 0), (73, 25, -18), 27.1492),
    ((60.2574, -34.0099, 36.2677), (60.4626, -34.1751, 39.4387), 1.2644),
    ((2.0776, 0.0795, -1.135), (0.9033, -0.0636, -0.5514), 0.9082),
]


@pytest.mark.parametrize(("first", "second", "expected"), SHARMA)
def test_ciede2000_matches_sharmas_table(first, second, expected):
    a, b = (tuple(torch.tensor(lab, dtype=torch.float64)) for lab in (first, second))
    assert float(compute_ciede2000(a, b)) == pytest.approx(expected, abs=1e-4)
    assert float(compute_ciede2000(b, a)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore::skimage.util.PendingSkimage2Change")  # skimage2 is not out yet
@pytest.mark.parametrize("grey", [False, True])
def test_metrics_match_scikit_image(grey):
    a, b = (image[..., [0, 0, 0]] if grey else image for image in make_textures(2))
    actual = compute_stealth(a, b)
    options = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False, "channel_axis": 2}
    assert actual["delta_e"] == pytest.approx(deltaE_ciede2000(rgb2lab(a), rgb2lab(b)).mean(), abs=2e-3)
    assert actual["ssim"] == pytest.approx(structural_similarity(a, b, data_range=255, **options), abs=1e-4)
    assert actual["l2"] == pytest.approx(np.linalg.norm(a - b.astype(float), axis=2).mean(), rel=1e-5)
    assert actual["linf"] == pytest.approx(np.abs(a - b.astype(float)).max(axis=2).mean(), rel=1e-5)
    assert float(compute_psnr(to_tensor(a), to_tensor(b))) == pytest.approx(peak_signal_noise_ratio(a, b), abs=1e-3)


def test_stealth_uses_only_the_central_square():
    frame = np.full((24, 32, 3), 100, np.uint8)
    changed = frame.copy()
    changed[:, :4] = changed[:, -4:] = 0
    assert compute_stealth(changed, frame)["l2"] == 0


@pytest.mark.parametrize("level", [0.0, 0.5, 1.0])
def test_gradients_are_finite_on_greys(level):
    image = torch.full((1, 3, 4, 4), level, requires_grad=True)
    for other in (image.detach(), torch.full_like(image, 0.25)):
        assert torch.autograd.grad(compute_delta_e(image, other).sum(), image)[0].isfinite().all()
