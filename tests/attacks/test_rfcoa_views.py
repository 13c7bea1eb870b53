import torch

from labrig.attacks.augmentation import diversify_frames
from labrig.attacks.rfcoa.views import create_random_view

IMAGES = torch.rand((2, 3, 64, 64), generator=torch.Generator().manual_seed(0))


def measure_print_scale(view_index, min_scale):
    """Return the fraction of the view's rows that depend on the image."""
    black, white = (
        create_random_view(images, 100, min_scale, view_index, torch.Generator().manual_seed(view_index))
        for images in (torch.zeros_like(IMAGES), torch.ones_like(IMAGES))
    )
    row_changes = (white - black)[0, 0].amax(dim=1)
    return float((row_changes > row_changes.max() / 2).float().mean())


def test_views_cover_every_scale_from_min_scale_to_the_whole_frame():
    scales = sorted(measure_print_scale(view_index, 0.4) for view_index in range(90))
    assert 0.4 <= scales[0] < 0.43 and scales.count(1) == 30
    assert torch.tensor(scales[:60]).diff().max() < 0.08 and scales[59] > 0.75


def test_min_scale_of_one_gives_only_whole_frames():
    for view_index in range(3):
        actual = create_random_view(IMAGES, 48, 1.0, view_index, torch.Generator().manual_seed(0))
        assert torch.equal(actual, diversify_frames(IMAGES, 48, torch.Generator().manual_seed(0)))
