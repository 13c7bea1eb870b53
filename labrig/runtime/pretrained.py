"""Loads published networks from the Hugging Face cache, and uses the network only if they are not cached."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
lazy import timm
lazy from huggingface_hub import constants as hub_constants
lazy from huggingface_hub import hf_hub_download

from labrig.core.errors import InputError

TORCHVISION_TAG = "tv_in1k"  # timm's tag for torchvision's weights, which both papers use.
TIMM_WEIGHTS_FILE = "model.safetensors"
DOWNLOAD_PACKAGES = ("huggingface_hub", "httpx", "urllib")


def load_cache_first[Loaded](load: Callable[..., Loaded]) -> Loaded:
    """Call `load` offline first, and download a cached file again if it is cut off.

    `load` takes the Hub's `local_files_only` and `force_download`.
    """
    try:
        with _disable_hub():
            return load(local_files_only=True)
    except (OSError, ValueError, SafetensorError) as error:
        is_corrupt = any(isinstance(cause, SafetensorError | JSONDecodeError) for cause in _iterate_causes(error))
        if not (is_corrupt or isinstance(error, OSError)):
            raise
    return load(local_files_only=False, force_download=is_corrupt)


def is_download_error(error: BaseException) -> bool:
    return any(
        isinstance(cause, ConnectionError | TimeoutError) or type(cause).__module__.startswith(DOWNLOAD_PACKAGES)
        for cause in _iterate_causes(error)
    )


def create_timm_model(model_name: str, pretrained: bool) -> Any:
    """With `pretrained` false, the weights are uninitialised, and the caller must load all of them."""
    if f"{model_name}.{TORCHVISION_TAG}" in timm.list_pretrained():
        model_name += f".{TORCHVISION_TAG}"

    def create_model(**download_options: Any) -> Any:
        config_overlay = {}
        if pretrained and (repository := _get_timm_repository(model_name)):
            config_overlay["file"] = hf_hub_download(repository, TIMM_WEIGHTS_FILE, **download_options)
            safe_open(config_overlay["file"], "pt")  # timm would hide the type of the error.
        with _SkipRandomInitialization():
            return timm.create_model(model_name, pretrained=pretrained, pretrained_cfg_overlay=config_overlay)

    return load_cache_first(create_model)


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError('Hugging Face models need the hf extra. In a clone, run: pip install ".[hf]"') from error
    return transformers


@contextmanager
def _disable_hub() -> Iterator[None]:
    """`local_files_only` does not reach every request, such as those of timm or of a detector's backbone."""
    was_offline, hub_constants.HF_HUB_OFFLINE = hub_constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        hub_constants.HF_HUB_OFFLINE = was_offline


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _get_timm_repository(model_name: str) -> str | None:
    config = timm.models.get_pretrained_cfg(model_name)
    has_plain_weights = config and not config.hf_hub_filename and not config.custom_load
    return config.hf_hub_id if has_plain_weights else None


class _SkipRandomInitialization(TorchFunctionMode):
    """Sampling VGG's random weights takes longer than loading the trained ones, which replace all of them."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (nn.init.kaiming_uniform_, nn.init.kaiming_normal_, nn.init.normal_):
            return args[0] if args else (kwargs or {})["tensor"]
        if func in (Tensor.normal_, Tensor.uniform_):
            return args[0]
        return func(*args, **(kwargs or {}))
