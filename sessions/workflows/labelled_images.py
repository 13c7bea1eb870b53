"""A directory of images, with a subdirectory for each class."""

from itertools import batched
from pathlib import Path
from statistics import fmean

import numpy as np

from labrig.attacks.hardening import LabelledImages
from labrig.core.errors import InputError
from labrig.core.image_files import list_images, list_subdirectories, read_image
from labrig.core.images import crop_and_resize
from labrig.victims.base import Victim
from labrig.victims.classifier import Classifier
from labrig.victims.labels import find_class_directories

TEST_FRACTION, MAX_TEST_COUNT = 0.2, 1000
PREDICTION_BATCH_SIZE = 32


def load_labelled_images(directory: Path, classifier: Classifier) -> LabelledImages:
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Check the path.")
    class_directories = find_class_directories(directory, classifier.labels)
    unknown_directories = set(list_subdirectories(directory)).difference(*class_directories.values())
    if unknown_directories or not class_directories:
        path = min(unknown_directories, default=directory)
        raise InputError(f"{path}: each subdirectory must be named for one class, by index or name.")
    examples = [
        (path, class_index)
        for class_index, subdirectories in class_directories.items()
        for subdirectory in subdirectories
        for path in list_images(subdirectory)
    ]
    size = classifier.input_size
    return LabelledImages(
        lambda index: crop_and_resize(read_image(examples[index][0]), size, size), [label for _, label in examples]
    )


def split_images(images: LabelledImages) -> tuple[LabelledImages, LabelledImages | None]:
    """Return a training set and a test set, which is None if there are too few images."""

    def select_images(indices: np.ndarray) -> LabelledImages:
        return LabelledImages(lambda index: images.load_image(indices[index]), [images.labels[i] for i in indices])

    test_count = min(MAX_TEST_COUNT, int(TEST_FRACTION * len(images.labels)))
    test_indices, training_indices = np.split(np.random.default_rng(0).permutation(len(images.labels)), [test_count])
    return select_images(training_indices), select_images(test_indices) if test_count else None


def measure_accuracy(victim: Victim, images: LabelledImages) -> float:
    batches = batched(map(images.load_image, range(len(images.labels))), PREDICTION_BATCH_SIZE, strict=False)
    predictions = [*victim.predict_images(np.stack(batch)) for batch in batches]
    return fmean(prediction.label == label for prediction, label in zip(predictions, images.labels, strict=True))
