import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

from labrig.calibration.surrogates.pcnet.upsampling import MatrixGradientUpsampling
from labrig.core.errors import InputError
from labrig.runtime.backend import Backend
from labrig.runtime.optimization import seed_global_generator
from labrig.runtime.quantization import Int8Convolution, Int8Linear
from labrig.runtime.winograd import WinogradConvolution

CPU = Backend(torch.device("cpu"))
needs_x86 = pytest.mark.skipif(not CPU.uses_x86_kernels, reason="the int8 kernels need AVX2")


def draw_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def compute_relative_errors(layer, reference, inputs):
    """Return the errors of the output, and of the gradients of `inputs` and each trainable parameter."""
    sources = [inputs.requires_grad_(), *(value for value in reference.parameters() if value.requires_grad)]
    outputs = [module(inputs).mul_(2) for module in (layer, reference)]  # The next layer may work in place.
    assert outputs[0].shape == outputs[1].shape
    gradient = torch.randn_like(outputs[1])
    actual, expected = ([output.detach(), *torch.autograd.grad(output, sources, gradient)] for output in outputs)
    return [float((a - e).norm() / e.norm()) for a, e in zip(actual, expected, strict=True)]


@given(st.integers(1, 5), draw_pairs(26, 110), draw_pairs(0, 3), st.booleans(), st.booleans())
def test_winograd_equals_direct_convolution(image_count, size, padding, has_bias, is_trainable):
    with seed_global_generator(0, CPU.device):
        convolution = nn.Conv2d(3, 5, 3, padding=padding, bias=has_bias).requires_grad_(is_trainable)
        inputs = torch.randn(image_count, 3, *size)
        assert max(compute_relative_errors(WinogradConvolution(convolution), convolution, inputs)) < 1e-4


def test_winograd_follows_a_change_of_frozen_weights():
    convolution, inputs = nn.Conv2d(3, 5, 3).requires_grad_(False), torch.randn(1, 3, 30, 30)
    layer = WinogradConvolution(convolution)
    with torch.inference_mode():
        layer(inputs)
    assert max(compute_relative_errors(layer, convolution, inputs)) < 1e-4
    layer.load_state_dict(nn.Conv2d(3, 5, 3).state_dict())
    assert max(compute_relative_errors(layer, convolution, inputs)) < 1e-4


def compute_second_derivative(layer, inputs):
    (gradient,) = torch.autograd.grad(layer(inputs.requires_grad_()).sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), inputs)[0]


def test_winograd_has_a_second_derivative():
    convolution, inputs = nn.Conv2d(3, 5, 3).requires_grad_(False), torch.randn(1, 3, 31, 33)
    actual = compute_second_derivative(WinogradConvolution(convolution), inputs)
    torch.testing.assert_close(actual, compute_second_derivative(convolution, inputs), atol=1e-3, rtol=1e-3)


@needs_x86
def test_int8_refuses_a_second_derivative():
    with pytest.raises(InputError, match='precision = "float32"'):
        compute_second_derivative(Int8Linear(nn.Linear(64, 4).requires_grad_(False)), torch.randn(1, 64))


@pytest.mark.parametrize("geometry", [(3, 2, 1, 1), (2, 2)])
def test_upsampling_equals_transposed_convolution(geometry):
    reference, layer = nn.ConvTranspose2d(6, 4, *geometry), MatrixGradientUpsampling(6, 4, *geometry)
    layer.weight, layer.bias = reference.weight, reference.bias
    assert max(compute_relative_errors(layer, reference, torch.randn(3, 6, 5, 7))) < 1e-5


@needs_x86
@given(st.sampled_from([3, 16, 17]), draw_pairs(7, 20), draw_pairs(1, 7), draw_pairs(1, 3), draw_pairs(0, 3))
def test_int8_convolution_is_close_to_float32(channel_count, size, kernel_size, stride, padding):
    assume(min(kernel_size) >= max(stride))
    with seed_global_generator(0, CPU.device):
        convolution = nn.Conv2d(channel_count, 9, kernel_size, stride, padding).requires_grad_(False)
        inputs = torch.randn(2, channel_count, *size)
        assert max(compute_relative_errors(Int8Convolution(convolution), convolution, inputs)) < 0.03


@needs_x86
@pytest.mark.parametrize("magnitude", [1e-15, 1, 1e15])
@pytest.mark.parametrize("offset", [-2, 0, 2])
def test_int8_linear_layer_follows_the_range_of_its_input(magnitude, offset):
    with seed_global_generator(0, CPU.device):
        linear = nn.Linear(300, 40, bias=False).requires_grad_(False)
        inputs = magnitude * (torch.rand(3, 300) - 0.5 + offset)
        assert max(compute_relative_errors(Int8Linear(linear), linear, inputs)) < 0.03


@needs_x86
def test_int8_sums_do_not_saturate():
    linear = nn.Linear(64, 4).requires_grad_(False)
    linear.weight.fill_(1)
    torch.testing.assert_close(Int8Linear(linear)(torch.ones(1, 64)), linear(torch.ones(1, 64)), rtol=0.01, atol=0)


@needs_x86
def test_int8_keeps_zeros_and_does_not_hide_non_finite_values():
    layer = Int8Linear(nn.Linear(64, 4, bias=False).requires_grad_(False))
    assert not layer(torch.zeros(1, 64)).any()
    for value in (torch.nan, torch.inf, -torch.inf):
        assert not layer(torch.zeros(1, 64).index_fill(1, torch.tensor(5), value)).isfinite().any()
