"""The time to a new body's operator, against redbirdpy on a mesh of the same accuracy.

    python benchmarks/new_body.py --peer-python PYTHON [--projections 3]

The body is a cylinder of a mouse's size and optics, because the exact series is known there. Tomoscope's finite
elements treat it as an arbitrary shape. Accuracy is the rms error of the Born ratios of small targets. The peer's mesh
is refined until it is as accurate, or too slow to refine again. The peer's time excludes meshing, for
which it needs `tetgen` on the path.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.fmt.forward.body import Optics
from tomoscope.fmt.forward.camera import get_camera_view
from tomoscope.fmt.forward.cylinder import Cylinder
from tomoscope.fmt.forward.fem import MeshedBody
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.geometry.shape import AZIMUTHS, Shape
from tomoscope.fmt.inverse.operator import build_operator

CYLINDER = Cylinder(24, 32, Optics(0.03, 1.0, 1.37))
CAMERA = CameraGeometry(pixel_mm=0.2, axis_column=79.5, base_row=179.5, source_height_mm=16)
TARGETS_MM, SIGMA_MM = np.array([(0, 0, 16), (5, 2, 14), (-3, 6, 18), (-5, -5, 15)]), 1.5
PEER_EDGES_MM, PEER_TIME_LIMIT_S = (2.0, 1.6, 1.3, 1.05, 0.85, 0.7), 15


def compute_yields(points):
    """Return the (targets, points) yields of Gaussian targets."""
    return np.exp(-np.square(points - TARGETS_MM[:, None]).sum(-1) / (2 * SIGMA_MM**2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--projections", type=int, default=3)
    arguments = parser.parse_args()

    angles = np.arange(arguments.projections) * 360 / arguments.projections
    sources, detectors = np.hsplit(
        np.concatenate([get_camera_view(CYLINDER, CAMERA, angle, (180, 160)).pairs for angle in angles]), 2
    )
    grid = VoxelGrid.from_bounds(*CYLINDER.bounds_mm, 1.0)
    volumes = compute_yields(grid.compute_points().reshape(-1, 3)).reshape(-1, *grid.shape) * (
        CYLINDER.compute_depth_mm(grid.compute_points()) > 0
    )
    analytic_excitation = CYLINDER.compute_excitation(sources, detectors)
    analytic_ratios = (
        np.array([CYLINDER.compute_fluorescence(sources, detectors, grid, volume) for volume in volumes])
        / analytic_excitation
    )

    def compute_rms_error(actual, expected):
        """Return the RMS of the relative errors."""
        return float(np.sqrt(np.mean((actual / expected - 1) ** 2)))

    durations_s = []
    for _ in range(3):
        start_s = time.perf_counter()
        shape = Shape(0, CYLINDER.height_mm, np.zeros((33, 2)), np.full((33, len(AZIMUTHS)), CYLINDER.radius_mm))
        body = MeshedBody(shape, CYLINDER.optics)
        operator = build_operator(body, sources, detectors)
        durations_s.append(time.perf_counter() - start_s)
    ratios = compute_yields(operator.grid.compute_points().reshape(-1, 3)[operator.voxels]) @ operator.matrix
    error, duration_s = compute_rms_error(ratios, analytic_ratios @ operator.binning.T), min(durations_s)
    print(
        f"tomoscope: {len(sources)} readings, {body.mesh.nodes_mm[..., 0].size} nodes, {duration_s:.2f} s; "
        f"ratio error {error:.1%}, "
        f"excitation error {compute_rms_error(operator.excitation, analytic_excitation):.1%}"
    )

    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input_path.npz"), Path(directory, "output_path.npz")
        Path(directory, "iso2mesh-tools").mkdir()  # without it in HOME, iso2mesh downloads its own meshers
        environment, optics = os.environ | {"HOME": directory, "USERPROFILE": directory}, CYLINDER.optics
        np.savez(
            input_path, sources=sources, detectors=detectors, targets=TARGETS_MM, sigma=SIGMA_MM,
            radius=CYLINDER.radius_mm, height=CYLINDER.height_mm,
            optics=[optics.mua_per_mm, optics.musp_per_mm, 0, optics.refractive_index],
        )  # fmt: skip
        for edge_mm in PEER_EDGES_MM:
            command = [
                arguments.peer_python,
                Path(__file__).parent / "peers" / "redbird_body.py",
                input_path,
                str(edge_mm),
                output_path,
            ]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
            with np.load(output_path) as peer_results:
                peer_duration_s, peer_error = (
                    float(peer_results["seconds"]),
                    compute_rms_error(peer_results["ratios"], analytic_ratios),
                )
                print(
                    f"redbirdpy: {peer_results['nodes']} nodes, {peer_duration_s:.2f} s; "
                    f"ratio error {peer_error:.1%}, "
                    f"excitation error {compute_rms_error(peer_results['excitation'], analytic_excitation):.1%}"
                )
            if peer_error <= error or peer_duration_s > PEER_TIME_LIMIT_S:
                break
    print(
        f"tomoscope takes {duration_s / peer_duration_s:.3f} of redbirdpy's time"
        + ", and is more accurate" * (peer_error > error)
    )


if __name__ == "__main__":
    main()
