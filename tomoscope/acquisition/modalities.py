"""The table of modalities."""

from typing import Any

from tomoscope.acquisition.fmt.planner import FmtPlanner
from tomoscope.acquisition.pat.planner import PatPlanner
from tomoscope.acquisition.planner import Planner
from tomoscope.core.instrument.profile import Profile
from tomoscope.core.scan import Modality

_PLANNERS: dict[Modality, Planner[Any, Any, Any]] = {"fmt": FmtPlanner(), "pat": PatPlanner()}


def get_planner(profile: Profile) -> Planner[Any, Any, Any]:
    return _PLANNERS[profile.modality]
