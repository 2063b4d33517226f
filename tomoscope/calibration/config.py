"""The calibration phantoms and limits: the shipped YAML files, overridden by the user's."""

from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from tomoscope.core.errors import InputError
from tomoscope.core.fmt_simulation import SimulatedTarget
from tomoscope.core.paths.bundled import get_bundled_directory
from tomoscope.core.paths.home import get_home_directory
from tomoscope.core.record import Record, read_yaml
from tomoscope.core.sample import Sample

_MIN_POINT_VARIANCE_MM2 = 1.0


class CalibrationPhantoms(Record):
    block: Sample
    bore: SimulatedTarget
    standard: SimulatedTarget
    rod: Sample
    points_mm: tuple[tuple[float, float], ...] = Field(min_length=5, max_length=100)

    @model_validator(mode="after")
    def _validate_point_spread(self) -> Self:
        smallest_variance_mm2 = np.linalg.eigvalsh(np.cov(np.transpose(self.points_mm)))[0]
        if smallest_variance_mm2 < _MIN_POINT_VARIANCE_MM2:
            raise ValueError("points_mm must spread over a few millimetres in both x and y")
        return self


class CalibrationLimits(Record):
    residuals: dict[str, PositiveFloat]
    fmt: dict[str, tuple[float, float]]
    pat: dict[str, tuple[float, float]]

    @model_validator(mode="after")
    def _validate_limit_order(self) -> Self:
        for name, (lower_limit, upper_limit) in (*self.fmt.items(), *self.pat.items()):
            if lower_limit > upper_limit:
                raise ValueError(
                    f"the limits of {name} should read [lowest, highest], not [{lower_limit:g}, {upper_limit:g}]"
                )
        return self


def load_phantoms() -> CalibrationPhantoms:
    return CalibrationPhantoms.parse(*_merge_config_files("phantoms.yaml", None))


def load_limits(override_path: Path | None = None) -> CalibrationLimits:
    return CalibrationLimits.parse(*_merge_config_files("limits.yaml", override_path))


def _merge_config_files(file_name: str, override_path: Path | None) -> tuple[dict[str, Any], str]:
    """Merge the shipped file, the user's and `override_path`. Return the fields and the last path that was read."""
    paths = [
        path
        for path in (get_bundled_directory("calibration") / file_name, get_home_directory() / "calibration" / file_name)
        if path.exists()
    ]
    if override_path:
        paths.append(override_path)
    fields = read_yaml(paths[0])
    for path in paths[1:]:
        for section, value in read_yaml(path).items():
            if isinstance(value, dict) and isinstance(defaults := fields.get(section), dict):
                if unknown_keys := sorted(value.keys() - defaults.keys()):
                    raise InputError(
                        f"{path}: {section} has no {unknown_keys[0]!r}; choose from {', '.join(defaults)}."
                    )
                value = defaults | value
            fields[section] = value
    return fields, str(paths[-1])
