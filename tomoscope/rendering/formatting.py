"""Numbers, units, durations and dates as text."""

import math
from collections.abc import Sequence
from datetime import datetime

_BYTE_UNITS = ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"))


def format_number(value: float | None, digits: int = 3) -> str:
    """Format `value` to `digits` significant figures, or as an integer if that has more. None and NaN give a dash."""
    if value is None or math.isnan(value):
        return "–"
    if value == 0:
        return "0"
    if 10 ** (digits - 1) <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:#.{digits}g}".rstrip(".")


def format_interval(interval: tuple[float, float] | None, digits: int = 3) -> str:
    """Format `interval` as, for example, "12.1 to 18.4". None gives a dash."""
    return "–" if interval is None else " to ".join(format_number(limit, digits) for limit in interval)


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each row, with left-aligned columns."""
    single_line_rows = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*single_line_rows, strict=True)]
    return [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in single_line_rows
    ]


def format_count(count: int, noun: str) -> str:
    """Format `count` with a pluralised `noun`, such as "1 frame" or "1,200 frames"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_unit(unit: str) -> str:
    """Return `unit` with superscript exponents."""
    return unit.replace("^2", "²").replace("^3", "³")


def format_duration(seconds: float, *, whole_seconds: bool = False) -> str:
    """Format `seconds` as "2.5 s" or "3 min 20 s". Values below 10 have one decimal, unless `whole_seconds` is set."""
    if seconds < 9.95 and not whole_seconds:
        return f"{seconds:.1f} s"
    minutes, remaining_seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {remaining_seconds} s" if minutes else f"{remaining_seconds} s"


def format_byte_size(byte_count: float) -> str:
    """Format `byte_count` in decimal units, from kB to TB."""
    scale, unit = next(((scale, unit) for scale, unit in _BYTE_UNITS if byte_count >= scale), (1e3, "kB"))
    return f"{format_number(byte_count / scale)} {unit}"


def format_timestamp(timestamp: datetime) -> str:
    """Format `timestamp` in the local time zone, to the minute."""
    return timestamp.astimezone().strftime("%Y-%m-%d %H:%M %Z")
