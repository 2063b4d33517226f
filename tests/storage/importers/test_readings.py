import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tomoscope import InputError, open_scan
from tomoscope.core.scan import READINGS_COLUMNS

HEADER = ",".join(READINGS_COLUMNS)
VALID_CSV = f"{HEADER}\n15,0,7.5,-2.605,14.772,1.5,1411.9,0.84414\n15,0,7.5,-2.605,14.772,3.5,970.5,1.2e-05\n"
TABLE = [[15, 0, 7.5, -2.605, 14.772, 1.5, 1411.9, 0.84414], [15, 0, 7.5, -2.605, 14.772, 3.5, 970.5, 1.2e-05]]
LINES = VALID_CSV.splitlines()
WITH_DECIMAL_COMMAS = VALID_CSV.replace(",", ";").replace(".", ",")


def round_trip_table(directory, text):
    (directory / "readings.csv").write_bytes(text.encode())
    return open_scan(directory / "readings.csv").read("readings", 0)


CSV_VARIANTS = {
    "clean": VALID_CSV,
    "windows": "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
    "old mac": VALID_CSV.replace("\n", "\r"),
    "tabs": VALID_CSV.replace(",", "\t"),
    "spaces": VALID_CSV.replace(",", "   "),
    "decimal commas": WITH_DECIMAL_COMMAS,
    "grouped thousands": WITH_DECIMAL_COMMAS.replace("1411", "1.411"),
    "quoted thousands": VALID_CSV.replace("1411.9", '"1,411.9"'),
    "title and blank rows": "Mouse 7, day 2\n\n" + VALID_CSV.replace("\n", "\n,,,\n"),
    "numpy's header": f"# {VALID_CSV}",
    "hand-written header": VALID_CSV.replace("source_x_mm", " Source X (mm)").replace("-2", "\u22122"),
    "other order": "\n".join(",".join(line.split(",")[::-1]) for line in LINES),
    "more columns": "\n".join(f"{n or ''},{line},remark," for n, line in enumerate(LINES)),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_table(tmp_path, variant):
    assert round_trip_table(tmp_path, CSV_VARIANTS[variant]).tolist() == TABLE


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (HEADER, "no readings"),
        (VALID_CSV.replace("source_z_mm", "source_z_cm"), "column named source_z_mm"),
        (VALID_CSV.replace("970.5", ""), "line 3: excitation is empty"),
        (VALID_CSV.replace("970.5", "nan"), "line 3: excitation is 'nan'"),
        (VALID_CSV.replace("970.5", "1e999"), "too large"),
        (VALID_CSV.replace("970.5", "970,5"), "line 3: there are 9 values for 8 columns"),
        (VALID_CSV.replace("1411.9", "#N/A"), "line 2: excitation is '#N/A'"),
        (VALID_CSV.replace("\n15,", "\n#REF!,", 1), "line 2: source_x_mm is '#REF!'"),
        (VALID_CSV[:-9], "line 3: there are 7 values"),
        (WITH_DECIMAL_COMMAS.replace("970,5", "970.5"), "line 3: excitation is '970.5'"),
        (HEADER.replace(",", ";") + "\n15;0;7;-15;0;7;1,411;2", "decimals or thousands"),
        (HEADER + "\n0.015,0,0.007,-0.015,0,0.007,900,1", "span 0.03 mm"),
        (HEADER + "\n1.5,0,0.7,-1.5,0,0.7,900,1", "unit is millimetres"),
        (HEADER + "\n15000,0,7000,-15000,0,7000,900,1", "unit is millimetres"),
        (VALID_CSV + LINES[1], "lines 2 and 4"),
        pytest.param(VALID_CSV + "1\n" * 500_000, "longer than the limit", id="too long"),
    ],
)
def test_invalid_table_raises_input_error(tmp_path, text, cause):
    with pytest.raises(InputError) as error_info:
        round_trip_table(tmp_path, text)
    assert cause in str(error_info.value)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    index=st.integers(0, len(VALID_CSV)),
    deleted_count=st.integers(0, 9),
    inserted_text=st.text(',;."\n\t\0 e-1#\u0663', max_size=4),
)
def test_corrupted_table_raises_only_input_error(tmp_path_factory, index, deleted_count, inserted_text):
    with contextlib.suppress(InputError):
        table = round_trip_table(
            tmp_path_factory.getbasetemp(), VALID_CSV[:index] + inserted_text + VALID_CSV[index + deleted_count :]
        )
        assert table.shape[1] == 8
        assert np.isfinite(table).all()
