"""Random photoacoustic phantoms: discs, vessel trees, inclusions and mouse-like cross-sections.

The order of the random draws determines the phantom for a seed, so it must not change.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from tomoscope.core.arrays import Array
from tomoscope.pat.projector import PixelGrid, SoundSpeedEllipse

type Disc = tuple[float, float, float, float]  # x, y and diameter in mm, and amplitude


@dataclass(frozen=True, eq=False)
class Phantom:
    pressure: Array  # initial pressure (y, x), at 800 nm
    discs: tuple[Disc, ...] = ()
    body: SoundSpeedEllipse | None = None  # the outline's ellipse, before perturbation


def sample_log_uniform(rng: np.random.Generator, minimum: float, maximum: float) -> float:
    return float(np.exp(rng.uniform(np.log(minimum), np.log(maximum))))


class PhantomCanvas:
    """Rasterises anti-aliased shapes on a grid centred on the origin.

    Images are float32 (y, x). Points are complex numbers x + iy in mm, and directions are unit complex numbers.
    """

    def __init__(self, grid: PixelGrid, rng: np.random.Generator) -> None:
        self.grid = grid
        self.rng = rng
        self.axis_mm = grid.compute_axes_mm()[0].astype(np.float32)
        self.radius_mm = 0.47 * grid.field_mm

    def create_image(self) -> Array:
        return np.zeros((self.grid.pixels,) * 2, np.float32)

    def sample_direction(self) -> complex:
        return complex(np.exp(2j * np.pi * self.rng.random()))

    def sample_point(self, radius_mm: float) -> complex:
        """Return a point uniformly distributed in the disc of `radius_mm`."""
        return complex(max(radius_mm, 0) * np.sqrt(self.rng.random()) * self.sample_direction())

    def sample_smooth_field(self, scale_mm: float) -> Array:
        """Return a Gaussian random field with correlation length `scale_mm` and approximately unit variance."""
        knot_count = min(int(self.grid.field_mm / scale_mm) + 2, self.grid.pixels)
        offsets = np.linspace(0, knot_count - 1, self.grid.pixels)[:, None] - np.arange(knot_count)
        basis = np.exp(-np.minimum(offsets**2, 30)).astype(np.float32)
        return np.asarray(0.8 * basis @ self.rng.standard_normal((knot_count, knot_count), np.float32) @ basis.T)

    def sample_ellipse(
        self, centre: complex, semi_axes_mm: tuple[float, float], direction: complex = 1, roughness: float = 0.0
    ) -> tuple[tuple[slice, slice], Array]:
        """Return the bounding box of an ellipse, and each pixel's signed radial depth inside its outline, in mm.

        The outline is perturbed by random harmonics, whose relative amplitude is `roughness` at order 2.
        """
        half_width_mm = max(semi_axes_mm) * (1 + 3 * roughness) + 0.5
        rows, columns = (
            slice(*np.searchsorted(self.axis_mm, [coordinate - half_width_mm, coordinate + half_width_mm]))
            for coordinate in (centre.imag, centre.real)
        )
        points = self.axis_mm[columns] + 1j * self.axis_mm[rows, None]
        offsets = ((points - centre) / direction).astype(np.complex64)
        azimuth = np.linspace(-np.pi, np.pi, 721)
        orders = np.arange(2, 24)[:, None]
        amplitudes = self.rng.normal(0, roughness * (2 / orders) ** 1.8)
        harmonics = amplitudes * np.cos(orders * azimuth + 7 * self.rng.random(orders.shape))
        inverse_radius = np.hypot(np.cos(azimuth) / semi_axes_mm[0], np.sin(azimuth) / semi_axes_mm[1])
        outline_mm = (1 + harmonics.sum(axis=0)) / inverse_radius
        depth_mm = np.interp(np.angle(offsets), azimuth, outline_mm) - np.abs(offsets)
        return (rows, columns), depth_mm.astype(np.float32)

    def compute_coverage(self, depth_mm: Array, edge_mm: float = 0.0) -> Array:
        """Convert signed depth to a mask from 0 to 1, with a linear edge at least 1.5 pixels wide."""
        return np.asarray(np.clip(0.5 + depth_mm / max(edge_mm, 1.5 * self.grid.spacing_mm), 0, 1))

    def draw_tube(self, image: Array, path: Array, radius_mm: float, amplitude: Array | float) -> None:
        """Draw a tube along the points `path`, in place, by maximum compositing."""
        half_width = int(radius_mm / self.grid.spacing_mm) + 2
        pixel_offsets = np.arange(-half_width, half_width + 1)
        nearest_pixels = np.rint((np.stack([path.imag, path.real]) - self.axis_mm[0]) / self.grid.spacing_mm).astype(
            int
        )
        rows, columns = np.clip(nearest_pixels[..., None] + pixel_offsets, 0, self.grid.pixels - 1)
        rows, columns = rows[:, :, None], columns[:, None, :]
        distance_mm = np.abs(self.axis_mm[columns] + 1j * self.axis_mm[rows] - path[:, None, None])
        tube = self.compute_coverage(radius_mm - distance_mm) * np.reshape(amplitude, (-1, 1, 1))
        np.maximum.at(image.ravel(), (rows * self.grid.pixels + columns).ravel(), tube.astype(np.float32).ravel())

    def draw_vessel_tree(
        self,
        image: Array,
        root: complex,
        direction: complex,
        length_mm: float,
        radius_mm: float,
        amplitude: float,
        branch_levels: int,
    ) -> None:
        """Draw a smooth random walk that bifurcates recursively into thinner and shorter branches, in place."""
        rng = self.rng
        step_mm = max(self.grid.spacing_mm, radius_mm / 3)
        turns_rad = rng.normal(0, 0.45 * np.sqrt(step_mm), int(length_mm / step_mm) + 2)
        turns_rad = ndimage.gaussian_filter1d(turns_rad, 0.3 / step_mm)
        directions = direction * np.exp(1j * np.cumsum(turns_rad))
        path = root + step_mm * np.cumsum(directions)
        is_in_field = np.logical_and.accumulate(np.abs(path) < self.radius_mm)
        amplitudes = amplitude * np.linspace(1, rng.uniform(0.7, 1.1) if branch_levels else 0.3, len(path))
        self.draw_tube(image, path[is_in_field], radius_mm, amplitudes[is_in_field])
        if not branch_levels or not is_in_field.all():
            return
        for side in (-1, 1):
            branch_direction = directions[-1] * np.exp(1j * side * rng.uniform(0.15, 0.9))
            branch_length_mm, branch_radius_mm = rng.uniform(0.6, 0.9, 2) * (length_mm, radius_mm)
            self.draw_vessel_tree(
                image, path[-1], branch_direction, branch_length_mm, branch_radius_mm, amplitudes[-1], branch_levels - 1
            )


def generate_discs(canvas: PhantomCanvas) -> Phantom:
    """One to eight disjoint discs, 0.4 to 7 mm in diameter."""
    pressure, rng = canvas.create_image(), canvas.rng
    discs: list[Disc] = []
    for _ in range(rng.integers(1, 9)):
        diameter_mm = sample_log_uniform(rng, 0.4, min(7, canvas.radius_mm))
        centre = canvas.sample_point(0.9 * canvas.radius_mm - diameter_mm / 2)
        amplitude = rng.uniform(0.2, 1)
        if all(
            abs(centre - complex(x, y)) > (diameter_mm + other_diameter_mm) / 2 + 0.5
            for x, y, other_diameter_mm, _ in discs
        ):
            box, depth_mm = canvas.sample_ellipse(centre, (diameter_mm / 2, diameter_mm / 2))
            pressure[box] += amplitude * canvas.compute_coverage(depth_mm)
            discs.append((centre.real, centre.imag, diameter_mm, amplitude))
    return Phantom(pressure, discs=tuple(discs))


def generate_vessels(canvas: PhantomCanvas) -> Phantom:
    """One to three vessel trees, with trunks 0.25 to 0.7 mm in diameter."""
    pressure, rng = canvas.create_image(), canvas.rng
    for _ in range(rng.integers(1, 4)):
        outward_direction = canvas.sample_direction()
        root = outward_direction * rng.uniform(0.6, 0.9) * canvas.radius_mm
        inward_direction = -outward_direction * np.exp(1j * rng.normal(0, 0.3))
        length_mm = rng.uniform(0.3, 0.55) * canvas.radius_mm
        radius_mm = rng.uniform(0.125, 0.35)
        amplitude = rng.uniform(0.5, 1)
        canvas.draw_vessel_tree(
            pressure, root, inward_direction, length_mm, radius_mm, amplitude, int(rng.integers(2, 5))
        )
    return Phantom(pressure)


def _draw_organs(canvas: PhantomCanvas, tissue: Array, blood: Array, body_centre: complex, size_mm: float) -> None:
    """Draw elliptical organs into `tissue`, some with a bright wall, and their vessel trees into `blood`."""
    rng = canvas.rng
    for _ in range(rng.integers(3, 14)):
        major_mm = sample_log_uniform(rng, 0.08, 0.55) * size_mm
        centre = body_centre + canvas.sample_point(0.9 * size_mm)
        semi_axes_mm = major_mm, major_mm * rng.uniform(0.3, 1)
        box, depth_mm = canvas.sample_ellipse(centre, semi_axes_mm, canvas.sample_direction(), rng.uniform(0.02, 0.1))
        organ = sample_log_uniform(rng, 0.03, 0.7) * (0.5 + 0.5 * np.exp(-np.abs(depth_mm) / rng.uniform(0.3, 3)))
        tissue[box] += canvas.compute_coverage(depth_mm, sample_log_uniform(rng, 0.05, 0.8)) * (organ - tissue[box])
        if rng.random() < 0.4:
            wall_amplitude = rng.uniform(0.05, 0.4)
            tissue[box] += wall_amplitude * canvas.compute_coverage(rng.uniform(0.04, 0.2) - np.abs(depth_mm), 0.15)
        if rng.random() < 0.4:
            radius_mm = rng.uniform(0.07, 0.25)
            branch_levels = int(rng.integers(0, 4))
            direction = canvas.sample_direction()
            amplitude = sample_log_uniform(rng, 0.15, 1)
            canvas.draw_vessel_tree(blood, centre, direction, 0.6 * major_mm + 0.5, radius_mm, amplitude, branch_levels)


def _draw_limbs(canvas: PhantomCanvas, depth_mm: Array, limb_count: int) -> None:
    """Extend the body's signed depth map by the union with ellipses near the edge of the field."""
    rng = canvas.rng
    for size_mm in rng.uniform(0.15, 0.5, limb_count) * canvas.radius_mm:
        centre = canvas.sample_direction() * rng.uniform(0.7, 1) * (canvas.radius_mm - size_mm)
        semi_axes_mm = size_mm, size_mm * rng.uniform(0.6, 1)
        box, limb_depth_mm = canvas.sample_ellipse(centre, semi_axes_mm, canvas.sample_direction(), 0.06)
        depth_mm[box] = np.maximum(depth_mm[box], limb_depth_mm)


def _draw_skin_layers(canvas: PhantomCanvas, tissue: Array, depth_mm: Array) -> None:
    """Add the skin, and up to two deeper layers parallel to it, to `tissue`."""
    rng = canvas.rng
    for mean_depth_mm in (0.1, *rng.uniform(0.3, 1.6, rng.integers(0, 3))):
        half_thickness_mm = rng.uniform(0.04, 0.16)
        layer_depth_mm = mean_depth_mm * (1 + 0.3 * canvas.sample_smooth_field(3))
        layer = canvas.compute_coverage(half_thickness_mm - np.abs(depth_mm - layer_depth_mm), 0.1)
        amplitude = sample_log_uniform(rng, 0.04, 0.5)
        texture = np.exp(rng.uniform(0.2, 0.8) * canvas.sample_smooth_field(rng.uniform(0.5, 3)))
        tissue += amplitude * layer * texture


def _draw_crossing_vessels(canvas: PhantomCanvas, blood: Array, depth_mm: Array, size_mm: float) -> None:
    """Draw the short segments where vessels cross the plane: one group under the skin, and one at any depth."""
    rng = canvas.rng
    for max_depth_mm, vessel_count in ((1.2, rng.integers(8, 70)), (size_mm, rng.integers(10, 90))):
        candidate_pixels = np.argwhere((depth_mm > 0.1) & (depth_mm < max_depth_mm))
        for row, column in rng.choice(candidate_pixels, vessel_count):
            radius_mm = 0.05 + 0.5 * rng.random() ** 5
            start = complex(canvas.axis_mm[column], canvas.axis_mm[row])
            direction = canvas.sample_direction()
            path = start + direction * np.arange(0, 0.01 + rng.exponential(0.25), canvas.grid.spacing_mm)
            canvas.draw_tube(blood, path, radius_mm, sample_log_uniform(rng, 0.15, 1.3))


def generate_mouse(canvas: PhantomCanvas, limb_count: int = 0) -> Phantom:
    """A cross-section with skin, muscle, organs and vessels, under a fluence that decays exponentially with depth."""
    rng = canvas.rng
    major_mm = rng.uniform(0.68, 0.95) * canvas.radius_mm * (0.8 if limb_count else 1)
    centre = canvas.sample_point(canvas.radius_mm - major_mm)
    minor_mm = major_mm * rng.uniform(0.72, 1)
    direction = canvas.sample_direction()
    box, torso_depth_mm = canvas.sample_ellipse(centre, (major_mm, minor_mm), direction, rng.uniform(0.01, 0.045))
    depth_mm = canvas.create_image() - 1
    depth_mm[box] = torso_depth_mm
    _draw_limbs(canvas, depth_mm, limb_count)

    tissue = canvas.create_image() + sample_log_uniform(rng, 0.04, 0.25)
    blood = canvas.create_image()
    _draw_organs(canvas, tissue, blood, centre, minor_mm)
    _draw_skin_layers(canvas, tissue, depth_mm)
    for scale_mm in (0.12, 0.4, 1.2, 3):
        tissue *= np.exp(rng.uniform(0.02, 0.35) * canvas.sample_smooth_field(scale_mm))
    _draw_crossing_vessels(canvas, blood, depth_mm, minor_mm)

    fluence = np.exp(-depth_mm.clip(0) / sample_log_uniform(rng, 2.5, 12) + 0.25 * canvas.sample_smooth_field(8))
    absorption = tissue + sample_log_uniform(rng, 0.15, 1) * blood
    body = SoundSpeedEllipse((centre.real, centre.imag), (major_mm, minor_mm), float(np.degrees(np.angle(direction))))
    return Phantom(absorption * fluence * canvas.compute_coverage(depth_mm), body=body)


def _draw_gel_block(canvas: PhantomCanvas, pressure: Array, extent_mm: float) -> None:
    """Add a weakly absorbing regular polygon, with a rough and brighter surface, to `pressure`."""
    rng = canvas.rng
    direction = canvas.sample_direction()
    side_count = rng.choice([3, 4, 4, 6, 24])
    normals = (direction * np.exp(2j * np.pi * np.arange(side_count) / side_count)).astype(np.complex64)
    offsets = canvas.axis_mm + 1j * canvas.axis_mm[:, None] - canvas.sample_point(canvas.radius_mm - extent_mm)
    depth_mm = np.min([0.85 * extent_mm - (offsets / normal).real for normal in normals], axis=0)
    depth_mm += rng.uniform(0, 0.3) * canvas.sample_smooth_field(rng.uniform(1, 6))
    surface = rng.uniform(0, 1.5) * canvas.compute_coverage(0.1 - np.abs(depth_mm))
    surface = surface * np.exp(0.5 * canvas.sample_smooth_field(2))
    pressure += sample_log_uniform(rng, 0.01, 0.3) * (canvas.compute_coverage(depth_mm) + surface)


def generate_inclusions(canvas: PhantomCanvas) -> Phantom:
    """Irregular inclusions, tubes and threads, in a gel block with probability 0.7."""
    pressure, rng = canvas.create_image(), canvas.rng
    extent_mm = rng.uniform(0.4, 1) * canvas.radius_mm
    if rng.random() < 0.7:
        _draw_gel_block(canvas, pressure, extent_mm)
    for _ in range(int(sample_log_uniform(rng, 1, 10))):
        size_mm = sample_log_uniform(rng, 0.3, 0.45 * extent_mm)
        amplitude = rng.uniform(0.3, 1)
        centre = canvas.sample_point(0.85 * extent_mm - size_mm)
        if rng.random() < 0.2:
            direction = canvas.sample_direction()
            radius_mm = sample_log_uniform(rng, 0.04, 0.3)
            canvas.draw_vessel_tree(pressure, centre, direction, extent_mm, radius_mm, amplitude, 0)
            continue
        semi_axes_mm = size_mm, size_mm * (1 - 0.6 * rng.random() ** 3)
        direction = canvas.sample_direction()
        box, depth_mm = canvas.sample_ellipse(centre, semi_axes_mm, direction, sample_log_uniform(rng, 0.003, 0.08))
        log_attenuation = -depth_mm.clip(0) / sample_log_uniform(rng, 0.3, 20)
        fluence = np.exp(log_attenuation + rng.uniform(0, 0.2) * canvas.sample_smooth_field(1.5)[box])
        pressure[box] += amplitude * fluence * canvas.compute_coverage(depth_mm, sample_log_uniform(rng, 0.05, 0.4))
    return Phantom(pressure)


PHANTOM_GENERATORS: dict[str, Callable[[PhantomCanvas], Phantom]] = {
    "discs": generate_discs,
    "vessels": generate_vessels,
    "mouse": generate_mouse,
}
