import os
import shutil
import subprocess
import sys
import zipfile

from tests.support import ROOT, TINY_CLASSIFIER, read_csv, run_cli

SOURCE_DIRECTORIES = ("labrig", "attacks", "calibration", "drivers", "sessions")
PIP_OPTIONS = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *PIP_OPTIONS], check=True)


def test_wheel_holds_every_source_file_under_one_package(tmp_path):
    """It is built without the links in labrig/, as in a clone on Windows."""
    checkout, ignore = tmp_path / "checkout", shutil.ignore_patterns("__pycache__")
    for name in SOURCE_DIRECTORIES:
        shutil.copytree(ROOT / name, checkout / name, symlinks=True, ignore=ignore)
    for name in SOURCE_DIRECTORIES[1:]:
        (checkout / "labrig" / name).unlink()
    source_files = [path.relative_to(checkout).as_posix() for path in checkout.rglob("*") if path.is_file()]
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    run_pip("wheel", checkout, "--wheel-dir", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel_files = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert wheel_files == {f"labrig/{name.removeprefix('labrig/')}" for name in source_files}
    assert "labrig/py.typed" in wheel_files


def test_modules_beside_a_users_script_do_not_shadow_ours(tmp_path):
    for name in SOURCE_DIRECTORIES[1:]:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the user file was imported')")
    (tmp_path / "script.py").write_text("import labrig; labrig.mock_rig(); labrig.load_plan(); labrig.sweep")
    assert subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=False).returncode == 0


def test_installed_package_adds_an_attack_and_a_metric_by_entry_point(tmp_path, monkeypatch):
    run_pip(
        "install", shutil.copytree(ROOT / "tests/example_plugin", tmp_path / "source"), "--target", tmp_path / "site"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    plan = f'methods = "stripes"\nmetrics = "max_error"\nclassifiers = "{TINY_CLASSIFIER}"\ntargets = []\nposes = 0'
    (tmp_path / "plan.toml").write_text(f"{plan}\n[stripes]\namplitude = 0.25")
    process = run_cli("run-session", "plan.toml", "--mock", "--out", "out", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    errors = {row["method"]: float(row["max_error"]) for row in read_csv(tmp_path / "out/results.csv")}
    assert errors["stripes"] > 2 * errors["grey"]
