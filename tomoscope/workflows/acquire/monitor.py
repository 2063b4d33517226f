"""The live view of a scan, in bounded memory: its newest frames, its newest image and its ROI curves."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from tomoscope.acquisition.status import Frame, Listener, ScanOutcome, ScanProgress
from tomoscope.analysis.rois import Roi, RoiStatistics, compute_roi_statistics
from tomoscope.analysis.unmixing import check_wavelengths, list_image_names
from tomoscope.core.arrays import Array
from tomoscope.core.channels import SILHOUETTE
from tomoscope.core.errors import InputError
from tomoscope.core.protocol import PatProtocol, Protocol
from tomoscope.core.result import Result
from tomoscope.core.sample import Sample
from tomoscope.core.scan import DATA_CHANNELS, FrameRecord, Scan, ScanHeader
from tomoscope.reconstruction import reconstruct
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.acquire.job import ScanJob
from tomoscope.workflows.acquire.planning import build_header, drop_none_values
from tomoscope.workflows.live import Session
from tomoscope.workflows.live_reconstruction import LiveReconstructor
from tomoscope.workflows.rois import DEFAULT_ROIS, get_injection_time_s
from tomoscope.workflows.unmix import unmix

_MAX_CURVE_POINTS = 600
_PREVIEW_PIXELS = 256
_FAST_METHOD = "interpolate"  # for the preview, and for unmixing, which reconstructs every wavelength
# Used until the operator draws an ROI. FMT yield sums over the body, whereas a signed PAT image sums to about zero.
DEFAULT_CURVE_ROIS = {"fmt": DEFAULT_ROIS[:1], "pat": DEFAULT_ROIS[1:]}

type _ImageKey = tuple[str | None, float | None]  # the component and the wavelength


def _get_image_key(result: Result) -> _ImageKey:
    return result.component, result.options.get("wavelength_nm")


def get_default_curve_rois(result: Result) -> Sequence[Roi]:
    """An unmixed image is averaged over all of its values, because a threshold would hide an agent's arrival."""
    return DEFAULT_ROIS[:1] if result.component else DEFAULT_CURVE_ROIS[result.modality]


class CurvePoint(NamedTuple):
    """None is a value that was not measured."""

    time_s: float
    mean: float | None
    total: float | None
    maximum: float | None

    @classmethod
    def from_statistics(cls, time_s: float, statistics: RoiStatistics) -> Self:
        return cls(time_s, statistics.mean, statistics.total, statistics.maximum)


@dataclass
class DecimatedCurve:
    """A time series that is decimated by 2 each time it reaches _MAX_CURVE_POINTS. Its last point is the newest."""

    points: list[CurvePoint] = field(default_factory=list)  # replaced, never mutated, so other threads can read it
    _stride: int = 1
    _added_count: int = 0

    def append_point(self, point: CurvePoint) -> None:
        if self.points and self.points[-1].time_s == point.time_s:
            self.points = [*self.points[:-1], point]
            return
        is_last_on_stride = (self._added_count - 1) % self._stride == 0
        retained = self.points if is_last_on_stride else self.points[:-1]
        if len(retained) >= _MAX_CURVE_POINTS:
            retained = retained[::2]
            self._stride *= 2
        self.points = [*retained, point]
        self._added_count += 1


@dataclass(frozen=True)
class ImageChoice:
    """An image that the live view can show. At most one of `wavelength_nm`, `dye` and `component` is set."""

    title: str
    wavelength_nm: float | None = None
    dye: str | None = None
    component: str | None = None  # an unmixed image, such as "sO2"


class LiveImage(NamedTuple):
    result: Result
    anatomy: Result | None = None  # the PAT image under an unmixed `result`


def list_image_choices(protocol: Protocol) -> list[ImageChoice]:
    """Return the dyes, or the wavelengths followed by the unmixed images that those wavelengths allow."""
    if not isinstance(protocol, PatProtocol):
        return [ImageChoice(dye, dye=dye) for dye in protocol.dyes]
    choices = [ImageChoice(f"{value:g} nm", wavelength_nm=value) for value in protocol.wavelengths_nm]
    with suppress(InputError):
        check_wavelengths(protocol.wavelengths_nm, protocol.spectra)
        choices += [ImageChoice(name, component=name) for name in list_image_names(protocol.spectra)]
    return choices


class ScanMonitor:
    """One thread runs or resumes the scan, and then stores its result. Others may read attributes and pop frames.

    `on_result()` and `on_error(error)` are called on a reconstruction thread.
    """

    def __init__(self, path: Path, on_result: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
        self.path = path
        self.header: ScanHeader | None = None  # set once the scan exists
        self.progress: ScanProgress | None = None
        self.image: LiveImage | None = None
        self.rois: Sequence[Roi] = ()
        self.injected_s: float | None = None
        self.warnings: list[str] = []
        self._on_result = on_result
        self._on_error = on_error
        self._component: str | None = None
        self._water_path_mm: float | None = None  # fitted once, so that it adds no noise to the curves
        self._curves: dict[_ImageKey, dict[Roi, DecimatedCurve]] = {}
        self._frames: dict[tuple[str, int | None, str | None], Frame] = {}
        self._frames_lock = threading.Lock()
        self._slice_reconstructor: LiveReconstructor | None = None  # shows a PAT stack's slices before its first volume
        listener = Listener(
            started=self._handle_start,
            frame=self._handle_frame,
            progress=self._handle_progress,
            event=self._handle_log_entry,
        )
        self._job = ScanJob(path, {}, listener, self._handle_result, on_error)

    @property
    def result(self) -> Result | None:
        """The newest time point's reconstruction, which `store_final_result` stores."""
        return self._job.result

    @property
    def curves(self) -> dict[Roi, DecimatedCurve]:
        """The ROI curves of the shown image, timed from the scan's start. Editing an ROI starts a new curve."""
        return self._curves.get(_get_image_key(self.image.result), {}) if self.image else {}

    def run_scan(self, session: Session, protocol: Protocol, sample: Sample) -> ScanOutcome:
        return self._job.run_scan(session, protocol, sample)

    def resume_scan(self, session: Session) -> ScanOutcome:
        return self._job.resume_scan(session)

    def store_final_result(self) -> None:
        """Wait for the newest time point's image, and store it."""
        if self._slice_reconstructor:
            self._slice_reconstructor.close()
        self._job.store_final_result()

    def update_options(self, **options: Any) -> None:
        """Change options of `tomoscope.reconstruct`, from the newest time point on."""
        self._job.update_options(**options)
        if self._slice_reconstructor and self.result is None:
            self._slice_reconstructor.configure(**options)

    def select_image(self, choice: ImageChoice) -> None:
        """Show `choice`, from the newest time point on. An unmixed image keeps the current wavelength as anatomy."""
        self._component = choice.component
        self.update_options(**drop_none_values(wavelength_nm=choice.wavelength_nm, dye=choice.dye))

    def find_focus_speed_m_s(self) -> float:
        """Return the autofocus sound speed of the shown time point. This blocks, and changes no option."""
        assert self.image is not None
        request = (self.image.anatomy or self.image.result).request
        options = {name: request[name] for name in ("frame", "height_mm", "wavelength_nm") if name in request}
        result = reconstruct(StoredScan(self.path), "ubp", sound_speed_m_s="auto", **options)
        return float(result.options["sound_speed_m_s"])

    def pop_frames(self) -> list[Frame]:
        """Return, oldest first, the newest frame of each channel, projection and dye since the previous call."""
        with self._frames_lock:
            frames, self._frames = self._frames, {}
        return list(frames.values())

    def _handle_start(self, path: Path, header: ScanHeader) -> None:
        """A resumed scan starts with the newest stored camera frames of one height."""
        scan = StoredScan(path)
        protocol = header.protocol
        assert protocol is not None
        self.injected_s = get_injection_time_s(scan)
        if isinstance(protocol, PatProtocol):
            if len(protocol.heights_mm) > 1:
                self._slice_reconstructor = LiveReconstructor(self._handle_slice, self._on_error)
                self._slice_reconstructor.started(path, header)
        else:
            frames_per_height = protocol.projections * (len(protocol.dyes) or 1)
            for channel in protocol.channels:
                records = scan.records(channel)
                for index in range(len(records))[-frames_per_height:]:
                    if records[index].height_mm == scan.records(protocol.channels[0])[-1].height_mm:
                        self._handle_frame(Frame(channel, scan.read(channel, index), records[index]))
        self.header = header

    def _handle_frame(self, frame: Frame) -> None:
        record = frame.record
        if frame.channel in (*DATA_CHANNELS, SILHOUETTE):
            key = frame.channel, record.projection, record.dye
            with self._frames_lock:
                self._frames.pop(key, None)
                self._frames[key] = frame
        protocol = self.header.protocol if self.header else None
        ends_slice = isinstance(protocol, PatProtocol) and (record.repeat or 0) == protocol.repeats - 1
        if self._slice_reconstructor and ends_slice and self.result is None:
            self._slice_reconstructor.point(record.point, height_mm=record.height_mm)

    def _handle_progress(self, progress: ScanProgress) -> None:
        self.progress = progress

    def _handle_log_entry(self, entry: dict[str, Any]) -> None:
        if entry["kind"] == "injected":
            self.injected_s = entry["time_s"]
        if "warning" in entry:
            self.warnings.append(entry["warning"])

    @cached_property
    def stored_scan(self) -> StoredScan:
        return StoredScan(self.path)

    def _unmix_result(self, result: Result) -> dict[str, Result]:
        """Return the unmixed images of the data in `result`, or none unless one of them is selected."""
        if self._component is None:
            return {}
        options = {name: value for name, value in result.request.items() if name != "wavelength_nm"}
        components = unmix(self.stored_scan, water_path_mm=self._water_path_mm, method=_FAST_METHOD, **options)
        self._water_path_mm = components[next(iter(components))].options["water_path_mm"]
        return components

    def _publish_image(self, result: Result, components: Mapping[str, Result]) -> None:
        component = components.get(self._component or "")
        self.image = LiveImage(component, result) if component else LiveImage(result)
        self._on_result()

    def _handle_slice(self, point: int, result: Result) -> None:
        components = self._unmix_result(result)
        if self.result is None:
            self._publish_image(result, components)

    def _handle_result(self, point: int, result: Result) -> None:
        components = self._unmix_result(result)
        self._publish_image(result, components)
        protocol = self.stored_scan.header.protocol
        if protocol is None or protocol.frames == 1:
            return
        first_channel_events = protocol.list_point_events(point)[:: len(protocol.channels)]
        middle_event = first_channel_events[len(first_channel_events) // 2]
        time_s = self.stored_scan.records(middle_event.channel)[middle_event.index].time_s
        for image in (result, *components.values()):  # all of them, so that each has its history when it is selected
            self._extend_curves(image, time_s)

    def _extend_curves(self, result: Result, time_s: float) -> None:
        rois = self.rois or get_default_curve_rois(result)
        key = _get_image_key(result)
        curves = {roi: self._curves.get(key, {}).get(roi) or DecimatedCurve() for roi in rois}
        for roi, statistics in zip(rois, compute_roi_statistics(result, rois), strict=True):
            curves[roi].append_point(CurvePoint.from_statistics(time_s, statistics))
        self._curves[key] = curves


class _SingleFrameScan(Scan):
    """An in-memory scan of one replaceable frame."""

    complete = True

    def __init__(self, header: ScanHeader) -> None:
        self.path = Path("the preview")
        self.header = header
        self.frame: Frame | None = None

    def records(self, channel: str) -> Sequence[FrameRecord]:
        return [self.frame.record] if self.frame and channel == self.frame.channel else []

    def read(self, channel: str, index: int) -> Array:
        assert self.frame is not None
        return self.frame.data


def create_preview_reconstructor(
    session: Session, protocol: PatProtocol, wavelength_index: int = 0
) -> Callable[[Frame], Result]:
    """Return a function that reconstructs a preview sinogram with a fast classical method, to position the animal."""
    # One scan object serves every frame, because the sound speed is checked once for each scan object.
    protocol = protocol.copy_with(heights_mm=(), repeats=1)
    scan = _SingleFrameScan(build_header(session.rig, protocol, session.profile.sample))
    lock = threading.Lock()

    def reconstruct_preview(frame: Frame) -> Result:
        with lock:
            scan.frame = frame
            return reconstruct(
                scan, _FAST_METHOD, pixels=_PREVIEW_PIXELS, wavelength_nm=protocol.wavelengths_nm[wavelength_index]
            )

    return reconstruct_preview
