"""From one slice's images at several wavelengths to images of absorption, if they show a body in water."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.scan import Scan
from tomoscope.pat.projector import PixelGrid
from tomoscope.pat.quantitative.fluence import FluenceFit, fit_fluence
from tomoscope.pat.quantitative.section import Section, find_section
from tomoscope.reconstruction.pat.measurements import PatMeasurements, load_spectral_measurements
from tomoscope.reconstruction.pat.options import PatOptions

_MODEL_PIXEL_COUNT = 160
_MODEL_FIELD_RANGE = (0.8, 1.3)  # in radii of the array
_MAX_CYCLES_PER_PIXEL = 1 / 3
_MAX_RESTORED_BAND_FRACTION = 1 / 69  # the default band's lower edge is 1/70 of its upper one
_MAX_RESTORED_MHZ = 0.1


@dataclass(frozen=True)
class FluenceCorrection:
    """The model of one slice, on a separate grid that covers the body, independently of the images' field."""

    grid: PixelGrid
    section: Section
    fit: FluenceFit
    low_frequencies: Array  # (wavelengths, y, x): the filtered-out low band, minus the background

    def correct_images(self, images: Array, grid: PixelGrid) -> tuple[Array, Array, Array]:
        """Return `images`, (wavelengths, y, x) on `grid`, over the fluence; the mean fluence; and the body's mask.

        The images are zero outside the body.
        """
        body = self.grid.resample_image(self.section.body.astype(np.float32), grid) > 0.5
        # The logarithm keeps the interpolated fluence positive.
        fluence = np.exp(self.grid.resample_image(np.log(self.fit.fluence), grid))
        restored_images = images + self.grid.resample_image(self.low_frequencies, grid)
        return restored_images / fluence * body, fluence.mean(axis=0), body


def estimate_correction(
    scan: Scan,
    options: PatOptions,
    measurements: PatMeasurements,
    wavelengths_nm: Sequence[float],
    mixing_matrix: Array,
    water_path_mm: float | None,
) -> FluenceCorrection | None:
    """Model the slice of which `measurements` is one wavelength. Return None unless it shows a body in a ring or arc.

    `water_path_mm` is fitted if it is None, about the distance from the elements to the body.
    """
    view, resolved_options = measurements.view, measurements.resolved_options
    if view.array.circle is None:
        return None
    radius_mm = view.array.circle[1]
    field_mm = float(np.clip(1.25 * measurements.grid.field_mm, *np.multiply(_MODEL_FIELD_RANGE, radius_mm)))
    grid = PixelGrid(_MODEL_PIXEL_COUNT, field_mm / _MODEL_PIXEL_COUNT, measurements.grid.centre_mm)
    lower_mhz, upper_mhz = resolved_options["band_mhz"]
    wide_options = options.copy_with(
        band_mhz=(0, min(upper_mhz, _MAX_CYCLES_PER_PIXEL * view.speed_m_s / 1e3 / grid.spacing_mm)),
        sound_speed_m_s=view.speed_m_s,
        body_sound_speed_m_s=None,
        signal=resolved_options["signal"],
    )
    wide_measurements = load_spectral_measurements(scan, wide_options, wavelengths_nm)
    wide_views = [replace(measurement.view, body=view.body) for measurement in wide_measurements]
    wide_images = np.stack([wide_view.back_project_interpolated(grid) for wide_view in wide_views])
    section = find_section(wide_images, grid.spacing_mm)
    if section is None:
        return None

    low_frequencies = np.zeros_like(wide_images)
    # A lower edge above the default one was requested explicitly, so those frequencies are not restored.
    if lower_mhz <= max(_MAX_RESTORED_MHZ, _MAX_RESTORED_BAND_FRACTION * upper_mhz):
        for index, wide_view in enumerate(wide_views):
            filtered_view = replace(wide_view, signals=wide_view.signals.apply_band_pass((lower_mhz, upper_mhz)))
            low_frequencies[index] = section.images[index] - filtered_view.back_project_interpolated(grid)
    body_radius_mm = np.sqrt(section.body.sum() / np.pi) * grid.spacing_mm
    fit = fit_fluence(
        section.images,
        section.body,
        grid.spacing_mm,
        wavelengths_nm,
        mixing_matrix,
        radius_mm - body_radius_mm if water_path_mm is None else water_path_mm,
        is_water_path_known=water_path_mm is not None,
    )
    return FluenceCorrection(grid, section, fit, low_frequencies)
