"""Saves a retrained classifier, under a name that loads it with the same preprocessing and labels."""

from pathlib import Path

import tomli_w
import torch

from labrig.core.errors import InputError
from labrig.core.files import write_atomically
from labrig.runtime.serialization import serialize_tensors
from labrig.victims.base import Victim
from labrig.victims.classifier import Classifier
from labrig.victims.loading import load_victim
from labrig.victims.names import FILE_SOURCES, OPTIONS_SUFFIX, parse_victim_name
from labrig.victims.probes import create_probe_frames

RELOAD_TOLERANCE = 1e-3  # As a fraction of the largest logit.


def require_trainable(victim: Victim) -> Classifier:
    is_graph = parse_victim_name(victim.name).source in FILE_SOURCES.values()
    if is_graph or not isinstance(victim, Classifier) or not list(victim.network.parameters()):
        raise InputError(
            f"classifier: {victim.name} is not a torch classifier with parameters, so it cannot be trained. "
            "Name the original model."
        )
    return victim


def get_retrained_name(original_name: str, weights_path: Path) -> str:
    return f"{original_name.partition('@')[0]}@{weights_path}@{weights_path.with_suffix(OPTIONS_SUFFIX)}"


@torch.no_grad()
def save_classifier(classifier: Classifier, weights_path: Path) -> None:
    """Write an options file, and then the weights, which are removed again unless they reload to the same model."""
    options = classifier.options.model_dump(exclude_defaults=True, exclude={"weights_key"})
    if normalization := classifier.preprocess.input_format.normalization:
        options |= {"mean": normalization[0], "std": normalization[1]} if max(map(max, normalization)) <= 1 else {}
    write_atomically(
        weights_path.with_suffix(OPTIONS_SUFFIX), tomli_w.dumps(options | {"labels": classifier.labels}).encode()
    )
    write_atomically(weights_path, serialize_tensors(classifier.network.state_dict()))
    reloaded = require_trainable(load_victim(get_retrained_name(classifier.name, weights_path), classifier.backend))
    probe = create_probe_frames(1, classifier.backend.device)
    expected, actual = classifier.compute_plain_logits(probe), reloaded.compute_plain_logits(probe)
    if (actual - expected).abs().max() > RELOAD_TOLERANCE * expected.abs().max():
        weights_path.unlink()
        raise InputError(
            f"classifier: {classifier.name} computes other outputs once its weights are saved and loaded. State its "
            "input_size, mean and std in an options file, and keep all of its state in its state dict."
        )
