from dataclasses import replace

import pytest

from tomoscope.gui.forms.method_form import MethodForm
from tomoscope.reconstruction import reconstruct, registry
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.live import Session


@pytest.fixture
def scan(tmp_path):
    with Session("sim-pat", realtime=False) as session:
        protocol = session.profile.protocol.copy_with(projections=32)
        return StoredScan(session.run(protocol, tmp_path / "scan.zarr").path)


def test_newly_registered_method_is_listed(qtbot, scan, monkeypatch):
    method = replace(registry.get_method("ubp"), name="trial", title="Trial method")
    monkeypatch.setattr(registry, "_METHODS", (*registry.list_methods(), method))
    form = MethodForm(scan)
    qtbot.addWidget(form)
    selector = form.editors["method"]
    assert selector.itemText(selector.findData("trial")) == "Trial method"
    assert selector.findData("l2") == -1


@pytest.mark.parametrize(("requested_speed", "expected"), [(None, None), ("auto", "auto"), (1490, "1490")])
def test_only_a_requested_sound_speed_is_requested_again(qtbot, scan, requested_speed, expected):
    form = MethodForm(scan)
    qtbot.addWidget(form)
    form.load_result_options(reconstruct(scan, "ubp", pixels=32, sound_speed_m_s=requested_speed))
    options = form.get_options()
    assert options.get("sound_speed_m_s") == expected
    assert options["pixels"] == "32"
