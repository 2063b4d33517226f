import pytest

from tomoscope.core.parsing.quantities import parse_dose_pmol, parse_timepoint_s


@pytest.mark.parametrize(
    ("text", "expected_pmol"),
    [
        *(("2 nmol", 2000), ("42pmol", 42), ("1e-3 µmol", 1000), ("100 nmol/kg", 2000), ("0.77496 mg/kg", 20000)),
        *(("2", None), ("-2 nmol", None), ("2 nmol a tube", None), ("", None)),
    ],
)
def test_dose_is_converted_to_picomoles(text, expected_pmol):
    assert parse_dose_pmol(text, 20, "ICG") == pytest.approx(expected_pmol)


def test_dose_needs_its_weight_and_molar_mass():
    assert parse_dose_pmol("100 nmol/kg", None, "ICG") is None
    assert parse_dose_pmol("1 mg", 20, "unknown dye") is None


@pytest.mark.parametrize(
    ("label", "expected_s"),
    [("30 min", 1800), ("1.5h", 5400), ("Day 3", 259200), ("day -1", None), ("terminal", None), ("24", None)],
)
def test_timepoint_label_is_converted_to_seconds(label, expected_s):
    assert parse_timepoint_s(label) == expected_s
