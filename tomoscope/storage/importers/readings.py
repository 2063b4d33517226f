"""Opens readings tables: CSV files with one row for each source and detector pair."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.channels import READINGS
from tomoscope.core.errors import InputError
from tomoscope.core.parsing.delimited_text import DELIMITERS, IGNORED_LINE_PATTERN, parse_numbers, split_cells
from tomoscope.core.scan import READINGS_COLUMNS, FrameRecord, ScanHeader
from tomoscope.storage.importers.foreign_scan import ForeignChannel, ForeignScan

MAX_BYTES, MAX_LINES = 64 * 2**20, 500_000
_MAX_TITLE_LINES, _MAX_HEADER_LENGTH = 200, 5000
_MIN_EXTENT_MM, _MAX_EXTENT_MM = 4.5, 400  # samples are 5 to 80 mm wide and up to 300 mm tall


class _TableHeader(NamedTuple):
    line_number: int  # counted from 1
    delimiter: str | None
    names: list[str]

    @property
    def missing_names(self) -> list[str]:
        return [name for name in READINGS_COLUMNS if name not in self.names]

    @property
    def column_indices(self) -> list[int]:
        return [self.names.index(name) for name in READINGS_COLUMNS]


def open_readings(path: Path) -> ForeignScan:
    table = read_table(path)
    header = ScanHeader(modality="fmt", undated=True, instrument=path.name, unit="arbitrary")
    return ForeignScan(path, header, {READINGS: ForeignChannel(1, lambda _: FrameRecord(), lambda _: table)})


def read_table(path: Path) -> Array:
    """Return (rows, 8) values in the order of READINGS_COLUMNS, for any column order, delimiter and decimal mark."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB for a readings table.")
    # Only the column names and the numbers are parsed, and they are ASCII in every code page.
    lines = path.read_text("utf-8-sig", "replace").split("\n", MAX_LINES + 1)
    if len(lines) > MAX_LINES + 1:
        raise InputError(f"{path} is longer than the limit of {MAX_LINES:,} lines for a readings table.")
    header = _find_header(path, lines)
    numbered_lines = enumerate(lines[header.line_number :], header.line_number + 1)
    data_lines = {line_number: line for line_number, line in numbered_lines if not IGNORED_LINE_PATTERN.match(line)}
    if not data_lines:
        raise InputError(f"{path} has column names but no readings.")
    try:
        table = np.loadtxt(list(data_lines.values()), delimiter=header.delimiter, comments=None, ndmin=2)
        is_plain = table.shape[1] == len(header.names) and np.isfinite(table).all()
    except ValueError:
        is_plain = False
    table = table[:, header.column_indices] if is_plain else _parse_localised_numbers(path, data_lines, header)
    _check_unique_pairs(path, table, list(data_lines))
    _check_position_unit(path, table)
    return table


def _normalise_column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def _find_header(path: Path, lines: list[str]) -> _TableHeader:
    """Return the first line and delimiter that yield the most required column names."""
    candidates = (
        _TableHeader(line_number, delimiter, [_normalise_column_name(cell) for cell in split_cells(line, delimiter)])
        for line_number, line in enumerate(lines[:_MAX_TITLE_LINES], 1)
        if len(line) <= _MAX_HEADER_LENGTH
        for delimiter in DELIMITERS
    )
    header = _TableHeader(0, None, [])
    for candidate in candidates:
        if len(candidate.missing_names) < len(header.missing_names):
            header = candidate
        if not header.missing_names:
            break
    if not header.names:
        raise InputError(
            f"{path} is not a scan, an IPASC file or a readings table, which is UTF-8 text with the columns "
            f"{', '.join(READINGS_COLUMNS)}."
        )
    location = f"{path}, line {header.line_number}"
    if header.missing_names:
        raise InputError(f"{location}: a readings table needs a column named {', '.join(header.missing_names)}.")
    if duplicates := [name for name in READINGS_COLUMNS if header.names.count(name) > 1]:
        raise InputError(f"{location}: there are two columns named {duplicates[0]}.")
    return header


def _parse_localised_numbers(path: Path, data_lines: dict[int, str], header: _TableHeader) -> Array:
    """Parse numbers with quotes, decimal commas or digit grouping. Exactly one decimal separator must fit them all."""
    column_indices = header.column_indices
    column_count = max(index for index, name in enumerate(header.names) if name) + 1
    cells: list[str] = []
    for line_number, line in data_lines.items():
        row = split_cells(line, header.delimiter)
        if len(row) <= max(column_indices) or any(row[column_count:]):
            raise InputError(f"{path}, line {line_number}: there are {len(row)} values for {column_count} columns.")
        cells += (row[index] for index in column_indices)

    def locate_cell(cell_index: int) -> str:
        row_index, column_index = divmod(cell_index, len(column_indices))
        return f"{path}, line {list(data_lines)[row_index]}: {READINGS_COLUMNS[column_index]}"

    return parse_numbers(cells, locate_cell).reshape(-1, len(column_indices))


def _check_unique_pairs(path: Path, table: Array, line_numbers: list[int]) -> None:
    order = np.lexsort(table[:, :6].T)
    sorted_pairs = table[order, :6]
    duplicate_rows = np.flatnonzero((sorted_pairs[1:] == sorted_pairs[:-1]).all(axis=1))
    if len(duplicate_rows):
        first_line, second_line = (line_numbers[order[duplicate_rows[0] + offset]] for offset in (0, 1))
        raise InputError(
            f"{path}, lines {first_line} and {second_line}: one source and detector pair has two rows; keep one."
        )


def _check_position_unit(path: Path, table: Array) -> None:
    extent_mm = np.ptp(table[:, :6].reshape(-1, 3), axis=0).max()
    if not _MIN_EXTENT_MM <= extent_mm <= _MAX_EXTENT_MM:
        raise InputError(
            f"The positions in {path} span {extent_mm:.3g} mm, outside {_MIN_EXTENT_MM} to {_MAX_EXTENT_MM} mm: "
            "check that their unit is millimetres."
        )
