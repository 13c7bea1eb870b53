"""The drivers whose libraries are optional, when those libraries are missing."""

import sys

import pytest

import labrig
from labrig.drivers import discovery
from labrig.drivers.rig.config import MOCK_DEVICES

AXIS = {"axis": "Z", "limits": [-1, 1], "scale": 1}


@pytest.fixture(autouse=True)
def _hide_vendor_libraries(monkeypatch):
    for module_name in ("pypylon", "pypylon.pylon", "pymmcore_plus"):
        monkeypatch.setitem(sys.modules, module_name, None)


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("camera", "basler", {"transport": "emulator"}),
        ("camera", "micromanager", {"config": "bench.cfg"}),
        ("stage", "micromanager", {"config": "bench.cfg", "angle": AXIS}),
    ],
)
def test_driver_validates_its_table_and_names_its_extra(kind, name, options):
    with pytest.raises(labrig.InputError, match=rf"{kind}\.bogus: "):
        labrig.open_rig({**MOCK_DEVICES, kind: {"driver": name, **options, "bogus": 1}})
    with pytest.raises(labrig.DeviceError, match=rf'pip install "\.\[{name}\]"'):
        labrig.open_rig({**MOCK_DEVICES, kind: {"driver": name, **options}})


@pytest.mark.parametrize(("vendor", "extra_name"), [("Basler", "basler"), ("Micro-Manager", "micromanager")])
def test_device_list_names_the_missing_extra(vendor, extra_name):
    (discover,) = (function for title, function in discovery.DEVICE_LISTS.items() if title.startswith(vendor))
    assert f".[{extra_name}]" in discover()["not searched:"]
