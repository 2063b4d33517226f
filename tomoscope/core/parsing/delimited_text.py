"""Cells and numbers of a CSV table, for any delimiter, decimal separator and digit grouping."""

import csv
import re
from collections.abc import Callable, Sequence

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError

DELIMITERS = (",", ";", "\t", "|", None)  # None is any whitespace
# A blank line or a comment. A spreadsheet error such as #REF! is not a comment.
IGNORED_LINE_PATTERN = re.compile(r'[\s,;|"\x1a]*$|\s*#(?![A-Z/0]+[!?]|N/A)')
_NUMBER_TEMPLATE = r"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{0} ']\d{{3}})+|\d+)(?:[{1}]\d*)?|[{1}]\d+)(?:[eE][+-]?\d+)?"
_NUMBER_PATTERNS = {  # by decimal separator
    ".": re.compile(_NUMBER_TEMPLATE.format(",", ".")),
    ",": re.compile(_NUMBER_TEMPLATE.format(".", ",")),
}
_TO_ASCII = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})


def split_cells(line: str, delimiter: str | None) -> list[str]:
    """Split `line` into cells without quotes or padding. Typographic signs and spaces become ASCII."""
    line = line.translate(_TO_ASCII)
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if delimiter else line.split()
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal separator."""
    return any(pattern.fullmatch(cell) for pattern in _NUMBER_PATTERNS.values())


def parse_numbers(cells: Sequence[str], locate_cell: Callable[[int], str]) -> Array:
    """Parse numbers with decimal commas or digit grouping. Exactly one decimal separator must fit them all.

    `locate_cell` names the file, line and column of an index in `cells`, for error messages.
    """

    def build_cell_error(cell_index: int, problem: str) -> InputError:
        value = repr(cells[cell_index][:40]) if cells[cell_index] else "empty"
        return InputError(f"{locate_cell(cell_index)} is {value}, {problem}.")

    invalid_cells = {
        separator: [index for index, cell in enumerate(cells) if not pattern.fullmatch(cell)]
        for separator, pattern in _NUMBER_PATTERNS.items()
    }
    separator = min(invalid_cells, key=lambda candidate: len(invalid_cells[candidate]))
    if invalid_cells[separator]:
        raise build_cell_error(invalid_cells[separator][0], f"where a number such as 12{separator}5 is expected")
    is_ambiguous = not any(invalid_cells.values())
    if is_ambiguous and (comma_cells := [index for index, cell in enumerate(cells) if "," in cell]):
        problem = "whose comma may mark decimals or thousands; save the numbers with decimal points"
        raise build_cell_error(comma_cells[0], problem)
    to_float_literal = str.maketrans({**dict.fromkeys(".,' "), separator: "."})
    values = np.array([float(cell.translate(to_float_literal)) for cell in cells])
    if not np.isfinite(values).all():
        raise build_cell_error(int(np.argmin(np.isfinite(values))), "which is too large")
    return values
