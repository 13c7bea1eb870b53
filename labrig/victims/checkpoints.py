"""Reads a checkpoint without running code from it, and loads it into a network."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from labrig.core.errors import InputError, summarize_error
from labrig.victims.label_files import JSON_KEYS, convert_labels
from labrig.victims.preprocessing import Normalization, scale_normalization

WRAPPER_PATTERN = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # From DataParallel and torch.compile.
EMA_PATTERN = re.compile(r"(state_dict_ema|model_ema)\.")  # timm's own scripts evaluate these, where they exist.
OPTIONAL_PATTERN = re.compile(r"num_batches_tracked$|^(AuxLogits|aux\d)\.")  # Inference does not read these.
NORMALIZATION_PATTERN = re.compile(r"(?:^|\.)_?(?:new_|pixel_|image_)?(mean|std)$")
MAX_DEPTH = 4
LISTED_KEY_COUNT = 3

type Weights = dict[str, Tensor]


@dataclass(frozen=True)
class CheckpointDetails:
    """What a checkpoint says of its model, other than the weights."""

    is_head_resized: bool = False
    labels: list[str] | None = None
    normalization: Normalization | None = None


class _Placeholder:
    """Stands in for an object that is not a tensor, such as a training script's arguments."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _DictPlaceholder:
    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def load_checkpoint(network: nn.Module, path: Path, weights_key: str = "") -> CheckpointDetails:
    """Load the weights in `path`, at whatever key and prefix. The head takes its size from them."""
    contents = _read_file(path)
    tensors = dict(_flatten_tensors(contents))
    if not tensors:
        raise InputError(
            f"{path} has no state dict; it may hold a whole pickled model, which would run code to load. If you trust "
            "it, load it yourself, and save its state_dict() with torch.save."
        )
    own_keys = {WRAPPER_PATTERN.sub("", key): key for key in network.state_dict()}
    prefixes = _find_prefixes(tensors, own_keys)
    prefix = _select_prefix(path, tensors, prefixes, weights_key)
    weights = _match_keys(path, _strip_prefix(tensors, prefix), own_keys)
    other_tensors = {key: value for key, value in tensors.items() if not key.startswith(tuple(prefixes))}
    # A module beside the model in the same state dict, such as `head` beside `backbone`, may change its output.
    siblings = [key for key in _find_sibling_keys(contents, prefix) if key in other_tensors]
    if layers := [
        key for key in siblings if key.endswith("weight") and other_tensors[key].ndim > 1 and not weights_key
    ]:
        raise InputError(
            f"{path} has layers outside {prefix!r}: {_list_keys(layers)}. Name a module:Class that has them or, if "
            f"inference does not use them, set weights_key = {prefix.removesuffix('.')!r} in a TOML file."
        )
    is_head_resized = _resize_head(path, network, weights)
    # The optional tensors that the file lacks may be uninitialised, which would give each load another hash.
    network.load_state_dict(
        {key: torch.zeros_like(value) for key, value in network.state_dict().items() if key not in weights} | weights
    )
    normalization = _find_normalization(other_tensors | _strip_prefix(tensors, prefix), own_keys)
    return CheckpointDetails(is_head_resized, _find_labels(contents), normalization)


def _read_file(path: Path) -> Any:
    with path.open("rb") as file:  # An I/O error says nothing about the file's contents, so it propagates.
        is_zip = zipfile.is_zipfile(file)
    try:
        if path.suffix.lower() == ".safetensors" or not is_zip:
            return safetensors.torch.load_file(path)
        placeholders: list[Any] = [
            (type(name, (_DictPlaceholder if name.lower().endswith("dict") else _Placeholder,), {}), name)
            for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
        ]
        with torch.serialization.safe_globals(placeholders):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Each file format raises its own exception types.
        raise InputError(
            f"{path} is cut off or corrupt, is not a state dict, or was saved before PyTorch 1.6 "
            f"({summarize_error(error)}). If you trust it, load it yourself and save its state dict again, with "
            "torch.save or as .safetensors."
        ) from error


def _flatten_tensors(contents: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(contents, Mapping) and depth < MAX_DEPTH:
        for key, value in contents.items():
            if isinstance(value, Tensor):
                yield WRAPPER_PATTERN.sub("", f"{prefix}{key}"), value
            else:
                yield from _flatten_tensors(value, f"{prefix}{key}.", depth + 1)


def _find_sibling_keys(contents: Any, prefix: str) -> list[str]:
    """Return the keys of the innermost state dict that has tensors under `prefix`."""
    for key, value in contents.items():
        if isinstance(value, Mapping) and prefix.startswith(f"{key}."):
            return [f"{key}.{name}" for name in _find_sibling_keys(value, prefix.removeprefix(f"{key}."))]
    return [WRAPPER_PATTERN.sub("", str(key)) for key, value in contents.items() if isinstance(value, Tensor)]


def _find_prefixes(tensors: Weights, own_keys: Mapping[str, str]) -> list[str]:
    """Return the prefixes under which `tensors` has the most of the network's keys."""
    names = {*own_keys, *(key.partition(".")[2] for key in own_keys)}
    counts: dict[str, int] = {}
    for key in tensors:
        for start in (0, *(match.end() for match in re.finditer(r"\.", key))):
            if key[start:] in names:
                counts[key[:start]] = counts.get(key[:start], 0) + (2 if key[start:] in own_keys else 1)
    return [prefix for prefix, count in counts.items() if count == max(counts.values())] or [""]


def _select_prefix(path: Path, tensors: Weights, prefixes: list[str], weights_key: str) -> str:
    choices = ", ".join(repr(prefix.removesuffix(".")) for prefix in prefixes)
    if weights_key:
        if (prefix := WRAPPER_PATTERN.sub("", weights_key.removesuffix(".") + ".")) not in prefixes:
            raise InputError(f"{path} has no such model under weights_key {weights_key!r}. Use one of: {choices}.")
        return prefix
    first, *others = list(filter(EMA_PATTERN.match, prefixes)) or prefixes
    first_weights = _strip_prefix(tensors, first)
    for other in others:
        other_weights = _strip_prefix(tensors, other)
        if not all(torch.equal(value, other_weights.get(key, value)) for key, value in first_weights.items()):
            raise InputError(f"{path} holds several models. In a TOML file, set weights_key to one of: {choices}.")
    return first


def _strip_prefix(tensors: Weights, prefix: str) -> Weights:
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def _match_keys(path: Path, tensors: Weights, own_keys: Mapping[str, str]) -> Weights:
    """Return `tensors` under the network's keys, which must all be present."""
    aliases = {key.partition(".")[2]: own_key for key, own_key in own_keys.items()}  # The network wraps the model.
    if len(aliases) < len(own_keys) or len(aliases.keys() & tensors) <= len(own_keys.keys() & tensors):
        aliases = dict(own_keys)
    weights, unexpected_keys = {}, []
    for key, value in tensors.items():
        # A fine-tuned head is often Sequential(Dropout, Linear), which makes `fc.weight` into `fc.1.weight`.
        own_key = aliases.get(key) or aliases.get(re.sub(r"\.\d+\.(weight|bias)$", r".\1", key))
        if own_key and own_key not in weights:
            weights[own_key] = value
        elif value.ndim and not (OPTIONAL_PATTERN.search(key) or NORMALIZATION_PATTERN.search(key)):
            unexpected_keys.append(key)
    missing_keys = [key for key in own_keys.values() if key not in weights and not OPTIONAL_PATTERN.search(key)]
    if missing_keys or unexpected_keys:
        problems = [
            f"{description} {_list_keys(keys)}"
            for description, keys in (("lacks", missing_keys), ("also has", unexpected_keys))
            if keys
        ]
        raise InputError(
            f"{path} is for another architecture: it {', and '.join(problems)}. Name the architecture that it was "
            "trained with, or your own module:Class."
        )
    return weights


def _resize_head(path: Path, network: nn.Module, weights: Weights) -> bool:
    """Give the last layer the output count that `weights` has. Any other difference in shape is an error."""
    shapes = {key: value.shape for key, value in network.state_dict().items()}
    mismatched_keys = [key for key, value in weights.items() if value.shape != shapes[key]]
    layers = [module for module in network.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    output_counts = {len(layer.weight) for layer in layers[-1:]}
    for key in mismatched_keys:
        layer_name, _, parameter_name = key.rpartition(".")
        layer = network.get_submodule(layer_name)
        if not (layer in layers and shapes[key][0] in output_counts and shapes[key][1:] == weights[key].shape[1:]):
            raise InputError(
                f"{path} is for another architecture: {key} has the shape {tuple(weights[key].shape)}, and the model's "
                f"has {tuple(shapes[key])}. Name the architecture that it was trained with, or your own module:Class."
            )
        setattr(layer, parameter_name, nn.Parameter(torch.empty(weights[key].shape)))
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", len(weights[key]))
    return bool(mismatched_keys)


def _find_labels(contents: Mapping[Any, Any]) -> list[str] | None:
    for key in JSON_KEYS:
        with suppress(ValueError):
            return convert_labels(contents.get(key))
    return None


def _find_normalization(tensors: Weights, own_keys: Mapping[str, str]) -> Normalization | None:
    """Return the statistics of a normalisation layer that the checkpoint has and the network lacks."""
    statistics = {
        match[1]: value.flatten().tolist()
        for key, value in tensors.items()
        if (match := NORMALIZATION_PATTERN.search(key)) and value.numel() == 3 and key not in own_keys
    }
    return scale_normalization(statistics["mean"], statistics["std"]) if len(statistics) == 2 else None


def _list_keys(keys: list[str]) -> str:
    remainder = f" and {len(keys) - LISTED_KEY_COUNT} more" if len(keys) > LISTED_KEY_COUNT else ""
    return ", ".join(keys[:LISTED_KEY_COUNT]) + remainder
