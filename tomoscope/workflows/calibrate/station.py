"""An open session and its operator, through which calibration routines and QC acquire their frames."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from tomoscope.acquisition.fmt.rig import FmtRig
from tomoscope.calibration.config import load_phantoms
from tomoscope.core.arrays import Array
from tomoscope.core.channels import SILHOUETTE
from tomoscope.core.fmt_simulation import SimulatedTarget
from tomoscope.core.instrument.calibration import apply_geometry_calibration
from tomoscope.core.instrument.geometry import CameraGeometry
from tomoscope.core.instrument.profile import FmtProfile, PatProfile
from tomoscope.core.protocol import FmtProtocol, compute_uniform_angles_deg
from tomoscope.core.sample import Sample
from tomoscope.fmt.forward.body import Body
from tomoscope.fmt.forward.body_factory import build_body, select_dye
from tomoscope.fmt.readings import Readings
from tomoscope.reconstruction.fmt.readings import CameraExposure, extract_surface_readings
from tomoscope.storage.calibrations import load_current_calibration
from tomoscope.workflows.live import Session, Shot

_DARK_FRAME_COUNT = 3


class Operator(Protocol):
    """The person or program that loads the phantoms."""

    def ask(self, sentence: str) -> None:
        """Return when the instruction has been carried out, or raise to abort. The light is off meanwhile."""

    def progress(self, fraction: float, text: str, /) -> None:
        """Receive the completed fraction of the current step."""


class Station:
    def __init__(self, session: Session, operator: Operator) -> None:
        self.session, self.operator = session, operator
        self.phantoms = load_phantoms()
        self.calibration = load_current_calibration(session.profile, session.rig.identities)

    @contextmanager
    def stage_sample(self, instruction: str, sample: Sample | None, **simulation_changes: Any) -> Iterator[None]:
        """Ask the operator to load `sample`. On a simulated rig, it replaces the current one within the context."""
        self.operator.ask(instruction)
        self.session.rig.raise_if_stopped()
        with self.session.load_sample_temporarily(sample, **simulation_changes):
            yield


class PatStation(Station):
    def __init__(self, session: Session, operator: Operator) -> None:
        super().__init__(session, operator)
        assert isinstance(session.profile, PatProfile)
        self.profile: PatProfile = session.profile


class FmtStation(Station):
    def __init__(self, session: Session, operator: Operator) -> None:
        super().__init__(session, operator)
        assert isinstance(session.rig, FmtRig)
        self.rig: FmtRig = session.rig
        self.profile: FmtProfile = session.rig.profile
        self.geometry: CameraGeometry = apply_geometry_calibration(self.profile.geometry, self.calibration)

    @contextmanager
    def load_phantom(
        self, instruction: str, sample: Sample | None, *tubes: SimulatedTarget, dye: str | None = None
    ) -> Iterator[None]:
        """Stage a phantom whose only dye is in `tubes`, and wait for the camera to cool.

        Without one of the profile's dyes as `dye`, simulated tubes fluoresce equally in every channel.
        """
        target_settings = (
            {"targets": "none", "dyes": {dye: {"targets": tubes}}} if dye else {"targets": tubes, "dyes": {}}
        )
        static_dye_settings = {"dose": None, "uptake_s": None, "half_life_s": None}
        with self.stage_sample(
            instruction, sample, **target_settings, **static_dye_settings, background_per_mm=0, optics_error=0
        ):
            self.rig.wait_until_cool(lambda text: self.operator.progress(0, text))
            yield

    def acquire_frames(self, shot: Shot, frame_count: int) -> Array:
        """Return (frames, rows, columns) in counts."""
        return np.stack([frame.data for frame in self.session.take([shot] * frame_count)])

    def acquire_dark(self, shot: Shot) -> Array:
        """Return the mean dark frame for the exposure and gain of `shot`."""
        frames = self.acquire_frames(replace(shot, dark=True, angle_deg=None), _DARK_FRAME_COUNT)
        return np.asarray(frames.mean(0, dtype=np.float32))

    def acquire_silhouettes(self, angles_deg: Sequence[float]) -> list[Array]:
        """Return a dark-subtracted, back-lit image for each angle."""
        shot = self.session.meter_exposure(Shot(SILHOUETTE, angle_deg=angles_deg[0]))
        dark, images = self.acquire_dark(shot), []
        for index, angle_deg in enumerate(angles_deg):
            self.operator.progress(index / len(angles_deg), "Taking back-lit images")
            images.append(self.acquire_frames(replace(shot, angle_deg=angle_deg), 1)[0] - dark)
        return images

    def acquire_views(self, shots: Sequence[Shot], angles_deg: Sequence[float]) -> list[list[CameraExposure]]:
        """Return, for each angle, the frame of each of `shots` with its dark frame."""
        darks, views = [self.acquire_dark(shot) for shot in shots], []
        for index, angle_deg in enumerate(angles_deg):
            self.operator.progress(index / len(angles_deg), f"Taking frames at {angle_deg:g}°")
            frames = self.session.take([replace(shot, angle_deg=angle_deg) for shot in shots])
            views.append(
                [CameraExposure(frame.data, dark, frame.record) for frame, dark in zip(frames, darks, strict=True)]
            )
        return views

    def build_block(self, dye: str | None = None) -> Body:
        """Return the block phantom, with its optics in the channel of `dye`."""
        return build_body(select_dye(self.phantoms.block, dye))

    def acquire_readings(
        self, projection_count: int, dye: str | None = None, *, subtract_bleed: bool = True
    ) -> Readings:
        """Scan the block phantom with automatic exposure, in the channel of `dye` or else the default channel."""
        self.operator.progress(0, "Choosing the exposure")
        protocol = self.session.auto_exposure(FmtProtocol(projections=projection_count, dyes=(dye,) if dye else ()))
        shots = [Shot(channel, **dict(exposure), dye=dye) for channel, exposure in protocol.exposures.items()]
        calibration = self.calibration and self.calibration.select_dye(dye)
        if calibration and not subtract_bleed:
            calibration = calibration.copy_with(bleed=None)
        views = self.acquire_views(shots, compute_uniform_angles_deg(projection_count))
        return extract_surface_readings(views, self.build_block(dye), self.geometry, calibration)


def create_station(session: Session, operator: Operator) -> FmtStation | PatStation:
    return FmtStation(session, operator) if session.profile.modality == "fmt" else PatStation(session, operator)
