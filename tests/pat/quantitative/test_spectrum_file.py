import pytest

from tomoscope.core.errors import InputError
from tomoscope.pat.quantitative.spectrum_file import read_spectrum


@pytest.fixture
def read_spectrum_text(tmp_path):
    def write_and_read_spectrum(text):
        path = tmp_path / "IRDye 800.csv"
        path.write_text(text, "utf-8", newline="")
        return read_spectrum(path)

    return write_and_read_spectrum


@pytest.mark.parametrize(
    "text",
    [
        "wavelength_nm,extinction\n700,1200.5\n750,30\n800,0\n",
        "700,1200.5\n750,30\n800,0",
        "\ufeffIn PBS\r\n\r\nWavelength (nm);Abs\r\n800;0\r\n750;30\r\n700;1.200,5\r\n;\r\nExported by UV-1800\r\n",
        "700,0;1200,5\n750,0;30,0\n800,0;0,0\n",
        '"extinction","wavelength"\n"1,200.5",700\n30,750\n0,800\n',
        "# comment\nrow\tnm\textinction\tnote\n1\t700\t1200.5\ta\n2\t750\t30\t\n3\t800\t0\t\n",
        "  700   1.2005e3\n  750   30\n  800   0\n",
    ],
)
def test_table_is_read_in_each_supported_format(read_spectrum_text, text):
    spectrum = read_spectrum_text(text)
    assert (spectrum.name, spectrum.wavelengths_nm) == ("IRDye 800", (700, 750, 800))
    assert spectrum.extinction == (1200.5, 30, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a spectrum"),
        ("700,1\n750,#N/A\n800,2\n", "line 2: the extinction is '#N/A'"),
        ("nm,abs\n650,\n700,1\n800,2\n", "line 2: the extinction is empty"),
        ("700,1\n750,2,5\n800,2\n", "line 2: there are 3 values for 2 columns"),
        ("700;1,200\n800;2,300\n", "may mark decimals or thousands"),
        ("700,1,2\n800,2,3\n", "3 columns of numbers"),
        ("0.7,1\n0.8,2\n", "nanometres"),
        ("700,1\n700,2\n800,2\n", "two different values at 700 nm"),
        ("700,-1\n800,2\n", "extinction of -1 at 700 nm"),
        ("700,1\n" * 50_001, "limit of 50,000 lines"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_table_is_rejected_with_its_cause(read_spectrum_text, text, message):
    with pytest.raises(InputError, match=message):
        read_spectrum_text(text)
