"""Fine-tunes ResNet-18 to the ten scans, and then hardens it. A second run continues the first."""

import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import typer

import labrig
from labrig.attacks.augmentation import jitter_frames
from labrig.cli.display import print_table, print_text
from labrig.runtime.allocator import retain_freed_memory
from labrig.runtime.backend import select_backend
from labrig.runtime.tensors import to_tensor
from labrig.sessions.reporting.audit import create_ranking_table
from labrig.sessions.workflows.harden import DEFAULT_STEP_COUNT
from labrig.victims.loading import load_victim
from tests.benchmarks.anypose import SCANS

PLAN = {"methods": "anypose", "classifiers": "resnet18", "poses": "-30:30:15"}
FINE_TUNING_STEP_COUNT, FINE_TUNING_JITTER = 50, 0.15
HEAD_RATE, TRUNK_RATE = 3e-3, 3e-5


def fine_tune(sessions, path):
    """Ordinary training, with no attack: each batch has one grey frame of each scan."""
    classifier, generator = load_victim("resnet18", select_backend("cpu")), torch.manual_seed(0)
    network, trunk = classifier.network.requires_grad_(True), list(classifier.network.parameters())[:-2]
    network.reset_classifier(len(sessions))
    groups = [{"params": trunk, "lr": TRUNK_RATE}, {"params": network.fc.parameters(), "lr": HEAD_RATE}]
    optimizer = torch.optim.Adam(groups)
    frames = [to_tensor(np.stack([s.image(f.path) for f in s.frames if f.purpose == "check"])) for s in sessions]
    for _ in range(FINE_TUNING_STEP_COUNT):
        views = [views[torch.randint(len(views), (1,))] for views in frames]
        batch = torch.cat([jitter_frames(view, classifier.input_size, FINE_TUNING_JITTER, generator) for view in views])
        optimizer.zero_grad()
        F.cross_entropy(network(classifier.preprocess(batch)), torch.arange(len(sessions))).backward()
        optimizer.step()
    torch.save({"model": network.state_dict(), "classes": list(SCANS)}, path)


def main(audit_objects: str = ",".join(SCANS), steps: int = DEFAULT_STEP_COUNT, out: Path = Path("runs/hardening")):
    retain_freed_memory()
    for scan in SCANS:
        if not (out / scan).exists():
            with labrig.mock_rig(scan) as rig:
                labrig.run_session(rig, PLAN, out / scan, until="fit")
    directories = [out / scan for scan in SCANS]
    if not (path := out / "fine-tuned.pth").exists():
        fine_tune(list(map(labrig.open_session, directories)), path)
    start_time = time.process_time()
    result = labrig.harden(
        directories, f"resnet18@{path}", out / f"{steps}-steps", labels=SCANS, audit_objects=audit_objects, steps=steps
    )
    print_table(create_ranking_table([result.before, result.after], result.notes))
    print_text(f"{time.process_time() - start_time:.0f} s of CPU time")


if __name__ == "__main__":
    typer.run(main)
