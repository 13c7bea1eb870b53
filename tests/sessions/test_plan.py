import pytest

import labrig
from tests.support import TINY_CLASSIFIER, run_cli

NOISE_ATTACK = "tests.contracts.plugins:Noise"


def test_preset_override_applies_to_a_plan_object():
    plan = labrig.load_plan(labrig.load_plan(preset="smoke", pcnet={"width": 16}), preset="paper")
    assert (plan.pcnet.steps, plan.pcnet.width, plan.poses, len(plan.targets)) == (2000, 16, labrig.PAPER_POSES, 10)


def test_plan_object_round_trips():
    plan = labrig.load_plan(preset="smoke", methods=[NOISE_ATTACK], noise={"amplitude": 0.2})
    assert labrig.load_plan(plan) == plan == labrig.load_plan(plan.model_dump(mode="json"))


def test_paths_are_relative_to_the_plan_file_and_overrides_are_not(tmp_path):
    (tmp_path / "plan.toml").write_text('[files]\ndirectory = "mine"\n[pcnet]\npatterns = "theirs"')
    plan = labrig.load_plan(tmp_path / "plan.toml", pcnet={"patterns": "here"})
    assert (plan.files.directory, plan.pcnet.patterns) == (str(tmp_path / "mine"), "here")


def test_methods_override_ignores_the_table_of_a_removed_plugin():
    plan = labrig.load_plan({"methods": [NOISE_ATTACK], "noise": {"amplitude": 0.2}}, methods="anypose")
    assert plan.methods == ("anypose",) and "noise" not in plan.tables


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"methods": [NOISE_ATTACK], "noise": {"amplitud": 1}}, r"noise\.amplitud: .*Did you mean amplitude"),
        ({"methods": [NOISE_ATTACK], "noise": {"amplitude": "high"}}, r"noise\.amplitude: .*number"),
        ({"methods": [NOISE_ATTACK], "nosie": {}}, "nosie: .*Did you mean noise"),
        ({"methods": "anypose", "anypose": {"start": "rfcoa"}}, "starts from 'rfcoa'"),
        ({"methods": "anypose", "anypose": {"start": "anypose"}}, "start from each other"),
        ({"anypose": {"surrogate": "lite"}}, "no surrogate 'lite'.*light"),
        ({"anypose": 3}, "anypose: it should be a table"),
        ({"methods": "tests.support:Tiny"}, "subclass of labrig.Attack"),
        ({"methods": "tests.contracts.plugins:BuiltInName"}, "name 'capaa', which another method has"),
        ({"methods": "tests.contracts.plugins:PlanKeyName"}, "already has a key 'seed'"),
    ],
)
def test_invalid_component_or_table_is_refused(values, message):
    with pytest.raises(labrig.InputError, match=message):
        labrig.load_plan(values)


def test_fetch_loads_every_model_of_the_plan_and_the_option(tmp_path, autoencoder):
    rfcoa = f'[rfcoa]\nclassifiers = "{TINY_CLASSIFIER}"\nautoencoder = "{autoencoder}"'
    (tmp_path / "plan.toml").write_text(
        f'classifiers = "{TINY_CLASSIFIER}"\nvictims = "resnet18"\nsubstitutes = []\n{rfcoa}'
    )
    process = run_cli("fetch", "--plan", tmp_path / "plan.toml", "--classifiers", "timm:resnet18")
    expected_names = [TINY_CLASSIFIER, "resnet18", "timm:resnet18", autoencoder]
    assert process.stdout.splitlines() == [f"ready: {name}" for name in expected_names], process.stderr
