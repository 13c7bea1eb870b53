"""Classifiers as people write them. Unless its docstring says otherwise, each computes what `Plain` does."""

from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
lazy import timm
lazy from onnx import TensorProto, helper, numpy_helper

import labrig

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1)


class Plain(nn.Module):
    input_size, labels = 32, ("ball", "cube", "cone")

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.conv, self.head = nn.Conv2d(3, 8, 5, 4), nn.Linear(8 * 7 * 7, 3)

    def forward(self, images):
        return self.finish(self.head(self.conv(self.prepare(images)).relu().flatten(1)))

    def prepare(self, images):
        return images

    def finish(self, logits):
        return logits


def create_variant(prepare=None, finish=None, **attributes):
    methods = {name: staticmethod(method) for name, method in (("prepare", prepare), ("finish", finish)) if method}
    return type("Variant", (Plain,), methods | attributes)


class View(Plain):
    def forward(self, images):
        return self.head(self.conv(images).relu().view(len(images), -1))


class NormalizesWithBuffers(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", MEAN.clone())
        self.register_buffer("std", STD.clone())

    def prepare(self, images):
        return (images - self.mean) / self.std


Tuple = create_variant(finish=lambda logits: (logits, logits[:, :, None, None].expand(-1, -1, 4, 4)))
FeaturesFirst = create_variant(finish=lambda logits: [logits.repeat(1, 4), logits])
NamedTuple = create_variant(finish=lambda logits: namedtuple("Output", "aux logits")(-logits, logits))
Dict = create_variant(finish=lambda logits: {"loss": None, "aux": -logits, "logits": logits})
Object = create_variant(finish=lambda logits: SimpleNamespace(logits=logits))
Squeezed = create_variant(finish=torch.squeeze)
Unflattened = create_variant(finish=lambda logits: logits[..., None, None])
Softmax = create_variant(finish=lambda logits: logits.softmax(1))
LogSoftmax = create_variant(finish=lambda logits: logits.log_softmax(1))
Sigmoid = create_variant(finish=torch.sigmoid)
NormalizesInline = create_variant(lambda images: (images - MEAN) / STD)
NormalizesBytes = create_variant(lambda images: (images / 255 - MEAN) / STD)
NormalizesWithAttributes = create_variant(lambda images: (images - MEAN) / STD, mean=MEAN.flatten().tolist(), std=STD)
Renormalizes = create_variant(lambda images: (images / 2 + 0.5 - MEAN) / STD, mean=0.5, std=0.5)
DeclaresGreyLevels = create_variant(mean=(123.675, 116.28, 103.53), std=np.array([58.395, 57.12, 57.375]))
DeclaresShape = create_variant(input_size=(3, 32, 32), labels={2: "cone", 0: "ball", 1: "cube"})

# These compute something else.
Binary = create_variant(finish=lambda logits: logits[:, 0].sigmoid(), labels=("no", "yes"))
Unlabelled = create_variant(labels=None)
Ambiguous = create_variant(finish=lambda logits: (logits.repeat(1, 4), logits), labels=None)
Segmenting = create_variant(finish=lambda logits: logits[..., None, None].expand(-1, -1, 4, 4))
NanOnGradient = create_variant(finish=lambda logits: logits * torch.nan if logits.requires_grad else logits)


def create_timm_model():
    return nn.Sequential(timm.create_model("test_vit"))


class RandomBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return torch.randn_like(gradient) * gradient.std()


def round_through_numpy(images):
    return torch.from_numpy(np.round(images.detach().cpu().numpy() * 64) / 64).to(images.device)


# These have unusable gradients.
Rounding = create_variant(lambda images: torch.round(images * 64) / 64)
Casting = create_variant(lambda images: (images * 64).int().float() / 64)
Numpy = create_variant(round_through_numpy)
NanGradient = create_variant(lambda images: images + 0 * (images - images).sqrt())
Shattered = create_variant(lambda images: images + 0.005 * torch.sin(20_000 * images))
RandomGradient = create_variant(RandomBackward.apply)
Reversed = create_variant(lambda images: 2 * images.detach() - images)
Leaky = create_variant(lambda images: torch.round(images * 64) / 64 + 1e-4 * images.flip(-1))
RoundedOutput = create_variant(finish=lambda logits: torch.round(logits * 1000) / 1000)
ReversedOutput = create_variant(finish=lambda logits: 2 * logits.detach() - logits)
RandomOutputGradient = create_variant(finish=RandomBackward.apply)
NoGrad = create_variant(forward=torch.no_grad()(Plain.forward))
InferenceMode = create_variant(forward=torch.inference_mode()(Plain.forward))
Constant = create_variant(finish=lambda logits: 0 * logits + torch.arange(3, device=logits.device))
# This one is random, but its gradients are right for each draw.
Noisy = create_variant(lambda images: F.dropout(images, 0.05))


def save_onnx_model(path, activation="Identity", takes_bytes=False):
    """Write `Plain` as an ONNX graph. With `takes_bytes`, it takes N x H x W x 3 grey levels and normalises them."""
    tensors = {**Plain().state_dict(), "mean": 255 * MEAN, "std": 255 * STD}
    byte_nodes = [
        helper.make_node("Transpose", ["image"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Sub", ["planes", "mean"], ["centred"]),
        helper.make_node("Div", ["centred", "std"], ["input"]),
    ]
    nodes = [
        *(byte_nodes if takes_bytes else [helper.make_node("Identity", ["image"], ["input"])]),
        helper.make_node("Conv", ["input", "conv.weight", "conv.bias"], ["conv"], strides=[4, 4], kernel_shape=[5, 5]),
        helper.make_node("Relu", ["conv"], ["relu"]),
        helper.make_node("Flatten", ["relu"], ["features"]),
        helper.make_node("Gemm", ["features", "head.weight", "head.bias"], ["head"], transB=1),
        helper.make_node(activation, ["head"], ["scores"]),
    ]
    graph = helper.make_graph(
        nodes,
        "plain",
        [
            helper.make_tensor_value_info(
                "image", TensorProto.FLOAT, ["N", 32, 32, 3] if takes_bytes else [1, 3, 32, 32]
            )
        ],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["N", 3])],
        [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in tensors.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    helper.set_model_props(model, {"names": str(dict(enumerate(Plain.labels)))})
    Path(path).write_bytes(model.SerializeToString())
    return str(path)


class Sibling(Plain):
    """A substitute for `Plain`: its weights are similar, and its classes are in another order."""

    labels = ("Cone", "cube", "ball")

    def __init__(self):
        super().__init__()
        noise = torch.randn(self.head.weight.shape, generator=torch.Generator().manual_seed(1))
        self.head.weight.data += noise * self.head.weight.data.std()

    def finish(self, logits):
        return logits.flip(1)


Saturated = create_variant(finish=lambda logits: (1e5 * logits).softmax(1))


class LabelOnly(labrig.Victim):
    labels = Plain.labels

    def predict(self, frames):
        logits = Plain()((F.interpolate(frames.cpu(), 32, mode="bilinear", antialias=True) - MEAN) / STD)
        return [labrig.Prediction(int(label), 1.0) for label in logits.argmax(1)]
