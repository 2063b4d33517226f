"""Round trips of a result's typed fields, and migration from version 0.1.0."""

import json

import numpy as np
import pytest

from tomoscope.core.notes import Note
from tomoscope.core.result import Result
from tomoscope.core.scan import ScanHeader
from tomoscope.storage.results import add_result, find_result
from tomoscope.storage.store.writer import ScanWriter

V1_FIELDS = ("created", "software", "method", "unit", "shape", "origin_mm", "spacing_mm", "targets", "residual")


@pytest.fixture
def scan_path(tmp_path):
    with ScanWriter.create_scan(tmp_path / "scan.zarr", ScanHeader(modality="pat")) as writer:
        return writer.path


def load_as_v1(scan_path, shape, method, **v1_attributes):
    """Store a result, replace its attributes with those that version 0.1.0 wrote, and load it."""
    result = Result(np.ones(shape, np.float32), (0,) * len(shape), (1,) * len(shape), method, "counts")
    metadata_path = add_result(scan_path, result).path / "zarr.json"
    metadata = json.loads(metadata_path.read_text())
    attributes = metadata["attributes"]["tomoscope"]
    metadata["attributes"]["tomoscope"] = {name: attributes[name] for name in V1_FIELDS} | v1_attributes
    metadata_path.write_text(json.dumps(metadata))
    return find_result(scan_path).load()


def test_typed_fields_round_trip(scan_path):
    measured = np.arange(24).reshape(2, 3, 4) > 5
    fields = {"modality": "pat", "quantity": "concentration", "frame": 3, "component": "Hb", "request": {"pixels": 4}}
    notes = (Note("Clipped.", "saturated"),)
    image = np.ones((2, 3, 4), np.float32)
    add_result(scan_path, Result(image, (0, 0, 0), (1, 1, 1), "ubp", "Pa", notes=notes, measured=measured, **fields))
    loaded_result = find_result(scan_path).load()
    assert {name: getattr(loaded_result, name) for name in fields} == fields
    assert loaded_result.axes == ("z", "y", "x")
    assert loaded_result.notes == notes
    assert loaded_result.notes[0].code == "saturated"
    np.testing.assert_array_equal(loaded_result.measured, measured)


def test_v1_fmt_migration_adds_fields_and_note_codes(scan_path):
    notes = {
        "Only 4 of the 6 planned projections were acquired.": "data_excluded",
        "12 readings were saturated and were left out.": "saturated",
        "A few compact targets explain these readings poorly: check the sample, and the classical image.": "poor_fit",
        "A diffuse background was found. It is in the image, and not in the targets' amounts.": "general",
    }
    options = {"projections": 4, "frame": 2}
    result = load_as_v1(scan_path, (2, 3, 4), "map-pgan", options=options, request=None, notes=list(notes))
    assert result.modality == "fmt"
    assert result.quantity == "fluorescence_yield"
    assert result.frame == 2
    assert result.input_frame_count == 8
    assert result.request == {"method": "map-pgan", "frame": 2}
    assert {note: note.code for note in result.notes} == notes


def test_v1_unmixed_migration_adds_the_component(scan_path):
    options = {"unmixed": "sO2", "unmixed_from_nm": [700, 850], "pixels": 4}
    result = load_as_v1(scan_path, (4, 4), "ubp", options=options, request={"unmixed": "sO2"})
    assert result.modality == "pat"
    assert result.quantity == "oxygen_saturation"
    assert result.label == "sO2 from ubp"


def test_v1_request_names_files_instead_of_digests(scan_path):
    request = {"weights": "0" * 64, "all_frames": True, "sound_speed_m_s": "auto"}
    result = load_as_v1(scan_path, (4, 4), "pa-gan", options={"weights": "/rig.safetensors"}, request=request)
    assert result.request == {"weights": "/rig.safetensors", "sound_speed_m_s": "auto"}
