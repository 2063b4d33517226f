import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from distributed import LocalCluster
from PIL import Image

from tomoscope import open_scan, reconstruct
from tomoscope.core.result import Result
from tomoscope.storage.results import list_results
from tomoscope.workflows.batch import reconstruct_many
from tomoscope.workflows.export import export_scan
from tomoscope.workflows.reconstruct import load_result, reconstruct_and_store, store_result


def test_results_are_appended_and_locate_the_point(cli, pat_scan, small_image_options):
    scan = pat_scan()
    assert "with ubp" in cli("reconstruct", scan, *small_image_options).out
    fields = cli("reconstruct", scan, *small_image_options, "--projections", 32, "--json").json()
    assert fields["scan"] == str(scan)
    assert fields["method"] == "ubp"
    assert fields["result"] == "0002"
    first_result = load_result(scan, 1)
    row, column = np.unravel_index(first_result.image.argmax(), first_result.image.shape)
    assert (first_result.axes_mm()[1][column], first_result.axes_mm()[0][row]) == pytest.approx((3, -2), abs=0.2)
    preview = np.asarray(Image.open(fields["preview"]).convert("L"))[52:564, 14:526]
    rows, columns = np.nonzero(preview > 200)
    assert (columns.mean(), rows.mean()) == pytest.approx((256 + 3 * 40, 256 + 2 * 40), abs=10)  # y is up


def test_foreign_file_is_unchanged_and_outputs_are_not_overwritten(cli, pat_scan, small_image_options, read_files):
    foreign_path = export_scan(pat_scan("original.zarr"), "in/mouse.hdf5")
    initial_contents = read_files(foreign_path.parent)
    scans = [cli("reconstruct", foreign_path, *small_image_options, "--json").json()["scan"] for _ in range(2)]
    assert scans == ["mouse.zarr", "mouse-2.zarr"]
    assert np.array_equal(open_scan(scans[0]).read("sinogram", 0), open_scan(foreign_path).read("sinogram", 0))
    for existing_path in (foreign_path, "mouse.zarr"):
        process = cli("reconstruct", foreign_path, *small_image_options, "--output", existing_path)
        assert process.status == 2
        assert "already exists" in process.err
    assert read_files(foreign_path.parent) == initial_contents


@pytest.mark.parametrize(
    "invalid_option", [("--method", "l2"), ("--frame", 5), ("--yield-per-mm", 1), ("--sound-speed-m-s", "x")]
)
def test_failed_reconstruction_changes_no_file(cli, pat_scan, read_files, tmp_path, invalid_option):
    scan = pat_scan()
    initial_contents = read_files(tmp_path)
    for output in ((), ("--output", "new.zarr")):
        process = cli("reconstruct", scan, *invalid_option, *output)
        assert process.status == 2
        assert process.err.count("\n") == 1
    assert read_files(tmp_path) == initial_contents


def test_omitted_residual_is_computed_on_load(pat_scan):
    scan = pat_scan(strengths=(1, 2))
    result = reconstruct(open_scan(scan), "ubp", frame=1, pixels=64)
    stored = store_result(scan, result, evidence=False)
    assert stored.preview is None
    assert stored.info.residual is None
    assert "residual" not in vars(result)
    assert load_result(scan).residual == pytest.approx(result.residual)


def test_all_frames_stores_each_time_point(cli, pat_scan, small_image_options):
    scan = pat_scan(strengths=(1, 2, 3))
    assert cli("reconstruct", scan, *small_image_options, "--all-frames", "--json").json()["time_points"] == 3
    peaks = {stored.info.frame: stored.load().image.max() for stored in list_results(scan)}
    assert [peaks[frame] / peaks[0] for frame in range(3)] == pytest.approx([1, 2, 3], rel=1e-3)


def test_info_reports_volume_without_targets(cli, pat_scan):
    store_result(scan := pat_scan(), Result(np.zeros((2, 3, 4), "f4"), (0, 0, 0), (1, 1, 1), "l2", "1/mm"))
    assert "no target found" in cli("info", scan).out


def test_readings_table_prints_targets(cli, shared):
    directory = shared / "data/fmt/paper"
    process = cli("reconstruct", directory / "case1-p10.csv", "--sample", directory / "sample.yaml", "--method", "l1")
    for expected_text in ("Target 1: x", "poorly determined", "amount", "Fit to the data"):
        assert expected_text in process.out
    assert open_scan("case1-p10.zarr").header.sample.diameter_mm == 30


def test_batch_continues_after_failure_and_skips_finished_scans(cli, pat_scan, small_image_options, tmp_path):
    for name in "abc":
        pat_scan(f"study/{name}.zarr")
    (tmp_path / "study/b.zarr/frames/sinogram/0/c.0.0.0.0").write_bytes(b"corrupt")
    foreign_path = export_scan("study/a.zarr", "d.hdf5")

    def run_batch(*flags):
        process = cli("reconstruct", "study", foreign_path, "absent.csv", *small_image_options, "--json", *flags)
        assert process.status == 1
        assert "Frame 0 of sinogram" in process.err
        assert "does not exist" in process.err
        return [entry["status"] for entry in process.json()["scans"]]

    assert run_batch() == ["done", "failed", "done", "done", "failed"]
    assert run_batch() == ["skipped", "failed", "skipped", "skipped", "failed"]
    assert run_batch("--projections", 16) == run_batch("--force") == ["done", "failed", "done", "done", "failed"]
    assert [path.name for path in tmp_path.glob("*.zarr")] == ["d.zarr"]
    assert len(list_results(tmp_path / "d.zarr")) == 3


def test_batch_makes_requested_result_the_newest(cli, pat_scan, small_image_options):
    scan = pat_scan("study/a.zarr")
    for projections in (32, 16, 32):
        cli("reconstruct", "study", *small_image_options, "--projections", projections)
    assert load_result(scan).options["projections"] == 32


def test_dask_results_match_local_results(cli, pat_scan, small_image_options, tmp_path):
    for number in range(1, 5):
        pat_scan(f"local/{number}.zarr", strengths=(number,))
    shutil.copytree("local", "remote")
    assert cli("reconstruct", "local", *small_image_options).status == 0
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path / "dask", **loopback) as cluster:
        process = cli(
            "reconstruct",
            "remote",
            "absent.zarr",
            *small_image_options,
            "--scheduler",
            cluster.scheduler_address,
            "--json",
        )
    assert process.status == 2
    assert process.json()["done"] == 4
    assert process.json()["failed"] == 1
    for scan in Path("local").iterdir():
        assert np.array_equal(load_result(scan).image, load_result(Path("remote", scan.name)).image)


def test_info_reports_missing_and_corrupt_frames(cli, pat_scan):
    scan = pat_scan(strengths=(1, 1), planned=5, animal="[red]007")
    process = cli("info", scan, "--verify")
    assert process.status == 0
    for expected_text in ("[red]007", "stopped", "3 of 5 frames are missing, at time points 2 to 4"):
        assert expected_text in process.out
    (scan / "frames/sinogram/0/c.1.0.0.0").unlink()
    process = cli("info", scan.parent, "--verify", "--json")
    assert process.status == 1
    assert process.json()["scans"][0]["frames"] == 2
    assert process.json()["damage"][0].startswith("Frame 1")


def test_info_imports_no_slow_loading_library(cli, pat_scan, small_image_options):
    cli("reconstruct", scan := pat_scan(), *small_image_options)
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tomoscope", "info", scan], capture_output=True, text=True
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert "numpy" in imported_modules
    assert not imported_modules & {"torch", "PySide6", "numba", "scipy", "matplotlib", "zarr"}


def is_skipped_by_batch(scan_path, **options):
    (outcome,) = reconstruct_many([scan_path], pixels=32, **options)
    assert outcome.error is None
    return outcome.skipped


def test_batch_reuses_only_the_same_request(pat_scan):
    scan_path = pat_scan()
    store_result(scan_path, reconstruct(open_scan(scan_path), "interpolate", pixels=32))
    assert is_skipped_by_batch(scan_path, method="interpolate")
    assert not is_skipped_by_batch(scan_path, method="ubp")
    assert not is_skipped_by_batch(scan_path, method="ubp", sound_speed_m_s=1500)


def test_batch_reuses_only_results_for_the_requested_frames(pat_scan):
    scan_path = pat_scan(strengths=(1, 2))
    assert not is_skipped_by_batch(scan_path, method="ubp", frame=1)
    assert not is_skipped_by_batch(scan_path, method="ubp", all_frames=True)
    assert is_skipped_by_batch(scan_path, method="ubp", all_frames=True)
    assert not is_skipped_by_batch(scan_path, method="ubp")


def test_paths_expand_the_home_directory(pat_scan, tmp_path, monkeypatch):
    pat_scan("scan.zarr")
    monkeypatch.setenv("HOME", str(tmp_path))
    reconstruct_and_store("~/scan.zarr", "~/copy.zarr", method="ubp", pixels=32)
    assert load_result("~/copy.zarr").image.shape == (32, 32)


def test_result_of_partial_scan_is_recomputed_after_resume(cli):
    cli(
        "acquire",
        "--projections",
        6,
        "--frames",
        2,
        "--fault",
        "stage:stall@30",
        "--method",
        "none",
        "--output",
        "a.zarr",
    )
    partial_result = reconstruct_and_store("a.zarr", method="l2", frame=0).result
    assert partial_result.options["projections"] < 6
    assert cli("acquire", "--resume", "a.zarr", "--method", "none").status == 0
    assert load_result("a.zarr").options["projections"] == 6
    assert load_result("a.zarr", 1).options["projections"] == partial_result.options["projections"]
    (outcome,) = reconstruct_many(["a.zarr"], method="l2")
    assert not outcome.skipped
