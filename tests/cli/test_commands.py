import csv
import re
import subprocess
import sys

import pytest

import labrig
from labrig.core.image_files import read_image
from tests.support import ROOT, TINY_CLASSIFIER, make_textures, run_cli, write_images


def test_smoke_preset_runs_every_phase_on_real_weights(tmp_path):
    process = run_cli("run-session", "--mock", "--preset", "smoke", cwd=tmp_path)
    assert process.returncode == 0 and not process.stderr, process.stderr
    assert "Noise floor" in process.stdout and "simulated" in process.stdout
    (directory,) = (tmp_path / "runs").iterdir()
    with (directory / "results.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {row["method"] for row in rows} - {"random"} == {"capaa", "rfcoa", "anypose", "grey"}
    assert len({(row["angle_deg"], row["zoom_mm"]) for row in rows}) == 7
    assert {(row["true_label"], row["predicted"]) for row in rows if row["method"] == "grey"} == {("852", "852")}
    assert run_cli("verify", directory).returncode == 0
    assert "Untargeted, " in run_cli("report", directory, cwd=tmp_path).stdout


def test_help_imports_no_heavy_library():
    script = "import sys, labrig.cli; sys.exit(bool({'numpy', 'torch', 'cv2', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
    assert "run-session" in run_cli("--help").stdout


def test_dry_run_writes_nothing_and_anypose_skips_pcnet(tmp_path):
    process = run_cli("run-session", "--mock", "--dry-run", "--methods", "anypose", "--targets", "none", cwd=tmp_path)
    assert (
        re.search(r"sample the scene +280 ", process.stdout)
        and "MB of disk" in process.stdout
        and "PCNet" not in process.stdout
    )
    assert not list(tmp_path.iterdir())


def test_template_plan_dry_runs_with_class_names(tmp_path):
    run_cli("init", cwd=tmp_path)
    process = run_cli("run-session", "plan.toml", "--mock", "--dry-run", "--targets", "zebra,goldfish", cwd=tmp_path)
    frame_count = 7 * (2 * (3 + 2 + 3) + 4)  # At each pose: each method's patterns, their random controls, and greys.
    assert re.search(rf"project and capture +{frame_count} ", process.stdout), process.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run-session", "--mock"),
        ("run-session --mock --scene teddy", "scene: "),
        ("run-session --mock --methods magic", "methods: "),
        ("run-session none.toml --mock", "none.toml"),
        ("sweep . --mock", "holds no images"),
        ("resume .", "not a session"),
    ],
)
def test_bad_input_exits_2_without_a_traceback(tmp_path, arguments, message):
    process = run_cli(*arguments.split(), cwd=tmp_path)
    assert process.returncode == 2 and message in process.stderr and "Traceback" not in process.stderr
    assert not list(tmp_path.iterdir())


def test_modules_in_the_working_directory_run_only_when_named(session_copy):
    for name in ("accelerate", "planted"):
        (session_copy / f"{name}.py").write_text("raise SystemExit('planted code ran')")
    process = run_cli("evaluate", ".", "--classifiers", "planted:Net", cwd=session_copy)
    assert "planted code ran" in process.stderr
    (session_copy / "results.csv").unlink()
    trust = labrig.open_session(session_copy).metadata.plan["rfcoa"]["autoencoder"]
    assert run_cli("resume", ".", "--trust", TINY_CLASSIFIER, "--trust", trust, cwd=session_copy).returncode == 0


def test_init_never_overwrites(tmp_path):
    assert [run_cli("init", cwd=tmp_path).returncode for _ in range(2)] == [0, 2]


def test_devices_lists_the_screen(display, monkeypatch):
    monkeypatch.setenv("DISPLAY", display)
    assert "320x200+0+0" in run_cli("devices").stdout


def test_sweep_and_verify(tmp_path):
    write_images(tmp_path / "my patterns", make_textures(2))
    assert (
        run_cli("sweep", "my patterns", "--mock", "--poses", "-10:10:20", "--out", "out", cwd=tmp_path).returncode == 0
    )
    frames = [frame for frame in labrig.open_session(tmp_path / "out").frames if frame.name]
    assert [(frame.name, frame.angle_deg) for frame in frames[1:3]] == [("img_0002.png", -10), ("img_0001.png", 10)]
    (tmp_path / "out" / frames[0].path).unlink()
    process = run_cli("verify", "out", cwd=tmp_path)
    assert process.returncode == 1 and f"missing: {frames[0].path}" in process.stdout


def test_check_and_preview(tmp_path, display, monkeypatch):
    process = run_cli("check", "--mock", "--poses", "0,15", "--classifiers", "resnet18")
    assert process.returncode == 0 and "tennis ball in 2 of 2" in process.stdout
    assert (
        run_cli("preview", "--mock", "--classifiers", TINY_CLASSIFIER, "--save", tmp_path / "view.png").returncode == 0
    )
    assert (read_image(tmp_path / "view.png")[300, 101] == (0, 255, 0)).all()  # the edge of the crop


def test_documented_programs_run(tmp_path):
    """Each fenced block that starts by naming a file is saved, and the scripts among them are run."""
    pages = "".join(page.read_text(encoding="utf-8") for page in sorted((ROOT / "docs").glob("*.md")))
    files = dict(re.findall(r"```\w+\n# ([\w-]+\.(?:py|toml))\n(.*?)```", pages, re.S))
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    scripts = [name for name in files if name.startswith("try_")]
    assert len(scripts) >= 4
    for name in scripts:
        process = subprocess.run([sys.executable, name], cwd=tmp_path, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stderr


def test_every_public_name_loads():
    assert all(getattr(labrig, name) for name in labrig.__all__)
