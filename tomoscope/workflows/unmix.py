"""Chromophore concentrations and oxygen saturation from a multispectral PAT scan."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from tomoscope.analysis.unmixing import (
    HAEMOGLOBIN_NAMES,
    SpectrumSource,
    build_mixing_matrix,
    load_spectra,
    serialise_spectra,
)
from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.notes import Note
from tomoscope.core.record import Record
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.pat.spectra import Spectrum
from tomoscope.reconstruction import check_options, count_input_frames, serialize_request

if TYPE_CHECKING:
    from tomoscope.reconstruction.pat.options import PatOptions


class _CorrectionOptions(Record):
    correct_fluence: bool
    water_path_mm: float | None = Field(ge=0, le=200)


def unmix(
    scan: Scan,
    wavelengths_nm: Sequence[float] | None = None,
    spectra: Sequence[SpectrumSource] | None = None,
    *,
    correct_fluence: bool = True,
    water_path_mm: float | None = None,
    **options: Any,
) -> dict[str, Result]:
    """Return an image for each of `spectra`, and HbT and sO2 if they include HbO2 and Hb.

    `wavelengths_nm` defaults to all of the scan's. `spectra` holds built-in names and CSV files, and defaults to the
    protocol's, or else HbO2 and Hb. `water_path_mm` is the distance that the light travels in the bath, and is fitted
    by default. `options` are those of `reconstruct`. docs/unmixing.md describes the model.
    """
    from tomoscope.reconstruction.pat.options import PatOptions
    from tomoscope.reconstruction.pat.stacks import reconstruct_slices

    if not isinstance(scan, Scan):
        raise InputError("unmix takes an opened scan: call tomoscope.open_scan on the path first.")
    requested_nm = scan.header.wavelengths_nm if wavelengths_nm is None or not len(wavelengths_nm) else wavelengths_nm
    if scan.header.modality != "pat" or len(requested_nm) < 2:
        raise InputError("Unmixing needs a PAT scan with two or more wavelengths.")
    validated_options = check_options("pat", **options | {"wavelength_nm": None})
    assert isinstance(validated_options, PatOptions)
    unmixer = _SliceUnmixer(
        scan,
        list(dict.fromkeys(map(float, requested_nm))),
        load_spectra(spectra or getattr(scan.header.protocol, "spectra", None)),
        _CorrectionOptions(correct_fluence=correct_fluence, water_path_mm=water_path_mm),
    )
    input_frame_count = count_input_frames(scan, validated_options.frame)  # counted first, because a live scan grows
    request = serialize_request(validated_options)
    return {
        name: replace(result, request=request, input_frame_count=input_frame_count)
        for name, result in reconstruct_slices(scan, validated_options, unmixer.unmix_slice).items()
    }


def derive_unmixing_options(template: Result) -> dict[str, Any]:
    """Return the arguments of `unmix`, beyond those of `reconstruct`, that reproduce the settings of `template`.

    The water path is constant for an instrument, so the value fitted for `template` is reused.
    """
    return {
        "wavelengths_nm": template.options.get("unmixed_from_nm"),
        "spectra": template.options.get("spectra"),
        # An unmixed image that lacks this option was stored without a correction.
        "correct_fluence": template.options.get("correct_fluence", template.component is None),
        "water_path_mm": template.options.get("water_path_mm"),
    }


class _SliceUnmixer:
    """Unmixes the slices of one time point. The first water path that is fitted is used for all later slices."""

    def __init__(
        self, scan: Scan, wavelengths_nm: list[float], spectra: Sequence[Spectrum], correction: _CorrectionOptions
    ) -> None:
        self._scan = scan
        self._wavelengths_nm = wavelengths_nm
        self._names = [spectrum.name for spectrum in spectra]
        self._serialised_spectra = serialise_spectra(spectra)
        self._mixing_matrix = build_mixing_matrix(wavelengths_nm, spectra)
        self._unmixing_matrix = np.linalg.pinv(self._mixing_matrix).astype(np.float32)
        self._should_correct = correction.correct_fluence
        self._water_path_mm = correction.water_path_mm

    def unmix_slice(self, options: PatOptions) -> dict[str, Result]:
        from tomoscope.pat.quantitative.saturation import (
            compute_water_path_sensitivity,
            estimate_saturation_in_body,
            estimate_saturation_in_water,
        )
        from tomoscope.reconstruction.pat import reconstruct_measurements
        from tomoscope.reconstruction.pat.fluence_correction import estimate_correction
        from tomoscope.reconstruction.pat.measurements import load_spectral_measurements

        measurements = load_spectral_measurements(self._scan, options, self._wavelengths_nm)
        results = [
            reconstruct_measurements(wavelength_measurements, options) for wavelength_measurements in measurements
        ]
        images, grid = np.stack([result.image for result in results]), measurements[0].grid
        correction = body = None
        if self._should_correct:
            correction = estimate_correction(
                self._scan, options, measurements[0], self._wavelengths_nm, self._mixing_matrix, self._water_path_mm
            )
        if correction:
            images, fluence, body = correction.correct_images(images, grid)
            self._water_path_mm = correction.fit.water_path_mm
            if "water" not in self._names:
                images -= correction.fit.water_signal.astype(np.float32)[:, None, None] * body

        template = self._build_template(results, body)
        concentrations = dict(zip(self._names, np.tensordot(self._unmixing_matrix, images, 1), strict=True))
        components = {name: _build_component_result(template, name, image) for name, image in concentrations.items()}
        if not concentrations.keys() >= set(HAEMOGLOBIN_NAMES):
            return components

        haemoglobin = np.stack([concentrations[name] for name in HAEMOGLOBIN_NAMES])
        if correction and body is not None:
            rows = self._unmixing_matrix[list(map(self._names.index, HAEMOGLOBIN_NAMES))]
            saturation = estimate_saturation_in_body(
                haemoglobin,
                fluence,
                body,
                grid.spacing_mm,
                np.tensordot(rows, correction.section.images, 1),
                correction.section.water,
                correction.grid.spacing_mm,
                correction.fit.water_path_deviation_mm * compute_water_path_sensitivity(rows, self._wavelengths_nm),
            )
        else:
            saturation = estimate_saturation_in_water(haemoglobin)
        components["HbT"] = _build_component_result(template, "HbT", haemoglobin.sum(axis=0))
        components["sO2"] = replace(
            _build_component_result(template, "sO2", saturation.image),
            quantity="oxygen_saturation",
            unit="fraction",
            uncertainty=saturation.deviation,
            measured=saturation.measured,
        )
        return components

    def _build_template(self, results: Sequence[Result], body: Array | None) -> Result:
        """Return a template with the common fields of one slice's images. `body` is None if uncorrected."""
        unmixing_options = {
            "wavelength_nm": None,
            "unmixed_from_nm": self._wavelengths_nm,
            "spectra": self._serialised_spectra,
            "correct_fluence": self._should_correct,
            "fluence_corrected": body is not None,
            "water_path_mm": self._water_path_mm,
        }
        return replace(
            results[0],
            quantity="concentration",
            options=results[0].options | unmixing_options,
            notes=(
                *dict.fromkeys(note for result in results for note in result.notes),
                self._describe_correction(body is not None),
            ),
            body=body,
            compute_residual=lambda: None,
            compute_classical=lambda: None,
        )

    def _describe_correction(self, is_corrected: bool) -> Note:
        text = f"Unmixed from {', '.join(f'{wavelength_nm:g}' for wavelength_nm in self._wavelengths_nm)} nm"
        if is_corrected:
            return Note(f"{text}, corrected for the fluence in the body and for {self._water_path_mm:.0f} mm of water.")
        text += ", with no correction for fluence"
        if not self._should_correct:
            return Note(f"{text}.")
        # A known water path means that a body is expected, as in another slice or time point of the scan.
        is_unexpected = self._water_path_mm is not None
        return Note(f"{text}, because no body was found.", "method_substituted" if is_unexpected else "general")


def _build_component_result(template: Result, name: str, image: Array) -> Result:
    return replace(template, image=image, component=name, options=template.options | {"unmixed": name})
