"""Runs a projector-camera bench that tests image models against projected light. See docs/api.md."""

import os
import sys

# Every import is lazy, so that a sweep does not import torch.
lazy from labrig.attacks.base import Attack
lazy from labrig.attacks.context import AttackContext, Feedback
lazy from labrig.attacks.goals import Goal
lazy from labrig.attacks.image.base import ImageAttack, ImageAttackSettings
lazy from labrig.calibration.surrogates.base import SurrogateFactory
lazy from labrig.core.errors import DeviceError, InputError, PluginError
lazy from labrig.core.pose import PAPER_POSES, Pose
lazy from labrig.core.settings import Settings
lazy from labrig.drivers.rig.rig import mock_rig, open_rig
lazy from labrig.sessions.plan.loading import load_plan
lazy from labrig.sessions.plan.model import Plan
lazy from labrig.sessions.session import Session, open_session
lazy from labrig.sessions.workflows.audit import audit
lazy from labrig.sessions.workflows.craft import craft
lazy from labrig.sessions.workflows.evaluate import evaluate
lazy from labrig.sessions.workflows.extend import extend
lazy from labrig.sessions.workflows.harden import harden
lazy from labrig.sessions.workflows.import_folder import import_folder
lazy from labrig.sessions.workflows.replay import replay
lazy from labrig.sessions.workflows.report import report
lazy from labrig.sessions.workflows.resume import compute, resume
lazy from labrig.sessions.workflows.run_session import run_session
lazy from labrig.sessions.workflows.study import run_study
lazy from labrig.sessions.workflows.sweep import sweep
lazy from labrig.victims.base import DifferentiableVictim, Prediction, Victim
lazy from labrig.victims.defences.base import Defence

if sys.platform == "win32":
    # OpenCV's MSMF backend can take minutes to open a camera unless this is set before cv2 is imported.
    os.environ.setdefault("OPENCV_VIDEOIO_MSMF_ENABLE_HW_TRANSFORMS", "0")

__all__ = [
    "PAPER_POSES",
    "Attack",
    "AttackContext",
    "Defence",
    "DeviceError",
    "DifferentiableVictim",
    "Feedback",
    "Goal",
    "ImageAttack",
    "ImageAttackSettings",
    "InputError",
    "Plan",
    "PluginError",
    "Pose",
    "Prediction",
    "Session",
    "Settings",
    "SurrogateFactory",
    "Victim",
    "audit",
    "compute",
    "craft",
    "evaluate",
    "extend",
    "harden",
    "import_folder",
    "load_plan",
    "mock_rig",
    "open_rig",
    "open_session",
    "replay",
    "report",
    "resume",
    "run_session",
    "run_study",
    "sweep",
]
