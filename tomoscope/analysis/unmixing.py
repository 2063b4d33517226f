"""The spectra that a user selects for unmixing, and whether a set of wavelengths can separate them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.paths.home import expand_user_path
from tomoscope.pat.quantitative.spectrum_file import read_spectrum
from tomoscope.pat.spectra import BUILT_IN_NAMES, REFERENCE_EXTINCTION, Spectrum, get_built_in_spectrum

# A built-in name, a CSV file, or a table as `serialise_spectra` returns it.
type SpectrumSource = str | os.PathLike[str] | Spectrum | Mapping[str, Any]

HAEMOGLOBIN_NAMES = ("HbO2", "Hb")
DERIVED_NAMES = ("HbT", "sO2")
_MAX_CONDITION_NUMBER = 100  # of the spectra, each scaled to unit norm
_MIN_PEAK_FRACTION = 0.005  # a chromophore that absorbs less than this at every wavelength is not measured


def load_spectra(sources: Sequence[SpectrumSource] | None) -> tuple[Spectrum, ...]:
    """Resolve built-in names, in any letter case, and read files. The default is HbO2 and Hb."""
    if isinstance(sources, str | os.PathLike):
        raise InputError(f"spectra is a list, such as ['HbO2', 'Hb', {os.fspath(sources)!r}].")
    spectra = tuple(map(_load_spectrum, sources or HAEMOGLOBIN_NAMES))
    names = [spectrum.name.casefold() for spectrum in spectra]
    for spectrum, name in zip(spectra, names, strict=True):
        if names.count(name) > 1:
            raise InputError(f"Two of the spectra are named {spectrum.name}: each image needs its own name.")
        if name in map(str.casefold, DERIVED_NAMES):
            raise InputError(f"{spectrum.name} is computed from HbO2 and Hb, so no spectrum can have that name.")
    return spectra


def _load_spectrum(source: SpectrumSource) -> Spectrum:
    match source:
        case Spectrum():
            return source
        case Mapping():
            return Spectrum.parse(source, "spectra")
        case str() if names := [name for name in BUILT_IN_NAMES if name.casefold() == source.casefold()]:
            return get_built_in_spectrum(names[0])
        case str() | os.PathLike() if (path := expand_user_path(os.fspath(source))).exists():
            return read_spectrum(path)
    raise InputError(f"The spectrum {source} is neither a CSV file nor one of {', '.join(BUILT_IN_NAMES)}.")


def serialise_spectra(spectra: Sequence[Spectrum]) -> list[str | dict[str, Any]]:
    """Return JSON values that `load_spectra` accepts: a built-in spectrum's name, or any other's table."""
    return [
        spectrum.name
        if spectrum.name in BUILT_IN_NAMES and spectrum == get_built_in_spectrum(spectrum.name)
        else spectrum.model_dump(mode="json")
        for spectrum in spectra
    ]


def list_image_names(spectra: Sequence[SpectrumSource] | None) -> list[str]:
    """Return the names of the images that unmixing gives, in order: each spectrum's, and then HbT and sO2."""
    names = [spectrum.name for spectrum in load_spectra(spectra)]
    return [*names, *(DERIVED_NAMES if set(HAEMOGLOBIN_NAMES) <= set(names) else ())]


def check_wavelengths(wavelengths_nm: Sequence[float], spectra: Sequence[SpectrumSource] | None = None) -> None:
    """Raise `InputError` unless `spectra` can be loaded, and images at `wavelengths_nm` can separate them."""
    build_mixing_matrix(wavelengths_nm, load_spectra(spectra))


def build_mixing_matrix(wavelengths_nm: Sequence[float], spectra: Sequence[Spectrum]) -> Array:
    """Return the extinction, (wavelengths, spectra), relative to that of HbO2 at 800 nm. It is well conditioned."""
    names = ", ".join(spectrum.name for spectrum in spectra)
    min_count, distinct_count = max(len(spectra), 2), len(set(wavelengths_nm))
    if distinct_count < min_count:
        raise InputError(f"Unmixing {names} needs {min_count} or more different wavelengths, not {distinct_count}.")
    values_text = ", ".join(f"{wavelength_nm:g}" for wavelength_nm in wavelengths_nm)
    matrix = np.stack([spectrum.interpolate_extinction(wavelengths_nm) for spectrum in spectra], axis=1)
    for spectrum, column in zip(spectra, matrix.T, strict=True):
        table_nm, extinction = np.array([spectrum.wavelengths_nm, spectrum.extinction])
        is_near_infrared = table_nm >= min(650, *wavelengths_nm)
        if column.max() <= _MIN_PEAK_FRACTION * (peak := extinction[is_near_infrared].max()):
            raise InputError(
                f"{spectrum.name} hardly absorbs at the wavelengths {values_text} nm: add one near "
                f"{table_nm[extinction == peak][-1]:g} nm."
            )
    if (condition_number := np.linalg.cond(matrix / np.linalg.norm(matrix, axis=0))) > _MAX_CONDITION_NUMBER:
        raise InputError(
            f"The wavelengths {values_text} nm cannot separate {names} (condition number {condition_number:.3g}, limit "
            f"{_MAX_CONDITION_NUMBER}): add wavelengths where the spectra differ, such as either side of 800 nm."
        )
    return np.asarray(matrix / REFERENCE_EXTINCTION)
