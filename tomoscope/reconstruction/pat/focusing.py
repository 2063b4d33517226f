"""Resolves the sound speeds and the back-projected signal from the options, the metadata and the data."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from tomoscope.core.instrument.geometry import Signal
from tomoscope.core.notes import Note
from tomoscope.core.scan import Scan
from tomoscope.pat.classical import autofocus
from tomoscope.pat.projector import PixelGrid, SoundSpeedEllipse
from tomoscope.pat.view import ArrayView
from tomoscope.reconstruction.pat.options import PatOptions, Speed
from tomoscope.reconstruction.pat.preprocessing import Preprocessor
from tomoscope.reconstruction.pat.pulses import find_reference_slice, read_averaged_pulses
from tomoscope.reconstruction.pat.sound_speed import get_assumed_speed, get_recorded_speed

# How far the focused speed must be from the nominal one to replace it.
_RECORDED_SPEED_TOLERANCE_M_S = 14.0
_ASSUMED_SPEED_TOLERANCE_M_S = 5.0
_BATH_SPEED_TOLERANCE_M_S = 30.0  # with a second speed in the body, the best single speed is not the bath's
_ESTIMATION_PIXEL_COUNT = 512


@dataclass(frozen=True)
class _TwoSpeedModel:
    bath_error_m_s: float  # the bath's speed minus the nominal one
    body: SoundSpeedEllipse  # in the reference slice


@dataclass(frozen=True)
class _ScanEstimates:
    """Estimates from the first time point. They apply to the whole scan, so that its images are comparable."""

    speed_error_m_s: float  # the focused speed minus the nominal one; 0 if the data show no error
    signal: Signal | None  # None unless it was needed
    two_speed_model: _TwoSpeedModel | None = None  # None unless it focuses better than one speed


_ESTIMATE_CACHE: WeakKeyDictionary[Scan, dict[tuple[object, ...], _ScanEstimates]] = WeakKeyDictionary()


def resolve_focus(
    scan: Scan, preprocessor: Preprocessor, options: PatOptions, view: ArrayView, grid: PixelGrid
) -> tuple[ArrayView, Signal, list[Note]]:
    """Return `view`, which has the nominal speed, converted to the resolved signal and with the final speeds."""
    notes = []
    signal = options.signal or preprocessor.geometry.signal
    estimates = _ScanEstimates(0.0, None)
    if signal is None or options.sound_speed_m_s is None:
        estimates = _get_estimates(scan, preprocessor, options, needs_signal=signal is None)
    if signal is None:
        signal = estimates.signal or "direct"
        notes.append(
            Note(f"The scan does not specify the signal to back-project; '{signal}' was inferred from its data.")
        )
    view = replace(view, signals=view.signals.convert_signal(signal))
    is_recorded = get_recorded_speed(scan, options.frame) is not None
    outline_grid = _build_estimation_grid(preprocessor, options)
    if estimates.two_speed_model is not None:
        view, speed_notes = _apply_two_speeds(view, outline_grid, options, estimates.two_speed_model, is_recorded)
    else:
        view, speed_notes = _resolve_speeds(view, grid, outline_grid, options, estimates, is_recorded)
    return view, signal, [*notes, *speed_notes]


def get_nominal_speed(scan: Scan, preprocessor: Preprocessor, options: PatOptions, frame: int) -> float:
    """Return the requested speed, or else the recorded one, or else the assumed one, in m/s."""
    if isinstance(options.sound_speed_m_s, float):
        return options.sound_speed_m_s
    return get_recorded_speed(scan, frame) or get_assumed_speed(preprocessor.layout.is_linear)


def _build_estimation_grid(preprocessor: Preprocessor, options: PatOptions) -> PixelGrid:
    """The field is at least the default one, so that a magnified image gets the same estimates as the whole sample."""
    default_field_mm, _ = preprocessor.resolve_field(None)
    field_mm, centre_mm = preprocessor.resolve_field(max(options.field_mm or 0, default_field_mm))
    return PixelGrid(_ESTIMATION_PIXEL_COUNT, field_mm / _ESTIMATION_PIXEL_COUNT, centre_mm)


def _get_estimates(scan: Scan, preprocessor: Preprocessor, options: PatOptions, needs_signal: bool) -> _ScanEstimates:
    """Estimate the speeds and the signal once for each opened scan, from the first time point's reference slice."""
    nominal_m_s = get_nominal_speed(scan, preprocessor, options, 0)
    grid = _build_estimation_grid(preprocessor, options)
    selected_count = len(preprocessor.selected_elements)
    is_autofocus = options.sound_speed_m_s == "auto"
    has_default_speeds = options.sound_speed_m_s is None and options.body_sound_speed_m_s is None
    ring = preprocessor.calibration
    instrument = (preprocessor.geometry, ring and (ring.delays_us, ring.gains), preprocessor.impulse_response)
    frames = find_reference_slice(scan, 0)
    key = (
        *instrument,
        frames,
        selected_count,
        preprocessor.band_mhz,
        grid,
        nominal_m_s,
        is_autofocus,
        has_default_speeds,
    )
    cache = _ESTIMATE_CACHE.setdefault(scan, {})
    estimates = cache.get(key)
    if estimates is None or (needs_signal and estimates.signal is None):
        (pulse,) = read_averaged_pulses(scan, frames, [0], options.gating)
        view, _ = preprocessor.build_view(pulse.traces, grid, nominal_m_s)
        estimate_speed = autofocus.find_speed if is_autofocus else autofocus.verify_speed
        focused_m_s = estimate_speed(view, grid)
        view = replace(view, speed_m_s=focused_m_s or nominal_m_s)
        signal = autofocus.find_signal(view, grid) if needs_signal else None
        two_speed_model = _fit_two_speed_model(view, grid, nominal_m_s) if focused_m_s and has_default_speeds else None
        estimates = cache[key] = _ScanEstimates(view.speed_m_s - nominal_m_s, signal, two_speed_model)
    return estimates


def _fit_two_speed_model(focused_view: ArrayView, grid: PixelGrid, nominal_m_s: float) -> _TwoSpeedModel | None:
    from tomoscope.pat.classical import outline

    if speeds_m_s := outline.detect_two_speeds(focused_view, grid, nominal_m_s):
        bath_m_s, body_m_s = speeds_m_s
        if body := outline.find_outline(replace(focused_view, speed_m_s=bath_m_s), grid, body_m_s):
            return _TwoSpeedModel(bath_m_s - nominal_m_s, body)
    return None


def _apply_two_speeds(
    view: ArrayView, outline_grid: PixelGrid, options: PatOptions, model: _TwoSpeedModel, is_recorded: bool
) -> tuple[ArrayView, list[Note]]:
    """Return `view` with the speeds of `model`, and notes. A slice at a requested height gets its own outline."""
    from tomoscope.pat.classical import outline

    nominal_m_s, body = view.speed_m_s, model.body
    if model.bath_error_m_s:
        view = replace(view, speed_m_s=round(nominal_m_s + model.bath_error_m_s, 1))
    body_m_s = view.speed_m_s / (1 + body.excess_slowness)
    if options.height_mm is not None:
        body = outline.find_outline(view, outline_grid, body_m_s) or body
    text = f"Two sound speeds focus better than one: {view.speed_m_s:.0f} m/s in the bath, and"
    notes = [Note(f"{text} {_describe_body(body, round(body_m_s))}.")]
    if is_recorded and abs(model.bath_error_m_s) >= _RECORDED_SPEED_TOLERANCE_M_S:
        notes.append(_describe_correction(nominal_m_s, view.speed_m_s))
    return replace(view, body=body), notes


def _describe_body(body: SoundSpeedEllipse, body_m_s: float) -> str:
    size = " x ".join(f"{2 * semi_axis_mm:.1f}" for semi_axis_mm in body.semi_axes_mm)
    return f"{body_m_s:g} m/s inside an outline of {size} mm"


def _describe_correction(recorded_m_s: float, focused_m_s: float) -> Note:
    text = f"The data contradict the scan's sound speed of {recorded_m_s:.1f} m/s, so the focused"
    return Note(f"{text} {focused_m_s:g} m/s is used.", "setting_corrected")


def _resolve_speeds(
    view: ArrayView,
    grid: PixelGrid,
    outline_grid: PixelGrid,
    options: PatOptions,
    estimates: _ScanEstimates,
    is_recorded: bool,
) -> tuple[ArrayView, list[Note]]:
    """Return `view` with its final sound speeds, and notes on their source."""
    nominal_m_s, body_speed = view.speed_m_s, options.body_sound_speed_m_s
    tolerance_m_s = _RECORDED_SPEED_TOLERANCE_M_S if is_recorded else _ASSUMED_SPEED_TOLERANCE_M_S
    if body_speed is not None:
        tolerance_m_s = _BATH_SPEED_TOLERANCE_M_S

    focused_m_s = None
    if options.sound_speed_m_s == "auto":
        focused_m_s = autofocus.find_speed(view, grid)
    elif options.sound_speed_m_s is None and abs(estimates.speed_error_m_s) >= tolerance_m_s:
        focused_m_s = round(nominal_m_s + estimates.speed_error_m_s, 1)
    view = replace(view, speed_m_s=focused_m_s or nominal_m_s)

    notes = []
    if body_speed is not None:
        view, body_note = _add_body(view, outline_grid, body_speed, is_bath_known=focused_m_s is None)
        notes.append(body_note)
    if focused_m_s and options.sound_speed_m_s is None and is_recorded:
        notes.append(_describe_correction(nominal_m_s, view.speed_m_s))
    elif focused_m_s:
        notes.append(Note(f"Focusing found a sound speed of {view.speed_m_s:g} m/s."))
    elif options.sound_speed_m_s == "auto":
        notes.append(Note(f"No sound speed gave a clear focus, so {nominal_m_s:g} m/s is kept."))
    elif options.sound_speed_m_s is None and not is_recorded:
        notes.append(Note(f"The scan gives no sound speed, so {nominal_m_s:g} m/s is assumed."))
    return view, notes


def _add_body(view: ArrayView, grid: PixelGrid, body_speed: Speed, is_bath_known: bool) -> tuple[ArrayView, Note]:
    """Fit the sample's outline, and any unknown speed, for the two-speed model."""
    from tomoscope.pat.classical import outline

    body_m_s = None if body_speed == "auto" else body_speed
    if speeds_m_s := outline.find_two_speeds(view, grid, body_m_s, is_bath_known):
        bath_m_s, body_m_s = speeds_m_s
        bath_view = replace(view, speed_m_s=bath_m_s)
        if body := outline.find_outline(bath_view, grid, body_m_s):
            return replace(bath_view, body=body), Note(f"Sound travels at {_describe_body(body, body_m_s)}.")
    return view, Note("No outline was found, so one sound speed is used throughout.")
