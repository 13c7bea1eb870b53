import threading

import pytest
import torch
from torch import nn

from labrig.runtime.acceleration import accelerate_network
from labrig.runtime.backend import Backend, select_backend
from labrig.runtime.folding import FullSizeConvolution
from labrig.runtime.optimization import seed_global_generator
from labrig.runtime.pretrained import create_timm_model
from labrig.runtime.quantization import Int8Convolution
from labrig.runtime.winograd import WinogradConvolution

CPU = Backend(torch.device("cpu"))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        with seed_global_generator(0, CPU.device):
            self.convolution, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4 * 6 * 6, 5)
            nn.init.normal_(self.norm.bias)
        self.eval().requires_grad_(False)

    def compute_features(self, images):
        return self.norm(self.convolution(images)).relu()

    def forward(self, images):
        return self.head(self.compute_features(images).flatten(1))


class UsesView(Plain):
    def forward(self, images):
        return self.head(self.compute_features(images).view(len(images), -1))


class UsesViewAcrossBatch(Plain):
    def forward(self, images):
        return self.head(self.compute_features(images).view(-1, 6, 6).reshape(len(images), -1))


class HasShortcut(Plain):
    def compute_features(self, images):
        features = self.convolution(images)
        return features + self.norm(features)


class HasGradientOnlyShortcut(Plain):
    """Folding keeps its output and changes its gradient."""

    def __init__(self):
        super().__init__()
        self.norm.weight.fill_(-1)

    def compute_features(self, images):
        features = self.convolution(images)
        return self.norm(features) + features - features.detach()


class HoldsLock(Plain):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class ReadsHook(Plain):
    def __init__(self):
        super().__init__()
        self.convolution.register_forward_hook(lambda _, __, output: setattr(self, "features", output))

    def forward(self, images):
        return super().forward(images) + self.features.mean(dim=(1, 2, 3))[:, None]


class ModifiesInput(Plain):
    def forward(self, images):
        return super().forward(images.sub_(0.5))


class RequiresFloat32(Plain):
    def compute_features(self, images):
        return super().compute_features(images.float())


class RoundsInput(Plain):
    def forward(self, images):
        return super().forward(images.round())


def export_plain():
    return torch.export.export(Plain(), (create_images(2),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()


def create_images(count, size=8):
    return torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(count))


def count_modules(accelerated, module_type, needs_gradient=False):
    return sum(isinstance(module, module_type) for module in accelerated.get_network(needs_gradient).modules())


def compute_output_and_gradient(network, images):
    images = images.clone().requires_grad_()
    output = network(images.clone())
    return output.detach(), torch.autograd.grad(output[:, 0].sum(), images)[0]


@pytest.mark.parametrize("create_network", [Plain, *Plain.__subclasses__(), export_plain])
def test_unusual_networks_give_their_plain_results(create_network):
    network, images = create_network(), create_images(3)
    expected = compute_output_and_gradient(network, images)
    accelerated = accelerate_network(network, create_images(1), CPU, torch.float32)
    torch.testing.assert_close(compute_output_and_gradient(accelerated, images), expected)
    with torch.inference_mode():
        torch.testing.assert_close(accelerated(images.clone()), expected[0])
    torch.testing.assert_close(compute_output_and_gradient(network, images), expected, atol=0, rtol=0)


def test_a_failed_rewrite_does_not_cancel_the_others():
    accelerated = accelerate_network(UsesView(), create_images(1), CPU, torch.float32)
    assert count_modules(accelerated, nn.BatchNorm2d) == 0


@pytest.mark.parametrize(
    ("network_type", "expected_dtype"), [(Plain, torch.bfloat16), (RequiresFloat32, torch.float32)]
)
def test_bfloat16_is_used_only_where_it_works(network_type, expected_dtype):
    network, images = network_type(), create_images(3)
    accelerated = accelerate_network(network, create_images(1), CPU, torch.bfloat16)
    assert accelerated.get_network(needs_gradient=True).dtype == expected_dtype
    torch.testing.assert_close(accelerated(images), network(images), atol=0.02, rtol=0.02)
    assert network.head.weight.dtype == torch.float32


@pytest.mark.parametrize("name", ["resnet18", "inception_v3", "vgg16"])
def test_pretrained_networks_are_fully_rewritten(name):
    network = create_timm_model(name, pretrained=True).eval().requires_grad_(False)
    probe, images = create_images(3, network.pretrained_cfg["input_size"][-1])[:2].split(1)
    accelerated = accelerate_network(network, probe, CPU, torch.float32)
    assert count_modules(accelerated, nn.BatchNorm2d) == 0
    assert count_modules(accelerated, FullSizeConvolution) == (2 if name == "vgg16" else 0)
    assert bool(count_modules(accelerated, WinogradConvolution)) == CPU.uses_x86_kernels
    torch.testing.assert_close(accelerated(images), network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not CPU.uses_x86_kernels, reason="the int8 kernels need AVX2")
def test_int8_gives_each_image_a_good_gradient_whatever_its_scale():
    network = create_timm_model("resnet18", pretrained=True).eval().requires_grad_(False)
    images, loss_scales = create_images(3, 224), torch.tensor([[1e4], [1e-4], [0]])
    accelerated = accelerate_network(network, create_images(1, 224), select_backend("cpu"), torch.float32, True)
    assert count_modules(accelerated, Int8Convolution, needs_gradient=True) > 10
    actual, repeated, expected = (
        compute_output_and_gradient(lambda inputs, model=model: model(inputs) * loss_scales, images)[1].flatten(1)
        for model in (accelerated, accelerated, network)
    )
    assert torch.equal(actual, repeated)
    assert ((actual - expected).norm(dim=1) <= 0.6 * expected.norm(dim=1)).all()


@pytest.mark.parametrize(("precision", "approximate"), [("float32", True), ("auto", False)])
def test_int8_needs_both_the_keyword_and_automatic_precision(precision, approximate):
    network = nn.Sequential(nn.Conv2d(64, 64, 3)).requires_grad_(False)
    probe, backend = torch.rand(1, 64, 32, 32), select_backend("cpu", precision)
    torch.testing.assert_close(
        accelerate_network(network, probe, backend, torch.float32, approximate)(probe), network(probe)
    )
