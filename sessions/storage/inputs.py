"""The session's copies of the user's files. With them, a session needs nothing outside its directory."""

import io
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain, repeat

import numpy as np

from labrig.core.components import InputImage, StoredInput
from labrig.core.errors import InputError
from labrig.sessions.storage.files import INPUT_PREFIX
from labrig.sessions.storage.metadata import InputDetails
from labrig.sessions.storage.store import SessionStore

SCENE_GROUP = "scene"


def save_inputs(store: SessionStore, images: Iterable[InputImage]) -> None:
    """Replace each group that `images` has. The caller saves the metadata."""
    paths: dict[str, list[str]] = {}
    details: dict[str, list[InputDetails]] = {}
    for image in images:
        paths.setdefault(image.group, []).append(store.save_image(INPUT_PREFIX, image.image))
        details.setdefault(image.group, []).append(InputDetails(name=image.name, target=image.target))
    store.metadata.inputs |= paths
    store.metadata.input_details |= {group: items for group, items in details.items() if any(i.name for i in items)}


def get_stored_inputs(store: SessionStore) -> dict[str, list[StoredInput]]:
    stored_inputs = {}
    for group, paths in store.metadata.inputs.items():
        details = chain(store.metadata.input_details.get(group, ()), repeat(InputDetails()))
        stored_inputs[group] = [
            StoredInput(path, detail.name, detail.target, partial(store.load_image, path))
            for path, detail in zip(paths, details, strict=False)
        ]
    return stored_inputs


def save_mock_scene(store: SessionStore, asset: Mapping[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **asset)
    store.metadata.inputs[SCENE_GROUP] = [store.save_bytes(f"{INPUT_PREFIX}scene-", buffer.getvalue(), ".npz")]


def load_mock_scene(store: SessionStore) -> dict[str, np.ndarray]:
    if not (paths := store.metadata.inputs.get(SCENE_GROUP)):
        raise InputError("This session holds no mock scene. Name its rig: --rig RIG.toml")
    with np.load(store.require_file(paths[0]), allow_pickle=False) as arrays:
        return dict(arrays)
