"""Run, reconstruct and store: the one implementation behind the command line, the window and scripts."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tomoscope.acquisition.status import Listener, ScanOutcome
from tomoscope.core.protocol import Protocol
from tomoscope.core.result import Result
from tomoscope.core.sample import Sample
from tomoscope.core.scan import ScanHeader
from tomoscope.reconstruction import reconstruct
from tomoscope.storage.results import StoredResult
from tomoscope.storage.store.reader import StoredScan
from tomoscope.workflows.live import Session
from tomoscope.workflows.live_reconstruction import LiveReconstructor, get_frame_option
from tomoscope.workflows.reconstruct import store_result


class ScanJob:
    """Call `run_scan` or `resume_scan`, then `store_final_result`; or `close`, to store no result.

    `options` are those of `tomoscope.reconstruct`, and None disables reconstruction. The method is loaded while the
    first frames are acquired. With `on_result`, the newest time point is also reconstructed during the scan, and
    `on_result(point, result)` and `on_error(error)` are called on the reconstruction thread.
    """

    def __init__(
        self,
        path: Path,
        options: Mapping[str, Any] | None,
        listener: Listener | None = None,
        on_result: Callable[[int, Result], None] | None = None,
        on_error: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        self.path = path
        self.result: Result | None = None  # of the newest time point that was reconstructed
        self.stored_results: tuple[StoredResult, ...] = ()  # one for each dye; the first is that of `result`
        self.reconstruction_s = 0.0  # how long `store_final_result` waited for the result
        self._options = None if options is None else dict(options)
        self._on_result = on_result
        self._newest_point: int | None = None
        self._reconstructor = LiveReconstructor(self._handle_result, on_error, **(options or {}))
        self._client_listener = listener or Listener()
        self._listener = replace(self._client_listener, started=self._handle_start, point=self._handle_point)

    def run_scan(self, session: Session, protocol: Protocol, sample: Sample | None) -> ScanOutcome:
        return session.run(protocol, self.path, sample, self._listener)

    def resume_scan(self, session: Session) -> ScanOutcome:
        return session.resume(self.path, self._listener)

    def update_options(self, **options: Any) -> None:
        """Change reconstruction options, from the newest time point on."""
        self._options = (self._options or {}) | options
        self._reconstructor.configure(**options)

    def store_final_result(self) -> StoredResult | None:
        """Store the result of the newest complete time point, if there is one, and that of every other dye."""
        started_at = time.perf_counter()
        is_live = self._on_result is not None
        self._reconstructor.close(finish=is_live)
        if not is_live and self._options is not None and self._newest_point is not None:
            scan = StoredScan(self.path)
            options: dict[str, Any] = {"frame": get_frame_option(scan, self._newest_point)} | self._options
            self.result = reconstruct(scan, **options)
        if self.result is None:
            return None
        other_results = self._reconstruct_other_dyes(self.result)
        self.reconstruction_s = time.perf_counter() - started_at
        other_stored = [store_result(self.path, result) for result in other_results]
        self.stored_results = (store_result(self.path, self.result), *other_stored)  # the newest is a scan's default
        return self.stored_results[0]

    def _reconstruct_other_dyes(self, result: Result) -> list[Result]:
        scan = StoredScan(self.path)
        result_dye = scan.header.resolve_dye(result.request.get("dye"))
        options: dict[str, Any] = {"frame": get_frame_option(scan, result.frame)} | (self._options or {})
        options.pop("dye", None)
        return [reconstruct(scan, dye=dye, **options) for dye in scan.header.dyes if dye != result_dye]

    def close(self) -> None:
        """End the reconstruction thread. It is idempotent."""
        self._reconstructor.close(finish=False)

    def _handle_start(self, path: Path, header: ScanHeader) -> None:
        if self._options is not None:
            self._reconstructor.started(path, header)
        assert header.protocol is not None
        if complete_point_count := StoredScan(path).frame_count // header.protocol.frames_per_point:
            self._set_newest_point(complete_point_count - 1)
        self._client_listener.started(path, header)  # last, because it may raise

    def _handle_point(self, point: int) -> None:
        self._set_newest_point(point)
        self._client_listener.point(point)

    def _set_newest_point(self, point: int) -> None:
        self._newest_point = point
        if self._on_result:
            self._reconstructor.point(point)

    def _handle_result(self, point: int, result: Result) -> None:
        self.result = result
        if self._on_result:
            self._on_result(point, result)
