"""PCNet under the authors' full schedule and shorter ones, beside the light model. Run again, it carries on."""

from pathlib import Path

import typer

import labrig
from labrig.cli.display import print_text
from labrig.sessions.pipeline.models import ModelCache
from labrig.sessions.storage.directory import reopen_session
from tests.benchmarks.quality import describe_photograph_psnr

SCHEDULES = {
    "light": {"capaa": {"surrogate": "light"}},
    "quick": {},
    "crops": {"preset": "paper", "pcnet": {"crop": 64, "warp_from": "fringes"}},
    "paper": {"preset": "paper"},
}


def main(scan: str = "teapot", only: str = ",".join(SCHEDULES), shrink: int = 1, out: Path = Path("runs/schedules")):
    """`shrink` divides the sides of frames, patterns and crops."""
    size = {"size": (320 // shrink, 240 // shrink)}
    devices = {device: {"driver": "mock"} for device in ("projector", "camera", "stage")}
    for name in only.split(","):
        plan = labrig.load_plan(SCHEDULES[name], methods="capaa", poses=[0], pattern_size=256 // shrink)
        plan = labrig.load_plan(plan, pcnet={"crop": plan.pcnet.crop // shrink})
        with labrig.open_rig({**devices, **size, "mock": {"scene": scan, **size}}) as rig:
            if not (directory := out / f"{scan}-{shrink}-{name}").exists():
                labrig.run_session(rig, plan, directory, until="sample")
            with reopen_session(directory) as store:
                print_text(f"{name}: {describe_photograph_psnr(store, ModelCache(), rig)}")


if __name__ == "__main__":
    typer.run(main)
