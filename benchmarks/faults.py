"""Injects each fault at each step of a scan, and checks how the scan ends.

    python benchmarks/faults.py [--sample 300 | --all] [--rig NAME]

A scan must either complete, or fail with a message that names the device. In both cases it must end in time with the
light off, be readable, and hold only correct frames; a failed scan must resume to completion. Times are on the
simulator's clock.
"""

import argparse
import logging
import os
import random
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

from tomoscope.core.channels import SINOGRAM
from tomoscope.core.errors import ScanError
from tomoscope.core.instrument.profile import FmtProfile, PatProfile, Profile, load_profile
from tomoscope.core.instrument.simulation import FAULTS, REPLY_FAULTS, Fault
from tomoscope.drivers.clock import VirtualClock
from tomoscope.simulator.base import Simulator
from tomoscope.simulator.factory import create_simulator
from tomoscope.simulator.fmt import scene as fmt_scene
from tomoscope.simulator.pat import scene as pat_scene
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.live import Session

MAX_EXTRA_DURATION_S = 30.0  # of a failed scan over a fault-free one: a few timeouts
MAX_EXTRA_EMISSION_S = 6.0  # of the longest emission over a fault-free scan's: the ring's timeout plus 1 s
SIGNAL_TOLERANCE = 0.05
FAULTY_DEVICES = {
    "obis+smc100": ("laser", "stage", "wheel", "camera"),
    "cobolt+zaber": ("laser", "stage"),
    "ring": ("laser", "ring"),
    "heights+dyes": ("Cy5 laser", "linear_stage", "wheel"),
    "slices+repeats": ("laser", "ring", "linear_stage"),
}

type Signals = dict[tuple[str, int], float]  # by channel and frame index


def cache_scenes(scene_type: type) -> Callable[..., object]:
    """Return a constructor that reuses each scene and its rendered images. Its arguments need not be hashable."""
    scenes = {}

    def get_scene(*arguments: object) -> object:
        if (key := repr(arguments)) not in scenes:
            scenes[key] = scene_type(*arguments)
        return scenes[key]

    return get_scene


CACHED_SCENES = {"fmt": cache_scenes(fmt_scene.FmtScene), "pat": cache_scenes(pat_scene.PatScene)}


@cache
def build_profiles() -> dict[str, Profile]:
    """Return small profiles that together use every serial driver and every scan axis."""
    fmt_profile: FmtProfile = load_profile("sim-fmt")
    pat_profile: PatProfile = load_profile("sim-pat")
    fmt_profile = fmt_profile.copy_with(
        camera=fmt_profile.camera.copy_with(binning=8, cooling_timeout_s=20),
        geometry=fmt_profile.geometry.copy_with(pixel_mm=0.64, axis_column=31.5, base_row=43.2),
        power_mw=0.2,
        protocol={"projections": 2, "darks": 1},
    )
    pat_profile = pat_profile.copy_with(
        geometry=pat_profile.geometry.copy_with(positions_mm=pat_profile.geometry.positions_mm[::32]),
        simulation={"phantom": "discs", "uptake": 0},
        protocol={"schedule": [{"frames": 4}, {"frames": 2, "interval_s": 1}]},
    )
    linear_stage = {"port": "any", "limits_mm": (0, 20), "speed_mm_s": 20}
    second_filters = {"excitation": fmt_profile.filters.excitation, "fluorescence": {"slot": 6, "transmission": 0.9}}
    return {
        "obis+smc100": fmt_profile,
        "cobolt+zaber": fmt_profile.copy_with(
            laser=fmt_profile.laser.copy_with(driver="cobolt"), stage=fmt_profile.stage.copy_with(driver="zaber")
        ),
        "ring": pat_profile,
        "heights+dyes": fmt_profile.copy_with(
            linear_stage={"driver": "smc100", **linear_stage},
            dyes={"ICG": {}, "Cy5": {"laser": {"driver": "obis", "port": "any"}, "filters": second_filters}},
            protocol={  # fixed exposures need no metering frames, which would repeat the steps of the other rigs
                "projections": 1,
                "darks": 1,
                "heights_mm": (6, 9),
                "dyes": ("ICG", "Cy5"),
                "excitation": {"exposure_ms": 10},
                "fluorescence": {"exposure_ms": 150},
            },
        ),
        "slices+repeats": pat_profile.copy_with(
            linear_stage={"driver": "zaber", "microstep_um": 0.1, **linear_stage},
            protocol={"heights_mm": (0, 0.5), "repeats": 2},
        ),
    }


@dataclass
class Trial:
    error_message: str | None
    warnings: tuple[str, ...]
    step_count: int
    duration_s: float
    longest_emission_s: float
    is_light_on: bool
    signals: Signals
    resumed_signals: Signals | None = None


def measure_signals(path: Path) -> Signals:
    """Return each data frame's signal, normalised by its exposure and gain, or by its pulse energy."""
    scan, signals = StoredScan(path), {}
    assert not scan.verify_checksums()
    for channel in scan.header.protocol.channels:
        for index, record in enumerate(scan.records(channel)):
            frame = scan.read(channel, index).astype(float)
            if channel == SINOGRAM:
                signals[channel, index] = frame[..., 400:].std() / record.pulse_energy_mj[0]
            else:
                signals[channel, index] = (frame - np.median(frame[:4])).sum() / record.exposure_ms / record.em_gain
    return signals


def ignore_call(*arguments: object) -> None:
    """Replace a system call that has no effect on the outcome."""


def run_trial(rig_name: str, fault: Fault | None) -> Trial:
    """Run one scan with `fault`, and resume it without the fault if it fails."""
    profile = build_profiles()[rig_name]
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(os, "fsync", ignore_call),  # kills.py tests durability
        patch.object(os, "fdatasync", ignore_call, create=True),
        patch.object(fmt_scene, "FmtScene", CACHED_SCENES["fmt"]),
        patch.object(pat_scene, "PatScene", CACHED_SCENES["pat"]),
        Session(profile, realtime=False) as session,
    ):
        simulator: Simulator = session.simulator
        path = Path(directory) / "scan.zarr"
        switch_times_s = []
        for name in simulator.lights.keys() - {"backlight"}:  # at most one laser is on at a time
            simulator.lights[name].observer = lambda name, on: switch_times_s.append(simulator.clock.now())
        simulator.inject_faults([fault] if fault else [])
        error_message, warnings = None, ()
        try:
            warnings = session.run(profile.protocol, path).warnings
        except ScanError as error:
            error_message = str(error)
        trial = Trial(
            error_message,
            warnings,
            step_count=simulator.faults.step_count,
            duration_s=simulator.clock.now(),
            longest_emission_s=max(np.diff(switch_times_s)[::2], default=0),
            is_light_on=simulator.is_light_on(),
            signals=measure_signals(path) if path.exists() else {},
        )
        simulator.clear_faults()
        if error_message and path.exists():
            with suppress(ScanError):
                session.resume(path)
            trial.resumed_signals = measure_signals(path)
        return trial


@cache
def run_reference_trial(rig_name: str) -> Trial:
    return run_trial(rig_name, None)


@cache
def list_cases() -> list[tuple[str, Fault]]:
    """Return every (rig name, fault). A reply fault is injected both for one reply and permanently."""
    cases = []
    for rig_name, devices in FAULTY_DEVICES.items():
        steps = range(run_reference_trial(rig_name).step_count + 1)
        simulator = create_simulator(build_profiles()[rig_name], VirtualClock())
        for device in devices:
            for kind in FAULTS[device.rpartition(" ")[2]]:
                if not simulator.is_fault_supported(Fault(device=device, kind=kind)):
                    continue  # a control line has no replies and no key
                for times in (None, 1) if kind in (*REPLY_FAULTS, "overflow") else (None,):
                    cases += [(rig_name, Fault(device=device, kind=kind, step=step, times=times)) for step in steps]
    return cases


def find_violations(trial: Trial, reference: Trial, fault: Fault) -> list[str]:
    violations = []
    if trial.is_light_on:
        violations.append("the light is on")
    if trial.longest_emission_s > reference.longest_emission_s + MAX_EXTRA_EMISSION_S:
        violations.append(f"the light stayed on for {trial.longest_emission_s:.1f} s")
    if trial.error_message is not None:
        if not trial.error_message.startswith(f"{fault.device}: "):
            violations.append(f"the message is {trial.error_message!r}")
        if trial.duration_s > reference.duration_s + MAX_EXTRA_DURATION_S:
            violations.append(f"it took {trial.duration_s:.0f} s")
    elif trial.signals.keys() != reference.signals.keys():
        violations.append("it completed with frames missing")
    if not all(warning.startswith(f"{fault.device}: ") or "late" in warning for warning in trial.warnings):
        violations.append(f"the warnings are {trial.warnings}")
    if trial.resumed_signals is not None and trial.resumed_signals.keys() != reference.signals.keys():
        violations.append("it did not resume to completion")
    for key, signal in ((trial.resumed_signals or {}) | trial.signals).items():
        if abs(signal / reference.signals[key] - 1) > SIGNAL_TOLERANCE:
            violations.append(f"frame {key} differs from the reference")
    return violations


def classify_trial(trial: Trial) -> str:
    if trial.error_message:
        return "failed cleanly"
    return "finished with a warning" if trial.warnings else "finished"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sample", type=int, default=300)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--rig", choices=FAULTY_DEVICES)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # a Cobolt announces each start-up
    all_cases = [case for case in list_cases() if options.rig in (None, case[0])]
    selected_cases = (
        all_cases if options.all else random.Random(0).sample(all_cases, min(options.sample, len(all_cases)))
    )
    outcome_counts = Counter()
    failure_count, extra_duration_s, extra_emission_s = 0, 0.0, 0.0
    for rig_name, fault in selected_cases:
        trial, reference = run_trial(rig_name, fault), run_reference_trial(rig_name)
        outcome_counts[classify_trial(trial)] += 1
        if trial.error_message:
            extra_duration_s = max(extra_duration_s, trial.duration_s - reference.duration_s)
        extra_emission_s = max(extra_emission_s, trial.longest_emission_s - reference.longest_emission_s)
        if violations := find_violations(trial, reference, fault):
            failure_count += 1
            case = f"{rig_name} {fault.device}:{fault.kind}@{fault.step} times={fault.times}"
            print(f"WRONG {case}: {'; '.join(violations)}", flush=True)
    print(f"{len(selected_cases)} of {len(all_cases)} cases: {failure_count} wrong")
    print(", ".join(f"{count} {outcome}" for outcome, count in outcome_counts.most_common()))
    print(f"A failed scan ended at most {extra_duration_s:.1f} s later than a fault-free one")
    print(f"The light stayed on at most {extra_emission_s:.1f} s longer than in a fault-free scan")
    raise SystemExit(bool(failure_count))


if __name__ == "__main__":
    main()
