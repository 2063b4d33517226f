"""Doses and time points, which users enter as text with a unit."""

import re
import unicodedata

_NUMBER = r"(?P<number>\d+(?:\.\d*)?(?:e[-+]?\d{1,2})?|\.\d+)"
_PREFIX_FACTORS = {"f": 1e-15, "p": 1e-12, "n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1.0}
_DOSE_PATTERN = re.compile(rf"{_NUMBER}(?P<prefix>[fpnum]?)(?P<unit>mol|g)(?:/(?P<per>k?g))?")
_MOLAR_MASSES_G_PER_MOL = {"icg": 774.96}
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "wk", "week", "weeks"), 604800),
}
_TIMEPOINT_PATTERNS = (re.compile(rf"{_NUMBER}(?P<unit>[a-z]+)"), re.compile(rf"(?P<unit>[a-z]+){_NUMBER}"))


def normalise_label(text: str) -> str:
    """Return a key under which "Cy 5.5" equals "cy5.5", and "2 µmol" equals "2umol"."""
    folded_text = unicodedata.normalize("NFKC", text).casefold().replace("\N{GREEK SMALL LETTER MU}", "u")
    return re.sub(r"[\s_]|(?<=[a-z])(?<!\de)-", "", folded_text)


def is_dose(text: str) -> bool:
    """Return whether `text` is an amount or a mass, optionally per body weight: "2 nmol" or "0.5 mg/kg"."""
    return _DOSE_PATTERN.fullmatch(normalise_label(text)) is not None


def parse_dose_pmol(text: str, weight_g: float | None = None, probe: str = "") -> float | None:
    """Convert a dose to picomoles. Return None if that needs a weight or a molar mass that is not known."""
    if not (match := _DOSE_PATTERN.fullmatch(normalise_label(text))):
        return None
    amount = float(match["number"]) * _PREFIX_FACTORS[match["prefix"]]
    if match["unit"] == "g":
        if (molar_mass := _MOLAR_MASSES_G_PER_MOL.get(normalise_label(probe))) is None:
            return None
        amount /= molar_mass
    if match["per"]:
        if weight_g is None:
            return None
        amount *= weight_g / (1000 if match["per"] == "kg" else 1)
    return amount * 1e12


def parse_timepoint_s(label: str) -> float | None:
    """Return the seconds since injection for a `label` such as "30 min", "24h" or "day 3", or else None."""
    if re.search(r"-\s*\d", label):  # "day -1" precedes the injection
        return None
    for pattern in _TIMEPOINT_PATTERNS:
        if (match := pattern.fullmatch(normalise_label(label))) and match["unit"] in _SECONDS_PER_UNIT:
            return float(match["number"]) * _SECONDS_PER_UNIT[match["unit"]]
    return None
