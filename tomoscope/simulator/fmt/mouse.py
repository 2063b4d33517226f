"""A simulated mouse with an injected dye in its organs and tumours."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.fmt_simulation import SIMULATED_MM2_PER_PMOL, Dose, FmtSimulation, SimulatedTumour
from tomoscope.fmt.forward.body import Optics
from tomoscope.fmt.forward.fem import MeshedBody, Tissues
from tomoscope.fmt.geometry.grid import VoxelGrid
from tomoscope.fmt.geometry.registration import Placement
from tomoscope.fmt.geometry.shape import DIRECTIONS, Shape
from tomoscope.fmt.mouse.anatomy import ORGANS, sample_anatomy, sample_organ_contrasts
from tomoscope.fmt.mouse.biodistribution import COMPARTMENTS, compute_compartments, sample_uptake
from tomoscope.fmt.mouse.lesions import Lesion, sample_ellipsoid, sample_internal_point
from tomoscope.fmt.mouse.pose import PoseChange, add_tumours, crop_shape

_KIDNEY_HEIGHT_MM, _MAX_HEIGHT_MM = 20.0, 48.0
# The mouse is generated at this z offset, so that a new pose can expose anatomy that was below the stage.
_Z_OFFSET_MM = 25.0
_MESH_SPACING_MM, _VOXEL_MM, _TUMOUR_VOXEL_MM = 1.25, 1.0, 0.5
_EMISSION_FACTORS = np.array([0.88, 0.94])  # of absorption and scattering, relative to the excitation wavelength
_TUMOUR_HEIGHT_RANGE_MM = (8.0, 32.0)
_TUMOUR_DIAMETER_RANGES_MM = {"subcutaneous": (5.0, 9.0), "deep": (4.0, 7.0)}
_TUMOUR_UPTAKE_RANGE = (10.0, 35.0)  # relative to muscle's
_RELATIVE_AUTOFLUORESCENCE = {"skin": 1.5, "intestine": 2.0, "intestinal contents": 2.0, "stomach": 3.0, "liver": 1.5}
_LABEL_NAMES = ("muscle", *(organ.name for organ in ORGANS))


class _Distribution(NamedTuple):
    """The whole dose, as yield times volume."""

    tissue_mm2: Array  # (voxels,), outside the tumours
    tumour_mm2: Array  # (tumours,)


class InjectedMouse:
    """`simulation.seed` seeds the animal and its tumours, and `simulation.pose_seed` its pose.

    Each property has a separate random stream, so that changing the dose or the tumours changes nothing else.
    """

    def __init__(self, simulation: FmtSimulation, muscle: Optics) -> None:
        self._simulation, self._muscle = simulation, muscle
        anatomy = sample_anatomy(self._create_rng(0), _KIDNEY_HEIGHT_MM + _Z_OFFSET_MM)
        self._tumours = self._list_tumours()
        lesions = tuple(self._sample_tumour_lesion(index, anatomy.trunk) for index in range(len(self._tumours)))
        self._anatomy = add_tumours(anatomy, lesions)
        pose = PoseChange()
        if simulation.pose_seed is not None:
            pose = PoseChange.from_rng(self._create_rng(1, simulation.pose_seed), _KIDNEY_HEIGHT_MM)
        shift_mm = tuple(np.subtract(pose.placement.shift_mm, (0, 0, _Z_OFFSET_MM)).tolist())
        self._pose = replace(pose, placement=Placement(pose.placement.rotation_deg, shift_mm))
        self._shape = crop_shape(self._pose.transform_shape(self._anatomy.shape), 0.0, _MAX_HEIGHT_MM)

        self._grid = VoxelGrid.from_bounds(*self._shape.bounds_mm, _VOXEL_MM)
        points_mm = self._grid.compute_points().reshape(-1, 3)
        depth_mm = self._shape.project_to_wall(points_mm)[0]
        self._voxels = np.flatnonzero((depth_mm > -_VOXEL_MM / 2) & (points_mm[:, 2] < self._shape.top_mm))
        self._points_mm, depth_mm = points_mm[self._voxels], depth_mm[self._voxels]
        original_mm = self._pose.invert_points(self._points_mm)
        self._labels = self._anatomy.compute_labels(original_mm)
        self._volumes_mm3 = np.clip(0.5 + depth_mm / _VOXEL_MM, 0, 1) * _VOXEL_MM**3
        self._compartments = compute_compartments(self._anatomy, original_mm, self._labels, depth_mm)
        tumour_fraction = sum(lesion.compute_fraction(original_mm, _VOXEL_MM) for lesion in lesions)
        self._tissue_mm3 = self._volumes_mm3 * np.maximum(1 - tumour_fraction, 0)
        self.body = self._build_body(np.ones(2))
        self._emission_body = self._build_body(_EMISSION_FACTORS)  # its mesh has the same nodes

    def compute_fluences(self, source_mm: Array, detectors_mm: Array, nodal_amounts: Array) -> Array:
        """Return the excitation, and the emission of each column of `nodal_amounts`, as (1 + columns, detectors)."""
        body, emission_body = self.body, self._emission_body
        excitation_field = body.solve_fields(body.build_optode_matrix(source_mm[None]))
        emission_fields = emission_body.solver.solve_loads(excitation_field * nodal_amounts)
        excitation = body.build_optode_matrix(detectors_mm) @ excitation_field
        emission = emission_body.build_optode_matrix(detectors_mm) @ emission_fields
        return np.asarray(np.maximum(np.c_[excitation, emission], 0).T, float)

    def compute_autofluorescence_loads(self) -> Array:
        """Return the autofluorescence's yield times volume at each node of the mesh, (nodes,), in mm²."""
        return np.asarray(self._voxel_interpolation.T @ self._compute_autofluorescence_mm2())

    def compute_dose_loads(self, dose: Dose) -> Array:
        """Return the whole dose's yield times volume at each node of the mesh, (nodes,), in mm²."""
        distribution = self._compute_distribution(dose)
        loads = self._voxel_interpolation.T @ distribution.tissue_mm2
        for points_mm, amounts_mm2 in self._iter_tumour_sources(distribution):
            loads += self.body.mesh.build_interpolation_matrix(points_mm).T @ amounts_mm2
        return np.asarray(loads)

    def list_dye_sources(self, dose: Dose, dose_fraction: float) -> tuple[Array, Array]:
        """Return the (n, 3) points on the stage and the (n,) amounts in mm² of the dye and the autofluorescence."""
        distribution = self._compute_distribution(dose)
        sources = [(self._points_mm, distribution.tissue_mm2), *self._iter_tumour_sources(distribution)]
        points_mm, amounts_mm2 = (np.concatenate(arrays) for arrays in zip(*sources, strict=True))
        amounts_mm2 *= dose_fraction
        amounts_mm2[: len(self._points_mm)] += self._compute_autofluorescence_mm2()
        return points_mm, amounts_mm2

    def describe_dose(self, dose: Dose, dose_fraction: float) -> dict[str, Any]:
        """Return the tumours and each organ's picomoles, when `dose_fraction` of the dose is in the tissue."""
        distribution = self._compute_distribution(dose)
        pmol_per_mm2 = dose_fraction / SIMULATED_MM2_PER_PMOL
        tumours = [
            {
                "site": tumour.site,
                "centre_xyz_mm": self._pose.transform_points(lesion.centre_mm).tolist(),
                "diameter_mm": lesion.diameter_mm,
                "amount_mm2": float(dose_fraction * amount_mm2),
                "pmol": float(pmol_per_mm2 * amount_mm2),
            }
            for tumour, lesion, amount_mm2 in zip(
                self._tumours, self._anatomy.subcutaneous_tumours, distribution.tumour_mm2, strict=True
            )
        ]
        organ_pmols = pmol_per_mm2 * np.bincount(self._labels, distribution.tissue_mm2, len(_LABEL_NAMES))
        return {"tumours": tumours, "organs_pmol": dict(zip(_LABEL_NAMES, organ_pmols.tolist(), strict=True))}

    def _create_rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self._simulation.seed, 4, *stream])

    def _list_tumours(self) -> tuple[SimulatedTumour, ...]:
        tumours = self._simulation.tumours
        if tumours == "random":
            rng = self._create_rng(3)
            sites = rng.choice(list(_TUMOUR_DIAMETER_RANGES_MM), rng.integers(1, 3), replace=False)
            return tuple(SimulatedTumour(site=site) for site in sites.tolist())
        return () if tumours == "none" else tumours

    def _sample_tumour_lesion(self, index: int, trunk: Shape) -> Lesion:
        tumour, rng = self._tumours[index], self._create_rng(4, index)
        diameter_mm, height_mm = rng.uniform(
            *np.transpose([_TUMOUR_DIAMETER_RANGES_MM[tumour.site], _TUMOUR_HEIGHT_RANGE_MM])
        )
        diameter_mm, height_mm = tumour.diameter_mm or diameter_mm, (tumour.height_mm or height_mm) + _Z_OFFSET_MM
        if tumour.centre_xyz_mm:
            centre_mm = np.add(tumour.centre_xyz_mm, (0, 0, _Z_OFFSET_MM))
        elif tumour.site == "deep":
            centre_mm = sample_internal_point(rng, trunk, (height_mm, height_mm), diameter_mm / 2 + 2)
        else:  # on a flank, where the torso is widest
            weights = trunk.radii_mm[np.abs(trunk.heights_mm - _KIDNEY_HEIGHT_MM - _Z_OFFSET_MM).argmin()] ** 3
            direction = DIRECTIONS[rng.choice(len(weights), p=weights / weights.sum())]
            centre_mm = trunk.map_from_disc(direction[None], np.array([height_mm]))[0]
            centre_mm[:2] -= direction * diameter_mm / 4
        stage_mm = centre_mm - (0, 0, _Z_OFFSET_MM)
        if trunk.compute_depth_mm(centre_mm) < -diameter_mm / 4 or not 0 < stage_mm[2] < _MAX_HEIGHT_MM:
            raise InputError(f"The simulated tumour at {tuple(stage_mm.round(1).tolist())} mm lies outside the mouse.")
        return sample_ellipsoid(self._create_rng(5, index), centre_mm, diameter_mm)

    def _build_body(self, factors: Array) -> MeshedBody:
        """`factors` scale the absorption and the reduced scattering of every tissue."""
        mua_per_mm, musp_per_mm = factors * (self._muscle.mua_per_mm, self._muscle.musp_per_mm)
        labels = np.zeros(self._grid.shape, np.uint8)
        labels.flat[self._voxels] = self._labels
        coefficients = sample_organ_contrasts(self._create_rng(6)) * (mua_per_mm, musp_per_mm)
        optics = Optics(mua_per_mm, musp_per_mm, self._muscle.refractive_index)
        tissues = Tissues.from_coefficients(self._grid, *coefficients.T[:, labels])
        return MeshedBody(self._shape, optics, tissues, _MESH_SPACING_MM)

    @cached_property
    def _voxel_interpolation(self) -> csr_array:
        return self.body.mesh.build_interpolation_matrix(self._points_mm)

    def _compute_autofluorescence_mm2(self) -> Array:
        """Return each voxel's autofluorescence, as yield times volume."""
        contrasts = np.array([_RELATIVE_AUTOFLUORESCENCE.get(name, name in _LABEL_NAMES) for name in COMPARTMENTS])
        yields = (contrasts * np.exp(self._create_rng(2).normal(0, 0.2, len(contrasts)))) @ self._compartments
        yields *= self._simulation.autofluorescence_per_mm / np.average(yields, weights=self._volumes_mm3)
        return np.asarray(yields * self._volumes_mm3)

    def _iter_tumour_sources(self, distribution: _Distribution) -> Iterator[tuple[Array, Array]]:
        """Yield the (n, 3) points on the stage that fill each tumour, and their (n,) amounts in mm²."""
        for lesion, amount_mm2 in zip(self._anatomy.subcutaneous_tumours, distribution.tumour_mm2, strict=True):
            low_mm, high_mm = lesion.centre_mm - lesion.diameter_mm, lesion.centre_mm + lesion.diameter_mm
            original_mm = VoxelGrid.from_bounds(low_mm, high_mm, _TUMOUR_VOXEL_MM).compute_points().reshape(-1, 3)
            fractions = lesion.compute_fraction(original_mm, _TUMOUR_VOXEL_MM)
            points_mm = self._pose.transform_points(original_mm[fractions > 0])
            yield points_mm, amount_mm2 * fractions[fractions > 0] / fractions.sum()

    def _compute_distribution(self, dose: Dose) -> _Distribution:
        if dose == "none":
            return _Distribution(np.zeros(len(self._voxels)), np.zeros(len(self._tumours)))
        uptake = sample_uptake(self._create_rng(7), dose, 1)[0] @ self._compartments
        muscle_per_mm = self._simulation.muscle_pmol_per_mm3 * SIMULATED_MM2_PER_PMOL
        tumour_mm2 = [
            muscle_per_mm
            * self._create_rng(8, index).uniform(*_TUMOUR_UPTAKE_RANGE)
            * np.pi
            / 6
            * lesion.diameter_mm**3
            if tumour.pmol is None
            else tumour.pmol * SIMULATED_MM2_PER_PMOL
            for index, (tumour, lesion) in enumerate(
                zip(self._tumours, self._anatomy.subcutaneous_tumours, strict=True)
            )
        ]
        return _Distribution(muscle_per_mm * uptake * self._tissue_mm3, np.array(tumour_mm2))
