"""Reads a user's spectrum: a CSV table with a column of wavelengths in nm and a column of extinction."""

import re
import unicodedata
from pathlib import Path

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.core.parsing.delimited_text import (
    DELIMITERS,
    IGNORED_LINE_PATTERN,
    is_number,
    parse_numbers,
    split_cells,
)
from tomoscope.pat.spectra import Spectrum

MAX_BYTES, MAX_LINES = 4 * 2**20, 50_000
_DELIMITER_SAMPLE_LINES = 200
_WAVELENGTH_RANGE_NM = (100, 20_000)
_MAX_NEGATIVE_FRACTION = 0.1  # of the peak; a spectrometer's baseline may be slightly below zero
_COLUMN_PATTERNS = {
    "wavelength": re.compile(r"^\W*(wave|lambda|\u03bb|wl\b|nm\b)", re.IGNORECASE),
    "extinction": re.compile(r"extinct|absor|\babs\b|epsilon|\u03b5", re.IGNORECASE),
}


def read_spectrum(path: Path) -> Spectrum:
    """Return the spectrum in `path`, named after the file's stem. The header is optional, and rows have any order."""
    lines = _read_lines(path)
    # A comma is tried last, because it is also a decimal separator.
    delimiters = sorted(DELIMITERS, key=lambda delimiter: (delimiter is None, delimiter == ","))
    sample_lines = list(lines.values())[:_DELIMITER_SAMPLE_LINES]
    delimiter = max(
        delimiters, key=lambda candidate: sum(_is_data_row(split_cells(line, candidate)) for line in sample_lines)
    )
    rows = {line_number: split_cells(line, delimiter) for line_number, line in lines.items()}
    data_line_numbers = [line_number for line_number, row in rows.items() if _is_data_row(row)]
    if len(data_line_numbers) < 2:
        raise InputError(f"{path} is not a spectrum, which is UTF-8 text with rows of wavelength in nm and extinction.")

    leading_rows = [row for line_number, row in rows.items() if line_number < data_line_numbers[0]]
    column_indices = _find_columns(path, leading_rows, rows[data_line_numbers[0]])
    # Text may precede and follow the table. A row with a wavelength, or between two such rows, belongs to it.
    line_numbers = [
        line_number
        for line_number, row in rows.items()
        if len(row) > 1 and is_number(_get_cell(row, column_indices[0]))
    ]
    line_numbers = [line_number for line_number in rows if line_numbers[0] <= line_number <= line_numbers[-1]]
    column_count = max(len(row) for row in (*leading_rows[-1:], rows[data_line_numbers[0]]))
    if overlong_line_numbers := [line_number for line_number in line_numbers if any(rows[line_number][column_count:])]:
        line_number = overlong_line_numbers[0]
        raise InputError(
            f"{path}, line {line_number}: there are {len(rows[line_number])} values for {column_count} columns."
        )
    cells = [_get_cell(rows[line_number], index) for line_number in line_numbers for index in column_indices]
    column_names = list(_COLUMN_PATTERNS)
    table = parse_numbers(
        cells, lambda index: f"{path}, line {line_numbers[index // 2]}: the {column_names[index % 2]}"
    )
    wavelengths_nm, extinction = _sort_and_validate_table(path, table.reshape(-1, 2)).T
    return Spectrum(name=path.stem, wavelengths_nm=wavelengths_nm.tolist(), extinction=extinction.tolist())


def _read_lines(path: Path) -> dict[int, str]:
    """Return the lines that are neither blank nor comments, by line number."""
    try:
        if not path.is_file():
            raise InputError(f"There is no spectrum file at {path}.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB for a spectrum.")
        lines = unicodedata.normalize("NFKC", path.read_text("utf-8-sig", "replace")).split("\n")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {str(error.strerror).lower()}.") from None
    if len(lines) > MAX_LINES + 1:
        raise InputError(f"{path} is longer than the limit of {MAX_LINES:,} lines for a spectrum.")
    return {number: line for number, line in enumerate(lines, 1) if not IGNORED_LINE_PATTERN.match(line)}


def _get_cell(row: list[str], index: int) -> str:
    return row[index] if index < len(row) else ""


def _is_data_row(row: list[str]) -> bool:
    return sum(map(is_number, row)) >= 2


def _find_columns(path: Path, leading_rows: list[list[str]], first_row: list[str]) -> list[int]:
    """Return the indices of the wavelength and the extinction: from the header, or else the two numeric columns."""
    numeric_indices = [index for index, cell in enumerate(first_row) if is_number(cell)]
    indices = numeric_indices
    for header in reversed(leading_rows):
        wavelength_indices, extinction_indices = (
            [index for index in numeric_indices if pattern.search(_get_cell(header, index))]
            for pattern in _COLUMN_PATTERNS.values()
        )
        if len(wavelength_indices) == 1:
            other_indices = [index for index in extinction_indices or numeric_indices if index != wavelength_indices[0]]
            indices = wavelength_indices + other_indices
            break
    if len(indices) != 2:
        raise InputError(
            f"{path} has {len(numeric_indices)} columns of numbers: keep two, or name one wavelength_nm and one "
            "extinction."
        )
    return indices


def _sort_and_validate_table(path: Path, table: Array) -> Array:
    """Return the distinct rows of `table`, (rows, 2), in order of wavelength."""
    table = np.unique(table, axis=0)
    wavelengths_nm, extinction = table.T
    min_nm, max_nm = _WAVELENGTH_RANGE_NM
    if wavelengths_nm[0] < min_nm or wavelengths_nm[-1] > max_nm:
        raise InputError(
            f"{path} has wavelengths from {wavelengths_nm[0]:g} to {wavelengths_nm[-1]:g}, where nanometres "
            f"({min_nm} to {max_nm}) are expected in the first column."
        )
    if (repeated_nm := wavelengths_nm[1:][np.diff(wavelengths_nm) == 0]).size:
        raise InputError(f"{path} has two different values at {repeated_nm[0]:g} nm.")
    if extinction.max() <= 0 or extinction.min() < -_MAX_NEGATIVE_FRACTION * extinction.max():
        raise InputError(
            f"{path} has an extinction of {extinction.min():g} at {wavelengths_nm[extinction.argmin()]:g} nm, where "
            "positive values are expected."
        )
    return table
