"""Building a `Body` from a `Sample`. Bodies are cached by value, with their tables and factorisations."""

from functools import lru_cache
from typing import Any, NamedTuple

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.instrument.calibration import find_dye_name
from tomoscope.core.sample import Sample
from tomoscope.core.volume import Volume, Voxels
from tomoscope.fmt.forward.body import Body, Optics
from tomoscope.fmt.forward.cylinder import Cylinder
from tomoscope.fmt.forward.fem import MeshedBody, Tissues
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.geometry.registration import Placement, extract_trunk_shape, fit_placement, resample_labels
from tomoscope.fmt.geometry.shape import Shape

_MAX_REGISTRATION_ERROR_MM = 1.5
_MAX_AXIS_DISTANCE_MM = 60

_get_cylinder = lru_cache(maxsize=8)(Cylinder)
_get_meshed_body = lru_cache(maxsize=3)(MeshedBody)
_get_placement = lru_cache(maxsize=4)(fit_placement)


class StageLabels(NamedTuple):
    """A volume's labels, resampled on a stage grid around its body."""

    grid: VoxelGrid
    indices: Array  # (z, y, x), into `values` and `names`; 0 is air
    values: tuple[int, ...]  # each index's label in the file
    names: tuple[str, ...]  # each index's tissue name, or ""


def select_dye(sample: Sample, dye: str | None) -> Sample:
    """Return `sample` with `dye` as its probe, and with that dye's optics. Listed tissues keep their contrasts."""
    if dye is None:
        return sample
    changes: dict[str, Any] = {"probe": dye}
    if optics := sample.dye_optics.get(find_dye_name(dye, sample.dye_optics) or ""):
        changes |= dict(optics)
        if sample.volume:
            factors = {name: value / (getattr(sample, name) or value or 1) for name, value in optics}
            tissues = {
                label: tissue.model_copy(update={name: factors[name] * getattr(tissue, name) for name in factors})
                for label, tissue in sample.volume.tissues.items()
            }
            changes["volume"] = sample.volume.model_copy(update={"tissues": tissues})
    return sample.model_copy(update=changes)


def get_bulk_optics(sample: Sample) -> Optics:
    return Optics(sample.mua_per_mm, sample.musp_per_mm, sample.refractive_index)


def build_body(sample: Sample, silhouette_shape: Shape | None = None, notes: list[str] | None = None) -> Body:
    """Return the body of `sample`. A volume's registration to `silhouette_shape` is reported in `notes`."""
    optics = get_bulk_optics(sample)
    if sample.volume is not None:
        return _build_volume_body(sample.volume, optics, silhouette_shape, [] if notes is None else notes)
    if sample.shape == "cylinder":
        return _get_cylinder(sample.diameter_mm, sample.height_mm, optics)
    if silhouette_shape is None:
        raise InputError("The sample's shape is 'silhouettes', but the scan has none: give its size, or a volume.")
    return _get_meshed_body(silhouette_shape, optics)


def build_stage_labels(volume: Volume, silhouette_shape: Shape | None = None) -> StageLabels:
    """Return the labels of `volume`, registered as its body is."""
    assert volume.voxels is not None
    grid, indices = _get_stage_labels(volume.voxels, volume.up, _resolve_placement(volume, silhouette_shape, []))
    names = tuple(volume.tissues[label].name if label in volume.tissues else "" for label in volume.voxels.labels)
    return StageLabels(grid, indices, volume.voxels.labels, names)


@lru_cache(maxsize=2)
def _get_stage_labels(voxels: Voxels, up_axis: str, placement: Placement) -> tuple[VoxelGrid, Array]:
    return resample_labels(voxels, up_axis, placement, placement.transform_shape(extract_trunk_shape(voxels, up_axis)))


def _resolve_placement(volume: Volume, silhouette_shape: Shape | None, notes: list[str]) -> Placement:
    assert volume.voxels is not None
    placement = Placement(volume.turn_deg or 0.0, volume.shift_mm or (0.0, 0.0, 0.0))
    if silhouette_shape is not None and not volume.has_placement:
        placement, error_mm = _get_placement(extract_trunk_shape(volume.voxels, volume.up), silhouette_shape)
        if error_mm > _MAX_REGISTRATION_ERROR_MM:
            raise InputError(
                f"After rigid registration, {volume.file} is {error_mm:.1f} mm from the silhouettes: "
                "check its 'up' axis, and that it shows this animal in this pose."
            )
        notes.append(
            f"The volume fits the silhouettes to {error_mm:.2f} mm with "
            f"turn_deg {placement.rotation_deg:g} and shift_mm {list(placement.shift_mm)}."
        )
    return placement


def _build_volume_body(volume: Volume, bulk_optics: Optics, silhouette_shape: Shape | None, notes: list[str]) -> Body:
    assert volume.voxels is not None
    placement = _resolve_placement(volume, silhouette_shape, notes)
    optics_by_label = {
        label: Optics(tissue.mua_per_mm, tissue.musp_per_mm, bulk_optics.refractive_index)
        for label, tissue in volume.tissues.items()
    }
    label_optics = None
    if optics_by_label:
        label_optics = tuple(optics_by_label.get(label, bulk_optics) for label in volume.voxels.labels)
    return _build_registered_body(volume.voxels, volume.up, placement, bulk_optics, label_optics)


@lru_cache(maxsize=3)
def _build_registered_body(
    voxels: Voxels, up_axis: str, placement: Placement, bulk_optics: Optics, label_optics: tuple[Optics, ...] | None
) -> Body:
    shape = placement.transform_shape(extract_trunk_shape(voxels, up_axis))
    is_axis_outside = (shape.support_mm.min(1) <= 0).all()
    if is_axis_outside or shape.support_mm.max() > _MAX_AXIS_DISTANCE_MM:
        x, y = shape.centres_mm.mean(0)
        raise InputError(
            f"The volume's body is centred at x = {x:.1f} and y = {y:.1f} mm, away from the rotation axis: "
            "give its shift_mm, or take silhouettes."
        )
    if label_optics is None:
        return MeshedBody(shape, bulk_optics)
    grid, labels = _get_stage_labels(voxels, up_axis, placement)
    return MeshedBody(shape, bulk_optics, Tissues.from_labels(grid, labels, label_optics))
