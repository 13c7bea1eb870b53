"""Files as people save them, and bad input."""

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

import labrig
from labrig import InputError
from labrig.core.config import read_toml
from labrig.drivers.rig.config import MOCK_DEVICES, load_rig_config
from labrig.sessions.plan.model import Plan
from tests.support import ROOT, create_tiny_plan, open_small_rig

ENCODINGS = pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
TOML_VALUES = st.recursive(
    st.integers(-2, 400) | st.floats() | st.booleans() | st.dates() | st.text("01-,/ é", max_size=4),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(["steps", "d_thr"]), values),
    max_leaves=4,
)


@ENCODINGS
def test_plan_loads_in_every_encoding(tmp_path, encoding):
    text = '# 15° apart\r\n\r\nName = "café"\r\nMETHODS = "CAPAA, Anypose"\r\n[Capaa]\r\nD_thr = [2, 3]\r\n'
    (tmp_path / "plan.toml").write_bytes(text.encode(encoding))
    assert labrig.load_plan(tmp_path / "plan.toml") == labrig.load_plan(
        name="café", methods=["capaa", "anypose"], capaa={"d_thr": [2, 3]}
    )


@pytest.mark.parametrize(
    ("text", "character_name"),
    [("seed =\u00a01", "NO-BREAK SPACE"), ("name = “a”", "LEFT DOUBLE QUOTATION MARK"), ("poses = [−1]", "MINUS SIGN")],
)
def test_typographic_character_in_toml_is_named(tmp_path, text, character_name):
    (tmp_path / "plan.toml").write_text(f"\n{text}", encoding="utf-8")
    with pytest.raises(InputError, match=f"line 2, .*{character_name}"):
        labrig.load_plan(tmp_path / "plan.toml")


@given(st.sampled_from([*Plan.model_fields, "capaa", "pcnet"]), TOML_VALUES)
def test_any_plan_value_is_accepted_or_refused(tmp_path_factory, key, value):
    path = tmp_path_factory.getbasetemp() / "plan.toml"
    path.write_text(tomli_w.dumps({key: value}), encoding="utf-8")
    try:
        assert isinstance(labrig.load_plan(path), Plan)
    except InputError as error:
        assert "Input should" not in str(error) and "after validation" not in str(error)


@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc", "Cf", "Zl", "Zp"]), max_size=20),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_text_round_trips_through_toml(tmp_path_factory, text, encoding):
    path = tmp_path_factory.getbasetemp() / "text.toml"
    path.write_text(tomli_w.dumps({"name": text}), encoding=encoding, newline="\r\n")
    assert read_toml(path) == {"name": text}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"metods": []}, "metods: unknown key. Did you mean methods"),
        ({"capaa": {"iteration": 3}}, r"capaa\.iteration: .*iterations"),
        ({"capaa": {"d_thr": [-1]}}, r"capaa\.d_thr: .*greater than 0"),
        ({"pcnet": {"steps": True}}, r"pcnet\.steps: it should be a number, not true"),
        ({"seed": "x"}, "seed: it should be a valid integer, not 'x'"),
        ({"scoring_poses": "x"}, "scoring_poses: 'x' is not"),
        ({"methods": "magic"}, "methods: .*anypose"),
        ({"preset": "fast"}, "preset: .*smoke"),
        ({"targets": ["bal"]}, "targets: .*ball"),
        ({"poses": [120]}, "poses: .*range"),
        ({"poses": "0:70:1"}, "poses: .*64"),
        ({"classifiers": ["resnet19"]}, "classifiers: "),
        ({"pcnet": {"patterns": "nowhere"}}, "nowhere is not a directory"),
    ],
)
def test_invalid_plan_is_refused_before_any_file_is_written(tmp_path, overrides, message):
    with open_small_rig() as rig, pytest.raises(InputError, match=message):
        labrig.run_session(rig, create_tiny_plan(**overrides), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"camera": {"driver": "opencv", "devise": 1}}, r"camera\.devise: .*device"),
        ({"stage": {"driver": "grbl", "port": "x"}}, r"stage\.angle: missing"),
        ({"stage": {"driver": "grbl", "port": "x", "angle": {"axis": "X\n$X", "limits": [-1, 1]}}}, "one letter"),
        ({"stage": {"driver": "grlb"}}, r"stage\.driver: .*grbl"),
        ({"projector": {"driver": "nowhere:Thing"}}, "cannot import"),
        ({"mock": {"scene": "teddy"}}, "scene: .*tennis"),
    ],
)
def test_invalid_rig_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        labrig.open_rig({**MOCK_DEVICES, **overrides})


def test_connection_errors_are_reported_together(tmp_path):
    stage = {"driver": "grbl", "port": str(tmp_path / "port"), "angle": {"axis": "X", "limits": [-1, 1]}}
    with pytest.raises(labrig.DeviceError, match=r"camera\.device: .*\nstage\.port: "):
        labrig.open_rig(
            {**MOCK_DEVICES, "camera": {"driver": "opencv", "device": str(tmp_path / "video")}, "stage": stage}
        )


def test_templates_are_valid():

    assert labrig.load_plan(ROOT / "labrig/templates/plan.toml").poses == labrig.PAPER_POSES
    assert load_rig_config(ROOT / "labrig/templates/rig.toml").get_driver_name("stage") == "manual"
