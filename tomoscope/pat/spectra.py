"""Absorption spectra of chromophores. `quantitative.tables` cites the sources of the built-in ones."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Self

import numpy as np
from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.record import Record
from tomoscope.pat.quantitative import tables

BUILT_IN_NAMES = ("HbO2", "Hb", "ICG", "water", "lipid", "melanin")
BLOOD_HAEMOGLOBIN_MOL_L = 150 / 64_500  # 150 g/L
# Converts a decadic molar extinction in 1/cm per mol/L to the absorption in 1/mm at the concentration of whole blood.
BLOOD_ABSORPTION_PER_EXTINCTION = math.log(10) * BLOOD_HAEMOGLOBIN_MOL_L / 10
REFERENCE_EXTINCTION = 816.0  # of oxyhaemoglobin at 800 nm
_MAX_WAVELENGTH_NM = 1000
_STEP_NM = 2


class Spectrum(Record):
    """A chromophore's decadic molar extinction, in 1/cm per mol/L, at increasing wavelengths."""

    name: str = Field(min_length=1)
    wavelengths_nm: tuple[float, ...] = Field(min_length=2)
    extinction: tuple[float, ...]

    @model_validator(mode="after")
    def _validate_table(self) -> Self:
        if len(self.extinction) != len(self.wavelengths_nm) or np.any(np.diff(self.wavelengths_nm) <= 0):
            raise PydanticCustomError("spectrum", "Give increasing wavelengths_nm, and one extinction for each")
        return self

    def interpolate_extinction(self, wavelengths_nm: Sequence[float]) -> Array:
        """Interpolate linearly. Raise `InputError` for a wavelength outside the table."""
        min_nm, max_nm = self.wavelengths_nm[0], self.wavelengths_nm[-1]
        if outside_nm := [value for value in wavelengths_nm if not min_nm <= value <= max_nm]:
            raise InputError(
                f"The spectrum of {self.name} covers wavelengths from {min_nm:g} to {max_nm:g} nm, "
                f"which excludes {outside_nm[0]:g} nm."
            )
        return np.asarray(np.interp(wavelengths_nm, self.wavelengths_nm, self.extinction))


@cache
def get_built_in_spectrum(name: str) -> Spectrum:
    """Return one of `BUILT_IN_NAMES`.

    Water, lipid and melanin have no molar extinction. The pure substance is given the molarity of haemoglobin in whole
    blood, so that their volume fractions are on the scale of blood's.
    """
    per_absorption = 0.1 / BLOOD_ABSORPTION_PER_EXTINCTION
    table_nm = np.arange(650, _MAX_WAVELENGTH_NM + 1, _STEP_NM)
    extinction = {
        "HbO2": np.array(tables.OXYHAEMOGLOBIN_EXTINCTION),
        "Hb": np.array(tables.DEOXYHAEMOGLOBIN_EXTINCTION),
        "ICG": np.array(tables.ICG_EXTINCTION),
        "water": per_absorption * np.array(tables.WATER_ABSORPTION),
        "lipid": per_absorption * np.array(tables.LIPID_ABSORPTION),
        "melanin": per_absorption * 1.7e12 * table_nm**-3.48,  # S. L. Jacques's power law for a melanosome, in 1/cm
    }[name]
    return Spectrum(name=name, wavelengths_nm=table_nm[-len(extinction) :].tolist(), extinction=extinction.tolist())


def compute_absorption_per_mm(name: str, wavelengths_nm: Sequence[float]) -> Array:
    """Return the absorption of whole blood ("HbO2" or "Hb"), or of pure water, lipid or melanin.

    Beyond the table, the value at its end is used.
    """
    spectrum = get_built_in_spectrum(name)
    extinction = np.interp(wavelengths_nm, spectrum.wavelengths_nm, spectrum.extinction)
    return np.asarray(BLOOD_ABSORPTION_PER_EXTINCTION * extinction)


def interpolate_haemoglobin_spectra(wavelengths_nm: Sequence[float]) -> Array:
    """Interpolate the absorption, (wavelengths, 2), of oxy- and deoxyhaemoglobin, relative to the first at 800 nm."""
    absorption = np.stack([compute_absorption_per_mm(name, wavelengths_nm) for name in ("HbO2", "Hb")], axis=1)
    return np.asarray(absorption / (BLOOD_ABSORPTION_PER_EXTINCTION * REFERENCE_EXTINCTION))
