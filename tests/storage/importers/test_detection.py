import numpy as np
import pytest

from tomoscope import InputError, open_scan
from tomoscope.core.scan import ScanHeader
from tomoscope.storage.importers import registry
from tomoscope.storage.importers.foreign_scan import ForeignScan
from tomoscope.workflows.importing import import_scan


@pytest.mark.parametrize("open_path", [open_scan, import_scan])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.dat2", b"Andor Technology Multi-Channel File\n65538 1\0", "is an Andor .sif file"),
        ("scan.zarr.zip", b"PK\x03\x04\0excitation fluorescence source", "is a zip archive"),
        ("scan.tar.gz", b"\x1f\x8b\x08\0", "is a gzip archive"),
        ("table.xlsx", b"PK\x03\x04\0", "is a spreadsheet"),
        ("image", bytes(128) + b"DICM", "is a DICOM image"),
        ("scan.hdf5", b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        ("scan.hdf5", b"", "is empty"),
        ("run.xyz", bytes(range(256)), "format is unknown"),
        ("table.csv", b"a,b\n1,2", "with the columns source_x_mm"),
    ],
)
def test_unsupported_format_is_named(tmp_path, open_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_path(tmp_path / name)


def test_bare_array_is_detected_without_suffix(tmp_path):
    with (tmp_path / "traces").open("wb") as file:
        np.save(file, np.zeros((8, 30)))
    assert registry.needs_layout(tmp_path / "traces")
    assert registry.find_recordings(tmp_path) == []
    with pytest.raises(InputError, match="tomoscope import") as error:
        open_scan(tmp_path / "traces")
    assert error.value.code == "layout_required"


def test_layout_file_is_not_a_recording(tmp_path):
    (tmp_path / "layout.yaml").write_text("geometry: {source_height_mm: 7}\nexcitation: {}\nfluorescence: {}")
    assert registry.find_recordings(tmp_path) == []


def test_registered_importer_is_used_by_discovery_and_import(tmp_path, monkeypatch, cli):
    def read_file(path):
        return ForeignScan(path, ScanHeader(modality="pat", instrument="custom"), {})

    importer = registry.Importer("custom", "Custom", "pat", lambda path: path.suffix == ".xyz", read_file)
    monkeypatch.setattr(registry, "IMPORTERS", (*registry.IMPORTERS, importer))
    (path := tmp_path / "run.xyz").write_bytes(b"\0")
    assert registry.find_recordings(tmp_path, "pat") == [path]
    assert registry.find_recordings(tmp_path, "fmt") == []
    assert cli("import", path, "--output", tmp_path / "scan.zarr").status == 0
    assert open_scan(tmp_path / "scan.zarr").header.instrument == "custom"
