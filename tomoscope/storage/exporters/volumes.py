"""Writes a result for other viewers. Each format puts every voxel at the same millimetre position as the scan does."""

from pathlib import Path

import numpy as np

from tomoscope import __version__
from tomoscope.core.arrays import Array
from tomoscope.core.result import Result


def write_ome_tiff(result: Result, path: Path, description: str) -> None:
    """Each plane's position is the centre of its first pixel."""
    import tifffile

    volume, origin_mm, spacing_mm = _convert_to_volume(result)
    plane_count = len(volume)
    positions_mm = [
        origin_mm[0] + spacing_mm[0] * np.arange(plane_count),
        np.full(plane_count, origin_mm[1]),
        np.full(plane_count, origin_mm[2]),
    ]
    metadata: dict[str, object] = {"axes": "ZYX", "Name": result.label, "Description": description}
    plane_metadata: dict[str, object] = {}
    for axis, step_mm, position in zip("ZYX", spacing_mm, positions_mm, strict=True):
        metadata |= {f"PhysicalSize{axis}": step_mm, f"PhysicalSize{axis}Unit": "mm"}
        plane_metadata |= {f"Position{axis}": position.tolist(), f"Position{axis}Unit": ["mm"] * plane_count}
    tifffile.imwrite(
        path,
        volume,
        ome=True,
        photometric="minisblack",
        resolution=(10 / spacing_mm[2], 10 / spacing_mm[1]),
        resolutionunit="CENTIMETER",
        software=f"tomoscope {__version__}",
        metadata=metadata | {"Plane": plane_metadata},
    )


def write_nifti(result: Result, path: Path, description: str) -> None:
    """The array is (x, y, z), and the affine maps it to the instrument's x, y and z, which are not anatomical."""
    from nibabel.nifti1 import Nifti1Image

    volume, origin_mm, spacing_mm = _convert_to_volume(result)
    affine = np.diag([*spacing_mm[::-1], 1.0])
    affine[:3, 3] = origin_mm[::-1]
    image = Nifti1Image(volume.T, affine)
    image.set_qform(affine, "scanner")
    image.set_sform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    image.header["descrip"] = description.encode("ascii", "replace")[:79]
    image.to_filename(path)


def _convert_to_volume(result: Result) -> tuple[Array, tuple[float, ...], tuple[float, ...]]:
    """Return the (z, y, x) array, origin and spacing. A 2D image is one slice at its height, with cubic voxels.

    Voxels that were not measured are NaN.
    """
    image = result.image if result.measured is None else np.where(result.measured, result.image, np.nan)
    if "z" in result.axes:
        return image, result.origin_mm, result.spacing_mm
    (height_mm,) = result.options.get("slice_heights_mm") or (0.0,)
    return image[None], (height_mm, *result.origin_mm), (result.spacing_mm[0], *result.spacing_mm)
