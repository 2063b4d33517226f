"""The breathing of an anaesthetised mouse: short breaths at a varying rate, with a rest between them."""

import math

_BREATH_FRACTION = 0.35  # of a cycle
_RATE_MODULATION_CYCLES = 0.2  # amplitude of the phase modulation
_MODULATION_PERIOD_CYCLES = 7.3


def compute_breathing_amplitude(time_s: float, period_s: float) -> float:
    """Return the displacement at `time_s`, from 0 at rest to 1 at the peak of a breath."""
    cycles = time_s / period_s
    phase = (cycles + _RATE_MODULATION_CYCLES * math.sin(2 * math.pi * cycles / _MODULATION_PERIOD_CYCLES)) % 1
    return math.sin(math.pi * phase / _BREATH_FRACTION) ** 2 if phase < _BREATH_FRACTION else 0.0
