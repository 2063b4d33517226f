"""Reconstructs a growing scan on a separate thread, skipping to the newest time point."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tomoscope.core.result import Result
from tomoscope.core.scan import Scan, ScanHeader
from tomoscope.reconstruction import prepare_reconstruction, reconstruct
from tomoscope.storage.opening import open_scan

_POLL_INTERVAL_S = 0.1


def get_frame_option(scan: Scan, point: int) -> int | None:
    """Return the `frame` option for time point `point`.

    It is None unless the scan is a series, so that the stored request equals that of a default reconstruction.
    """
    protocol = scan.header.protocol
    return None if protocol and protocol.frames == 1 else point


class LiveReconstructor:
    """Pass `started` and `point` to a Listener. Only `close` blocks, so acquisition never waits.

    Every time point is reconstructed from `options` as provided, so values that depend on the frame, such as the
    sound speed at its bath temperature, are resolved for each. `on_result(point, result)` and `on_error(error)` are
    called on the reconstruction thread.
    """

    def __init__(
        self, on_result: Callable[[int, Result], None], on_error: Callable[[Exception], None], **options: Any
    ) -> None:
        self._on_result = on_result
        self._on_error = on_error
        self._options = options
        self._condition = threading.Condition()
        self._path: Path | None = None
        self._point: int | None = None
        self._is_pending = False
        self._is_closing = False
        self._thread = threading.Thread(target=self._run_loop, name="live reconstruction", daemon=True)
        self._thread.start()

    def started(self, path: Path, header: ScanHeader) -> None:
        """Follow the scan at `path`, and load its method while the first frames are acquired."""
        with self._condition:
            self._path, self._point = path, None
            self._request_update()

    def point(self, point: int, **options: Any) -> None:
        """Reconstruct time point `point`, after changing `options` as `configure` does."""
        with self._condition:
            self._point = point
            self._options = self._options | options
            self._request_update()

    def configure(self, **options: Any) -> None:
        """Change options of `tomoscope.reconstruct`, and reconstruct the newest time point again."""
        with self._condition:
            self._options = self._options | options
            self._request_update()

    def close(self, finish: bool = True) -> None:
        """Join the thread. With `finish`, a pending time point is reconstructed first."""
        with self._condition:
            self._is_closing = True
            self._is_pending = self._is_pending and finish
            self._condition.notify()
        self._thread.join()

    def _request_update(self) -> None:
        self._is_pending = self._path is not None
        self._condition.notify()

    def _run_loop(self) -> None:
        scan: Scan | None = None
        is_awaiting_frame = (
            False  # an FMT operator needs the silhouettes and the frame size, so `prepare_reconstruction` runs twice
        )
        while True:
            with self._condition:
                timeout_s = _POLL_INTERVAL_S if is_awaiting_frame else None
                self._condition.wait_for(lambda: self._is_pending or self._is_closing, timeout_s)
                if self._is_closing and not self._is_pending:
                    return
                path, point, options = self._path, self._point, self._options
                was_requested, self._is_pending = self._is_pending, False
            assert path is not None
            try:
                scan = scan if scan and scan.path == path else open_scan(path)
                if point is not None:
                    is_awaiting_frame = False
                    options = options | {"frame": get_frame_option(scan, point)}
                    self._on_result(point, reconstruct(scan, **options))
                elif was_requested or scan.frame_count:
                    is_awaiting_frame = not scan.frame_count
                    prepare_reconstruction(scan, **options)
            except Exception as error:
                if point is not None:  # an error in `prepare_reconstruction` recurs with the first time point
                    self._on_error(error)
