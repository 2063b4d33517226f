"""The Windows branches, with their system calls replaced."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pymmcore
import pytest
import torch

from tomoscope.acquisition.safety import watchdog
from tomoscope.cli import prompting
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.devices import CameraSettings
from tomoscope.core.result import Result
from tomoscope.core.scan import FrameRecord, ScanHeader
from tomoscope.drivers import micromanager
from tomoscope.drivers.connections import Connections
from tomoscope.models.weights import read_weights, save_weights
from tomoscope.storage import files
from tomoscope.storage.results import add_result
from tomoscope.storage.store.reader import StoredScan
from tomoscope.storage.store.writer import ScanWriter

ERROR_SHARING_VIOLATION = 32


@pytest.fixture
def use_windows(monkeypatch):
    """Patches `sys.platform` to "win32" in one module. Other modules are not affected."""

    def patch_module(module, **members):
        monkeypatch.setattr(module, "sys", SimpleNamespace(**vars(sys) | {"platform": "win32"} | members))

    return patch_module


@pytest.fixture
def lock_files(monkeypatch):
    """Makes each rename and deletion fail `failure_count` times in a row, as a virus scanner's open handle does."""

    def patch_file_calls(failure_count):
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        for name in ("replace", "rename", "unlink"):
            monkeypatch.setattr(Path, name, create_failing_call(getattr(Path, name), failure_count))

    return patch_file_calls


def create_failing_call(call, failure_count):
    attempts = []

    def fail_or_call_original(path, *arguments, **options):
        attempts.append(path)
        if len(attempts) <= failure_count and path.name != ".lock":
            error = PermissionError(13, "The process cannot access the file")
            error.winerror = ERROR_SHARING_VIOLATION
            raise error
        attempts.clear()
        return call(path, *arguments, **options)

    return fail_or_call_original


def test_adapter_directory_is_on_the_path_when_the_adapter_loads(use_windows, monkeypatch, adapter_directory):
    class WindowsCore(pymmcore.CMMCore):
        def loadDevice(self, *arguments):
            if str(adapter_directory) not in os.environ["PATH"].split(os.pathsep):  # where the vendor's DLL is found
                raise RuntimeError("Failed to load device adapter")
            super().loadDevice(*arguments)

    use_windows(micromanager)
    monkeypatch.setattr(pymmcore, "CMMCore", WindowsCore)
    monkeypatch.setenv("PATH", "system32")
    for _ in range(2):
        connections = Connections()
        connections.open_camera(CameraSettings(adapter="DemoCamera", device="DCam", adapter_folder=adapter_directory))
        connections.close()
    assert os.environ["PATH"].split(os.pathsep) == [str(adapter_directory), "system32"]


def write_frames(path: Path) -> ScanWriter:
    writer = ScanWriter.create_scan(path, ScanHeader(modality="fmt"))
    for value in range(2):
        writer.append_frame("excitation", np.full((4, 4), value, np.uint16), FrameRecord())
    return writer


def test_scan_is_written_despite_transient_file_locks(lock_files, tmp_path):
    lock_files(3)
    write_frames(tmp_path / "scan.zarr").close()
    scan = StoredScan(tmp_path / "scan.zarr")
    assert scan.outcome == "complete"
    assert scan.read("excitation", 1).max() == 1


def test_result_is_stored_despite_transient_file_locks(lock_files, tmp_path):
    write_frames(tmp_path / "scan.zarr").close()
    lock_files(3)
    stored_result = add_result(tmp_path / "scan.zarr", Result(np.ones((2, 2), "f4"), (0, 0), (1, 1), "ubp", "counts"))
    assert (stored_result.name, stored_result.load().image.sum()) == ("0001", 4)


def test_weights_are_saved_despite_transient_file_locks(lock_files, tmp_path):
    lock_files(3)
    save_weights(tmp_path / "unet.safetensors", "unet", {"width": 2}, {"bias": torch.ones(2)})
    assert read_weights("unet", tmp_path / "unet.safetensors").config == {"width": 2}


def test_complete_scan_closes_despite_permanent_file_locks(lock_files, tmp_path):
    writer = write_frames(tmp_path / "scan.zarr")
    lock_files(10**6)
    writer.close()
    scan = StoredScan(tmp_path / "scan.zarr")
    assert (scan.outcome, scan.frame_count) == ("complete", 2)


def test_permanently_locked_file_is_reported_and_unchanged(lock_files, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    lock_files(10**6)
    with pytest.raises(InputError, match="cannot be written"), files.create_atomically(path, True) as temporary_path:
        temporary_path.write_text("new")
    assert path.read_text() == "old"


def test_writes_use_no_posix_only_call(use_windows, monkeypatch, tmp_path):
    use_windows(files)
    windows_names = ("fsync", "path", "strerror")  # and no os.open, which fails for a directory on Windows
    monkeypatch.setattr(files, "os", SimpleNamespace(**{name: getattr(os, name) for name in windows_names}))
    files.replace_synced(tmp_path / "file", b"data")
    files.evict_page_cache(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == b"data"


def test_watchdog_starts_in_a_new_process_group(use_windows, monkeypatch):
    options_by_call = []

    def record_options_and_start_process(command, **options):
        options_by_call.append(options)
        return subprocess.Popen(command, stdin=options["stdin"], stdout=options["stdout"])

    use_windows(watchdog)
    flags = {"CREATE_NEW_PROCESS_GROUP": 0x200, "CREATE_NO_WINDOW": 0x8000000}
    monkeypatch.setattr(
        watchdog,
        "subprocess",
        SimpleNamespace(**vars(subprocess) | flags | {"Popen": record_options_and_start_process}),
    )
    lights = watchdog.WatchdogLightController({}, Connections(), 2.0)
    lights.process.stdin.close()
    assert lights.process.wait(60) == 0
    assert options_by_call[0]["creationflags"] == 0x8000200
    assert "start_new_session" not in options_by_call[0]


def test_prompt_discards_buffered_keys(use_windows, monkeypatch, capsys):
    keys = list("y\r")
    use_windows(prompting, stdin=SimpleNamespace(isatty=lambda: True), stderr=sys.stderr)
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(kbhit=lambda: bool(keys), getwch=keys.pop))
    prompting.print_prompt("Ready?")
    assert keys == []
    assert capsys.readouterr().err == "Ready?\n"
