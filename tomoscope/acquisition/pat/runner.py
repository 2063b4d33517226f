"""Runs a PAT scan: one sinogram for each time point, height and repeat."""

from tomoscope.acquisition.pat.rig import PatRig
from tomoscope.acquisition.runner import ScanRunner
from tomoscope.core.protocol import FrameEvent, PatProtocol


class PatRunner(ScanRunner[PatRig, PatProtocol]):
    def prepare_series(self, first_event: FrameEvent) -> None:
        """PAT needs neither dark frames nor metering."""

    def is_injected_at_start(self) -> bool:
        simulation = self.rig.profile.simulation
        return super().is_injected_at_start() and (simulation is None or simulation.injected_at_start)

    def execute_event(self, event: FrameEvent) -> None:
        height_mm = event.position.height_mm
        if self.protocol.frames_per_point > 1:
            self.begin_step(self._describe_event(event))  # Stop and Pause take effect within a time point
        if height_mm is not None:
            self.rig.move_to_height(height_mm)
        previous_dropped_count = self.rig.dropped_count
        self.store_event_frame(self.rig.acquire_frame(self.protocol), event)
        if dropped_count := self.rig.dropped_count - previous_dropped_count:
            self.dropped_count += dropped_count
            self.log_event("dropped", point=event.point, pulses=dropped_count)
            self.add_warning("ring: some pulses were dropped; the scan's events say where.", write_to_log=False)

    def _describe_event(self, event: FrameEvent) -> str:
        protocol, position = self.protocol, event.position
        description_parts = [f"Time point {event.point + 1} of {protocol.frames}"]
        if position.height_mm is not None:
            description_parts.append(f"slice at {position.height_mm:g} mm")
        if position.repeat is not None:
            description_parts.append(f"repeat {position.repeat + 1} of {protocol.repeats}")
        return ", ".join(description_parts)
