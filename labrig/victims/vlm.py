"""Vision-language models, which are scored by the text that they generate."""

import re
from dataclasses import dataclass
from functools import partial

import PIL.Image
import torch

from labrig.core.errors import InputError, summarize_error
from labrig.core.images import Image
from labrig.runtime.backend import Backend
from labrig.runtime.pretrained import import_transformers, load_cache_first
from labrig.victims.labels import get_synonyms


@dataclass(frozen=True)
class VlmTask:
    name: str
    prompt: str
    max_token_count: int


VLM_TASKS = (
    VlmTask("question", "What is the main object in this picture? Answer in a few words.", 12),
    VlmTask("description", "Describe this picture in one sentence.", 40),
)
ENHANCED_PROMPT = "{prompt} Related term: {target_name}."


class VisionLanguageModel:
    def __init__(self, name: str, backend: Backend) -> None:
        transformers = import_transformers()
        try:
            self._processor, model = (
                load_cache_first(partial(auto_class.from_pretrained, name, trust_remote_code=False))
                for auto_class in (transformers.AutoProcessor, transformers.AutoModelForImageTextToText)
            )
        except (OSError, ValueError, ImportError) as error:
            raise InputError(
                f"vlm: cannot load {name!r} ({summarize_error(error)}). Name an image-text-to-text model."
            ) from error
        self.name = name
        self._model, self._backend = model.to(backend.device, backend.dtype), backend
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            self._processor.image_processor.do_image_splitting = False  # Frames are smaller than one tile.

    @torch.no_grad()
    def generate_answer(self, image: Image, prompt: str, max_token_count: int) -> str:
        content = [{"type": "image"}, {"type": "text", "text": prompt}]
        text = self._processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = self._processor(text=text, images=[PIL.Image.fromarray(image)], return_tensors="pt")
        inputs = inputs.to(self._backend.device).to(self._backend.dtype)
        output = self._model.generate(**inputs, max_new_tokens=max_token_count, do_sample=False)
        return self._processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def mentions_class(answer: str, label: str) -> bool:
    """Return whether `answer` contains a synonym of `label` as whole words, in the singular or the plural."""
    synonyms = filter(None, get_synonyms(label))
    patterns = (r"[\s-]?".join(map(re.escape, re.split(r"[\s-]+", synonym))) for synonym in synonyms)
    return any(re.search(rf"\b{pattern}(e?s)?\b", answer, re.I) for pattern in patterns)
