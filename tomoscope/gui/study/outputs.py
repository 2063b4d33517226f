"""A study's output files, held in memory so that exports are identical to the displayed files."""

import csv
import io
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PySide6.QtGui import QImage

from tomoscope.storage.files import create_atomically, find_unused_path

_LEADING_COLUMNS = (
    *("roi", "group", "animal", "timepoint", "name", "quantity"),
    *("value", "mean", "sem", "unit", "animals", "time_s"),
)


class CsvTable(NamedTuple):
    columns: list[str]
    rows: list[list[str]]
    is_formatted: bool = False  # whether its numbers are already rounded for display


@dataclass(frozen=True)
class StudyFiles:
    contents: dict[str, bytes]  # by file name
    figures: dict[str, QImage]
    tables: dict[str, CsvTable]
    warnings: CsvTable
    report_name: str

    def write_file(self, name: str, output_path: Path) -> Path:
        with create_atomically(output_path, overwrite=True) as temporary_path:
            temporary_path.write_bytes(self.contents[name])
        return output_path

    def write_directory(self, parent_directory: Path) -> Path:
        """Write every file into a new directory under `parent_directory`, and return the report's path."""
        output_directory = find_unused_path(parent_directory, "report", "")
        with create_atomically(output_directory) as temporary_directory:
            temporary_directory.mkdir()
            for name, content in self.contents.items():
                (temporary_directory / name).write_bytes(content)
        return output_directory / self.report_name


def _parse_table(content: bytes) -> CsvTable:
    """Parse a CSV file, with `_LEADING_COLUMNS` first and without the columns that are empty in every row."""
    columns, *rows = csv.reader(io.StringIO(content.decode(), newline=""))
    indices = [index for index in range(len(columns)) if any(row[index] for row in rows)]
    indices.sort(key=lambda index: (*_LEADING_COLUMNS, columns[index]).index(columns[index]))
    return CsvTable([columns[index] for index in indices], [[row[index] for index in indices] for row in rows])


def analyse_study(directory: Path, **options: Any) -> StudyFiles:
    """Call `run_study` with `options`, in a temporary directory. It blocks, so call it on a worker thread."""
    from tomoscope.workflows.study.report import format_comparisons, run_study  # imports matplotlib

    with tempfile.TemporaryDirectory() as temporary_directory:
        output = run_study(directory, Path(temporary_directory, "report"), **options)
        contents = {path.name: path.read_bytes() for path in output.directory.iterdir()}
    warnings = [[name, f"Left out: {cause}"] for name, cause in output.study.left_out]
    warnings += [list(flag) for flag in output.study.flags]
    tables = {path.name: _parse_table(contents[path.name]) for path in output.tables.values()}
    comparison_columns, *comparison_rows = format_comparisons(output.comparisons)
    tables[output.tables["comparisons"].name] = CsvTable(comparison_columns, comparison_rows, is_formatted=True)
    return StudyFiles(
        contents,
        {path.name: QImage.fromData(contents[path.name]) for path in output.figures},
        tables,
        CsvTable(["scan", "warning"], warnings),
        output.report.name,
    )
