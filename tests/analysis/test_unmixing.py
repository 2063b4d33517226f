import numpy as np
import pytest

from tomoscope.analysis.unmixing import (
    build_mixing_matrix,
    check_wavelengths,
    list_image_names,
    load_spectra,
    serialise_spectra,
)
from tomoscope.core.errors import InputError
from tomoscope.pat.spectra import compute_absorption_per_mm


def test_mixing_matrix_resolves_the_deoxyhaemoglobin_peak():
    # Prahl's coefficients (oxy, deoxy), over 816 for oxy at 800 nm. A 10 nm table is 4.6% low for deoxy at 756 nm.
    expected = np.array([[290, 1794.28], [562, 1560.48], [1058, 691.32]]) / 816
    np.testing.assert_allclose(build_mixing_matrix((700, 756, 850), load_spectra(None)), expected)


@pytest.mark.parametrize(
    ("name", "wavelength_nm", "expected_per_mm"),
    [("HbO2", 800, 0.437), ("water", 974, 0.048), ("lipid", 930, 0.013), ("melanin", 694, 22)],
)
def test_absorption_matches_published_values(name, wavelength_nm, expected_per_mm):
    assert compute_absorption_per_mm(name, [wavelength_nm])[0] == pytest.approx(expected_per_mm, rel=0.03)


@pytest.mark.parametrize(
    ("wavelengths_nm", "spectra", "message"),
    [
        ((800,), None, "2 or more different wavelengths"),
        ((800, 800), None, "2 or more different wavelengths"),
        ((532, 800), None, "excludes 532 nm"),
        ((900, 901), None, "cannot separate HbO2, Hb"),
        ((700, 850), ["HbO2", "Hb", "ICG"], "3 or more different wavelengths"),
        ((900, 950, 1000), ["HbO2", "Hb", "ICG"], "ICG hardly absorbs .* near 810 nm"),
        ((700, 850), ["Hb", "hb"], "Two of the spectra are named Hb"),
        ((700, 850), ["Hb", "IGC"], "IGC is neither a CSV file nor one of HbO2"),
        ((700, 850), [{"name": "sO2", "wavelengths_nm": [700, 850], "extinction": [1, 2]}], "sO2 is computed"),
        ((700, 850), [{"name": "dye", "wavelengths_nm": [850, 700], "extinction": [1, 2]}], "increasing"),
    ],
)
def test_unsuitable_selection_is_rejected(wavelengths_nm, spectra, message):
    with pytest.raises(InputError, match=message):
        check_wavelengths(wavelengths_nm, spectra)


def test_serialised_spectra_do_not_need_their_files(tmp_path):
    path = tmp_path / "ICG.csv"  # a user's table may have a built-in name
    path.write_text("700,1\n900,5\n")
    spectra = load_spectra(["hbo2", "Hb", path])
    path.unlink()
    serialised_spectra = serialise_spectra(spectra)
    assert serialised_spectra[:2] == ["HbO2", "Hb"]
    assert load_spectra(serialised_spectra) == spectra
    assert list_image_names(serialised_spectra) == ["HbO2", "Hb", "ICG", "HbT", "sO2"]
