import errno
import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from yaozarrs import v05, validate_zarr_store

from tomoscope import InputError, ScanError, open_scan
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.core.result import Result, Target
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.storage.listing import list_scans
from tomoscope.storage.results import add_result, find_result, list_results
from tomoscope.storage.store.journal import Journal, JournalWriter
from tomoscope.storage.store.writer import ScanWriter
from tomoscope.storage.verification import find_damage

HEADER = ScanHeader(
    modality="fmt", geometry=CameraGeometry(pixel_mm=0.08, axis_column=4, base_row=4, source_height_mm=7)
)


def build_frame(index):
    return np.random.default_rng(index).integers(1, 4000, (6, 8), np.uint16)


def append_frames(writer, *indices):
    for index in indices:
        assert writer.append_frame("excitation", build_frame(index), FrameRecord(point=index)) == index


def assert_frames_stored(path, frame_count):
    scan = open_scan(path)
    assert [record.point for record in scan.records("excitation")] == list(range(frame_count))
    assert all(np.array_equal(scan.read("excitation", index), build_frame(index)) for index in range(frame_count))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan.zarr"


@pytest.fixture
def complete_scan(path):
    with ScanWriter.create_scan(path, HEADER) as writer:
        append_frames(writer, 0, 1, 2)
    return path


def build_result(**fields):
    image = np.random.default_rng(0).normal(size=(3, 4, 5)).astype("f4")
    return Result(image, (0.25, -1.0, -2.0), (0.5, 0.6, 0.7), "l2", "1/mm", **fields)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    arrays.arrays(st.sampled_from(["u1", "<i2", ">u2", "i4", "f4", ">f8"]), arrays.array_shapes(min_dims=3, max_dims=3))
)
def test_frame_round_trips_and_matches_zarr(tmp_path_factory, sinogram):
    path = tmp_path_factory.mktemp("any") / "scan.zarr"
    with ScanWriter.create_scan(path, ScanHeader(modality="pat")) as writer:
        writer.append_frame("sinogram", sinogram.T, FrameRecord())
    np.testing.assert_array_equal(open_scan(path).read("sinogram", 0), sinogram.T)
    np.testing.assert_array_equal(zarr.open(path, mode="r")["frames/sinogram/0"][0], sinogram.T)


def test_frames_and_results_are_valid_ome_zarr(complete_scan):
    result = build_result(body=np.ones((3, 4, 5), bool), compute_classical=build_result)
    assert result.classical is not None
    add_result(complete_scan, result)
    add_result(complete_scan, Result(result.image[0], (0, 0), (1, 1), "ubp", "counts"))
    root = zarr.open(complete_scan, mode="r")
    for name in ("frames/excitation", "results/0001", "results/0001/body", "results/0001/classical", "results/0002"):
        validate_zarr_store(complete_scan / name)
        assert v05.Image.model_validate(root[name].attrs["ome"]).version == "0.5"
    assert np.array_equal(root["results/0001/0"][:], result.image)
    assert np.array_equal(root["frames/excitation/0"][:], [build_frame(0), build_frame(1), build_frame(2)])


def test_result_round_trips_and_preserves_earlier_results(complete_scan):
    target = Target(centre_xyz_mm=(1, 2, 3), diameter_mm=2, amount_mm2=0.1, pmol=3)
    fields = {"targets": (target,), "notes": ("A note.",), "options": {"frame": 2}, "weights_sha256": "ab"}
    first_result = build_result(**fields, body=build_result().image > 0, compute_residual=lambda: 0.25)
    assert first_result.residual == 0.25
    add_result(complete_scan, first_result)
    add_result(complete_scan, build_result(compute_residual=lambda: pytest.fail("the residual was computed eagerly")))
    loaded_result = find_result(complete_scan, 1).load()
    assert {name: getattr(loaded_result, name) for name in fields} == fields
    assert loaded_result.residual == 0.25
    assert loaded_result.origin_mm == first_result.origin_mm
    assert loaded_result.spacing_mm == first_result.spacing_mm
    assert np.array_equal(loaded_result.image, first_result.image)
    assert np.array_equal(loaded_result.body, first_result.body)
    assert [stored.name for stored in list_results(complete_scan)] == ["0001", "0002"]


def test_concurrent_results_get_distinct_numbers(complete_scan):
    threads = [threading.Thread(target=add_result, args=(complete_scan, build_result())) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(list_results(complete_scan)) == 6


def test_writer_refuses_overwrite_and_second_writer(complete_scan):
    with pytest.raises(InputError, match="already exists"):
        ScanWriter.create_scan(complete_scan, HEADER)
    with ScanWriter.reopen_scan(complete_scan) as writer:
        with pytest.raises(InputError, match="being written"):
            ScanWriter.reopen_scan(complete_scan)
        with pytest.raises(ScanError, match="cannot be appended"):
            writer.append_frame("excitation", build_frame(0)[1:], FrameRecord())
    assert_frames_stored(complete_scan, 3)


def test_scan_is_readable_during_writing(path):
    with ScanWriter.create_scan(path, HEADER) as writer:
        scan, writer_thread = open_scan(path), threading.Thread(target=append_frames, args=(writer, *range(40)))
        assert scan.frame_count == 0
        assert not scan.complete
        assert scan.outcome == "writing"
        writer_thread.start()
        while writer_thread.is_alive():
            if records := scan.records("excitation"):
                assert np.array_equal(scan.read("excitation", len(records) - 1), build_frame(records[-1].point))
            time.sleep(0.001)
        assert zarr.open(path, mode="r")["frames/excitation/0"].shape[0] == 40
    assert scan.frame_count == 40
    assert scan.complete
    with pytest.raises(InputError, match="no excitation frame 40"):
        scan.read("excitation", 40)


WRITER_SCRIPT = """
import sys, numpy as np
from tomoscope.core.scan import FrameRecord
from tomoscope.storage.store.writer import ScanWriter
writer = ScanWriter.reopen_scan(sys.argv[1])
for index in range(int(sys.argv[2]), 10**6):
    frame = np.random.default_rng(index).integers(1, 4000, (6, 8), np.uint16)
    writer.append_frame("excitation", frame, FrameRecord(point=index))
    print(index, flush=True)
"""


def test_acknowledged_frames_persist_after_process_kill(complete_scan):
    frame_count = 3
    for delay_s in (0.0, 0.003, 0.011):
        command = [sys.executable, "-c", WRITER_SCRIPT, str(complete_scan), str(frame_count)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            first_line = process.stdout.readline()
            time.sleep(delay_s)
            process.kill()
            acknowledged_count = int((first_line + process.stdout.read()).split()[-1]) + 1
        scan = open_scan(complete_scan)
        frame_count = scan.frame_count
        assert frame_count - acknowledged_count in (0, 1)
        assert scan.outcome == "interrupted"
        assert not scan.complete
        assert_frames_stored(complete_scan, frame_count)
        assert zarr.open(complete_scan, mode="r")["frames/excitation/0"][:].all()  # no fill values


@pytest.mark.parametrize("failing_call", range(2 if sys.platform == "win32" else 3))
def test_full_disk_at_each_sync_preserves_frames(path, monkeypatch, failing_call):
    writer, calls = ScanWriter.create_scan(path, HEADER), iter(range(10))
    append_frames(writer, 0, 1, 2)

    def fail_sync(descriptor):
        if next(calls) >= failing_call and (path / ".reserve").exists():
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", fail_sync)
    monkeypatch.setattr(os, "fdatasync", fail_sync, raising=False)
    with pytest.raises(ScanError, match="no space left"), writer:
        append_frames(writer, 3)
    monkeypatch.undo()
    assert open_scan(path).outcome == "failed"
    assert_frames_stored(path, 3)
    with ScanWriter.reopen_scan(path) as writer:
        append_frames(writer, 3)
    assert_frames_stored(path, 4)
    assert len(list(path.glob("frames/excitation/0/c.*"))) == 4


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_partially_written_journal_line_is_ignored(complete_scan):
    setrlimit_source = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))\n"
    process = subprocess.run(
        [sys.executable, "-c", setrlimit_source + WRITER_SCRIPT, complete_scan, "3"], capture_output=True, text=True
    )
    assert "every earlier frame is safe" in process.stderr
    assert_frames_stored(complete_scan, int(process.stdout.split()[-1]) + 1)
    assert find_damage(complete_scan) == []


def flip_bit(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def test_chunk_bit_flip_is_reported_with_frame_index(complete_scan):
    chunk, scan = complete_scan / "frames/excitation/0/c.1.0.0", open_scan(complete_scan)
    for bit in range(0, 8 * chunk.stat().st_size, 7):
        flip_bit(chunk, bit)
        with pytest.raises(ScanError, match=r"Frame 1 of excitation .* is damaged"):
            scan.read("excitation", 1)
        flip_bit(chunk, bit)
    chunk.unlink()
    add_result(complete_scan, build_result())
    flip_bit(complete_scan / "results/0001/0/c.0.0.0", 200)
    frame_message, result_message = find_damage(complete_scan)
    assert "Frame 1" in frame_message
    assert "0001" in result_message


def test_journal_bit_flip_changes_neither_count_nor_entries(tmp_path):
    writer = JournalWriter(path := tmp_path / "journal.jsonl")
    for point in range(3):
        writer.append_entry({"point": point, "note": "*J"})  # letters one bit away from a newline
    writer.close()
    for bit in range(8 * path.stat().st_size):
        flip_bit(path, bit)
        journal = Journal(path)
        assert len(journal) == 3, bit
        entries = [journal.read_entry(index) for index in range(3)]
        assert all(entry in (None, {"point": point, "note": "*J"}) for point, entry in enumerate(entries))
        assert entries.count(None) <= 2
        flip_bit(path, bit)


def test_reopening_discards_unterminated_journal_line(complete_scan):
    journal = complete_scan / "frames/excitation/0/journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-9])
    assert_frames_stored(complete_scan, 2)
    with ScanWriter.reopen_scan(complete_scan) as writer:
        append_frames(writer, 2, 3)
    assert_frames_stored(complete_scan, 4)


def test_truncated_or_edited_scan_is_reported(complete_scan):
    journal, header = complete_scan / "frames/excitation/0/journal.jsonl", complete_scan / "zarr.json"
    journal.write_bytes(journal.read_bytes().splitlines(keepends=True)[0])
    header.write_text(header.read_text().replace("0.08", "0.09"))
    scan = open_scan(complete_scan)
    assert not scan.complete
    assert scan.outcome == "truncated"
    truncation_message, edit_message = find_damage(complete_scan)
    assert "lost excitation frames" in truncation_message
    assert "zarr.json has changed" in edit_message


def test_newer_format_is_listed_as_unreadable(complete_scan, tmp_path):
    metadata = json.loads((complete_scan / "zarr.json").read_text())
    metadata["attributes"]["tomoscope"]["format"] = 2
    (complete_scan / "zarr.json").write_text(json.dumps(metadata))
    ScanWriter.create_scan(tmp_path / "day 1" / "good.zarr", HEADER).close("stopped")
    valid_summary, invalid_summary = list_scans(tmp_path)
    assert valid_summary.outcome == "stopped"
    assert invalid_summary.header is None
    assert "upgrade tomoscope" in invalid_summary.problem
