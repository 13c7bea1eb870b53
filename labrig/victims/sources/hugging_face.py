"""Classifiers and detectors from Hugging Face transformers: `hf:ORGANISATION/MODEL`, or `hf:DIRECTORY`."""

from functools import partial
from typing import Any

import PIL.Image
import torch
from torch import Tensor, nn

from labrig.core.errors import InputError
from labrig.runtime.pretrained import import_transformers, load_cache_first
from labrig.victims.base import Victim
from labrig.victims.classifier import Classifier, LoadedNetwork
from labrig.victims.names import VictimName
from labrig.victims.preprocessing import InputFormat, Preprocessor
from labrig.victims.probes import PROBE_SIZE, create_flat_frame
lazy from labrig.victims.sources.hugging_face_detector import HuggingFaceDetector

CHECK_COLOUR = (200, 110, 40)
PROCESSOR_TOLERANCE = 1 / 255
INTERPOLATIONS = {PIL.Image.Resampling.NEAREST: "nearest", PIL.Image.Resampling.BILINEAR: "bilinear"}


class HuggingFaceClassifier(Classifier):
    example_model = "google/vit-base-patch16-224"

    @classmethod
    def select_class(cls, name: VictimName) -> type[Victim]:
        architectures = load_pretrained("AutoConfig", name.model).architectures or ()
        return HuggingFaceDetector if any(item.endswith("ForObjectDetection") for item in architectures) else cls

    def load_network(self, model: str, pretrained: bool) -> LoadedNetwork:
        network, processor = load_model_and_processor("AutoModelForImageClassification", model, pretrained)
        return LoadedNetwork(_LogitsAdapter(network), measure_input_format(processor), get_labels(network))


class _LogitsAdapter(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(pixel_values=images).logits
        return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def load_pretrained(auto_class_name: str, model: str, **options: Any) -> Any:
    transformers = import_transformers()
    load = partial(getattr(transformers, auto_class_name).from_pretrained, model, trust_remote_code=False, **options)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It prints a table of unused keys. Missing ones are refused here.
    try:
        return load_cache_first(load)
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_model_and_processor(auto_class_name: str, model: str, pretrained: bool) -> tuple[Any, Any]:
    network, loading_info = load_pretrained(auto_class_name, model, output_loading_info=True, dtype=torch.float32)
    if loading_info["missing_keys"] and pretrained:
        raise InputError(f"it has no trained weights for {min(loading_info['missing_keys'])}. Use a fine-tuned model.")
    return network, load_pretrained("AutoImageProcessor", model)


def get_labels(network: Any) -> list[str]:
    return [network.config.id2label[index] for index in range(network.config.num_labels)]


def measure_input_format(processor: Any) -> InputFormat:
    """Run `processor` on flat images, which covers every option of it that rescales, normalises or swaps channels."""

    def process_colour(colour: tuple[int, int, int]) -> Tensor:
        image = PIL.Image.new("RGB", (PROBE_SIZE, PROBE_SIZE), colour)
        return processor(images=image, return_tensors="pt")["pixel_values"].float()

    black, white, red = (process_colour(colour) for colour in ((0, 0, 0), (255, 255, 255), (255, 0, 0)))
    offset, gain = black[0, :, 0, 0], (white - black)[0, :, 0, 0]
    resample = getattr(processor, "resample", PIL.Image.Resampling.BILINEAR)
    input_format = InputFormat(
        (black.shape[-2], black.shape[-1]),
        ((-offset / gain).tolist(), (1 / gain).tolist()),
        "grey" if len(gain) == 1 else "bgr" if red[0, 0, 0, 0] == offset[0] else "rgb",
        INTERPOLATIONS.get(resample, "bicubic"),
    )
    frame = create_flat_frame(CHECK_COLOUR, (PROBE_SIZE, PROBE_SIZE)) / 255
    error = (Preprocessor(input_format)(frame) - process_colour(CHECK_COLOUR)) / gain.view(1, -1, 1, 1)
    if not error.abs().max() <= PROCESSOR_TOLERANCE:
        raise InputError(
            f"its {type(processor).__name__} does more than resize and normalise. Wrap the model and its "
            "preprocessing in your own module:Class."
        )
    return input_format
