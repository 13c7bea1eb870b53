"""Loads a victim by name."""

from pathlib import Path

from labrig.core.errors import InputError, PluginError, summarize_error
from labrig.core.registry import import_object
from labrig.runtime.backend import Backend
from labrig.runtime.pretrained import is_download_error
from labrig.victims.base import Victim
from labrig.victims.names import FILE_SOURCES, MODULE_SOURCE, VictimName, parse_victim_name
from labrig.victims.registry import VICTIM_SOURCES
from labrig.victims.sources.exported_program import ExportedClassifier
from labrig.victims.sources.onnx_model import OnnxClassifier
from labrig.victims.sources.user_module import ModuleClassifier

FILE_CLASSES: dict[str, type[Victim]] = {"onnx": OnnxClassifier, "export": ExportedClassifier}
WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar")
DOWNLOAD_ADVICE = (
    "Check the name; without a network, run `labrig fetch` on a connected machine, or give a weights file as NAME@FILE."
)


def load_victim(text: str, backend: Backend) -> Victim:
    name = parse_victim_name(text)
    try:
        victim = _resolve_victim_class(name).select_class(name)(name, backend)
    except PluginError:
        raise
    except InputError as error:
        raise InputError(f"classifiers: cannot load {text!r}: {error}") from error
    except Exception as error:  # Each library, and the network layer below it, raises its own exception types.
        message = f"classifiers: cannot load {text!r} ({summarize_error(error)}). {_get_advice(name, error)}"
        raise InputError(message) from error
    labels = getattr(victim, "labels", ())
    if isinstance(labels, str) or not labels or not all(isinstance(label, str) for label in labels):
        raise PluginError(f"classifiers: the victim {text!r} has no class names. Set `labels` to a list of strings.")
    return victim


def _resolve_victim_class(name: VictimName) -> type[Victim]:
    if name.source in FILE_SOURCES.values():
        if not Path(name.model).expanduser().is_file():
            raise InputError(f"the file {name.model} does not exist. Correct the path.")
        return FILE_CLASSES[name.source]
    if name.model.lower().endswith(WEIGHTS_SUFFIXES) and Path(name.text.partition("@")[0]).is_file():
        raise InputError(
            f"a weights file needs its architecture. Write resnet18@{name.text} or module:Class@{name.text}."
        )
    if name.source != MODULE_SOURCE:
        return VICTIM_SOURCES.resolve(name.source, "classifiers")
    candidate = import_object(name.model)
    is_victim_class = isinstance(candidate, type) and issubclass(candidate, Victim)
    return VICTIM_SOURCES.resolve(name.model, "classifiers") if is_victim_class else ModuleClassifier


def _get_advice(name: VictimName, error: Exception) -> str:
    if name.source == MODULE_SOURCE:
        return "Check that it can be made with no arguments, and that its `input_size` is right."
    if name.source in FILE_SOURCES.values():
        return "Export it again, with one image input."
    return DOWNLOAD_ADVICE if is_download_error(error) else "Check the name and its files."
