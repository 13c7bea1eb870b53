"""Fine-tunes a classifier against PGD on the user's images. This is the defence in RFCoA's Fig. 5."""

from pathlib import Path

from labrig.core.errors import InputError
from labrig.core.files import write_atomically
from labrig.core.progress import Progress, Step
from labrig.runtime.backend import select_backend
from labrig.runtime.serialization import serialize_tensors
from labrig.sessions.workflows.labelled_images import load_labelled_images
from labrig.victims.adversarial_training import PgdTrainingSettings, train_against_pgd
from labrig.victims.loading import load_victim
from labrig.victims.saving import require_trainable

BATCH_PASS_S = 0.5


def harden_on_images(
    directory: Path,
    classifier_name: str,
    output_path: Path,
    settings: PgdTrainingSettings,
    device: str,
    progress: Progress,
) -> list[float]:
    """Write the fine-tuned weights to `output_path`, and return each batch's adversarial loss."""
    if output_path.exists() or output_path.suffix != ".safetensors":
        raise InputError(f"out: {output_path} exists, or does not end in .safetensors. Choose a new file that does.")
    classifier = require_trainable(load_victim(classifier_name, select_backend(device)))
    images = load_labelled_images(directory, classifier)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    batch_count, losses = settings.count_batches(len(images.labels)), []
    progress.start(
        [Step("train", "fine-tune", batch_count * (settings.pgd_step_count + 2) * BATCH_PASS_S, phase="fit")]
    )
    for loss in train_against_pgd(classifier, images.load_image, images.labels, settings):
        losses.append(loss)
        progress.update("train", len(losses) / batch_count)
    write_atomically(output_path, serialize_tensors(classifier.network.state_dict()))
    return losses
