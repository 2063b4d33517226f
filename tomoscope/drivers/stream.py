"""Receives a digitiser's frames from a vendor's script over TCP. docs/rigs.md specifies the format."""

import math
import selectors
import socket
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tomoscope.core.arrays import Array
from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import StreamSettings
from tomoscope.drivers.devices import Pulse, RingDigitiser

MAGIC = b"TMS1"
HEADER = struct.Struct("<4sIIIfff")  # magic, counter, channels, samples, wavelength (nm), energy (mJ), bath (°C)
_MAX_FRAME_VALUES = 2**25
_MAX_CONNECTIONS = 16
_POLL_INTERVAL_S = 0.05
_MAX_READ_BURST_S = 0.1  # continuous reading from one connection, before the others are served
_MAX_FLUSH_S = 0.5  # ends the flush at the start of a scan if a sender never pauses
_THREAD_TIMEOUT_S = 2.0


def encode_frame(pulse: Pulse) -> bytes:
    metadata = (pulse.wavelength_nm, pulse.energy_mj, pulse.temperature_c)
    values = (math.nan if value is None else value for value in metadata)
    return HEADER.pack(MAGIC, pulse.counter, *pulse.traces.shape, *values) + pulse.traces.astype("<i2").tobytes()


class _InvalidHeaderError(Exception):
    """The bytes at a frame boundary are not a valid header."""


class _FrameReader:
    """An incremental parser of the frames on one non-blocking connection."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.frame_start_time = 0.0  # arrival of the first byte of the latest frame
        self.last_read_time = time.perf_counter()
        self.is_superseded = False  # another connection has delivered frames since this one did
        self._header = bytearray(HEADER.size)
        self._traces: Array | None = None
        self._unfilled = memoryview(self._header)

    @property
    def is_mid_frame(self) -> bool:
        return self._traces is not None or len(self._unfilled) < HEADER.size

    def read_chunk(self) -> Pulse | None:
        """Receive once, and return the pulse if that completes a frame.

        Raises BlockingIOError if no data is available, and EOFError if the peer has closed the connection.
        """
        byte_count = self.connection.recv_into(self._unfilled)
        if not byte_count:
            raise EOFError
        self.last_read_time = time.perf_counter()
        if not self.is_mid_frame:
            self.frame_start_time = self.last_read_time
        self._unfilled = self._unfilled[byte_count:]
        if self._unfilled:
            return None
        magic, counter, channel_count, sample_count, *metadata = HEADER.unpack(self._header)
        if self._traces is None:
            if magic != MAGIC or not 0 < channel_count * sample_count <= _MAX_FRAME_VALUES:
                raise _InvalidHeaderError
            self._traces = np.empty((channel_count, sample_count), "<i2")
            self._unfilled = self._traces.data.cast("B")
            return None
        traces, self._traces = self._traces, None
        self._unfilled = memoryview(self._header)
        wavelength_nm, energy_mj, temperature_c = (value if math.isfinite(value) else None for value in metadata)
        return Pulse(counter, traces, wavelength_nm, energy_mj, temperature_c)


class StreamRing(RingDigitiser):
    """A TCP server whose thread reads every connection continuously, so no sender blocks or builds up a backlog.

    The active sender is the connection that delivered the latest frame. Another connection can replace it, as on a
    reconnection, but two that alternate are an error.
    """

    def __init__(self, settings: StreamSettings) -> None:
        try:
            self._listener = socket.create_server((settings.host, settings.port))
        except OSError as error:
            raise DeviceError(
                "ring",
                f"cannot listen on {settings.host}:{settings.port} ({error.strerror}). "
                "Close the program that uses that port, or choose another.",
            ) from None
        self._listener.setblocking(False)
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self.identity = f"frame stream on {self.address[0]}:{self.address[1]}"
        self._timeout_s = settings.timeout_s

        # Guarded by the condition.
        self._condition = threading.Condition()
        self._pulses: deque[tuple[float, Pulse]] = deque(maxlen=settings.buffer_frames)  # with their arrival times
        self._recording_start_time = math.inf
        self._is_start_requested = False
        self._error: str | None = None

        # Modified only by the receiving thread.
        self._readers: list[_FrameReader] = []  # oldest first
        self._active_reader: _FrameReader | None = None
        self._deferred_error: tuple[float, str] | None = None  # with the time to report it, unless a frame arrives
        self._wakeup_receiver, self._wakeup_sender = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._wakeup_receiver, selectors.EVENT_READ)

        self._close_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_receive_loop, name="ring stream", daemon=True)
        self._thread.start()

    @property
    def is_connected(self) -> bool:
        """Whether any sender is connected."""
        return bool(self._readers)

    def start(self, wavelengths_nm: tuple[float, ...]) -> None:
        """Block until the data already queued in the sockets has been discarded."""
        with self._condition:
            self.stop()
            self._is_start_requested = True
            self._wake_thread()
            self._condition.wait_for(lambda: not self._is_start_requested, _THREAD_TIMEOUT_S)

    def read(self, timeout_s: float) -> Pulse | None:
        with self._condition:
            self._condition.wait_for(lambda: self._pulses or self._error, timeout_s)
            if self._pulses:
                arrival_time, pulse = self._pulses.popleft()
                return replace(pulse, age_s=time.perf_counter() - arrival_time)
            if self._error:
                raise DeviceError("ring", self._error)
            return None

    def stop(self) -> None:
        with self._condition:
            self._recording_start_time = math.inf
            self._is_start_requested = False
            self._error = None
            self._pulses.clear()

    def close(self) -> None:
        self._close_requested.set()
        self._wake_thread()
        self._thread.join(_THREAD_TIMEOUT_S)
        self._wakeup_sender.close()

    def _wake_thread(self) -> None:
        with suppress(OSError):  # already closed
            self._wakeup_sender.send(b"\0")

    def _run_receive_loop(self) -> None:
        with self._listener, self._wakeup_receiver, self._selector:
            while not self._close_requested.is_set():
                self._process_events(_POLL_INTERVAL_S)
                self._check_timeouts()
                if self._is_start_requested:
                    self._start_recording()
            for reader in self._readers:
                reader.connection.close()

    def _start_recording(self) -> None:
        """Flush the accept queue and the receive buffers, then buffer the frames that begin afterwards."""
        deadline = time.perf_counter() + _MAX_FLUSH_S
        while self._process_events(0) and time.perf_counter() < deadline:
            pass
        self._active_reader = self._deferred_error = None
        for reader in self._readers:
            reader.is_superseded = False
        with self._condition:
            if self._is_start_requested:
                self._recording_start_time = time.perf_counter()
                self._is_start_requested = False
                self._condition.notify_all()

    def _process_events(self, timeout_s: float) -> bool:
        """Serve the sockets that become readable within `timeout_s`, and return whether there were any."""
        readable_sockets = {key.fileobj for key, _ in self._selector.select(timeout_s)}
        if self._wakeup_receiver in readable_sockets:
            self._wakeup_receiver.recv(64)
        for reader in list(self._readers):  # oldest first, which keeps the frames in order across a reconnection
            if reader.connection in readable_sockets and not self._close_requested.is_set():
                self._read_frames(reader)
        if self._listener in readable_sockets:
            self._accept_connection()
        return bool(readable_sockets)

    def _accept_connection(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # the peer has already reset it
            return
        if len(self._readers) >= _MAX_CONNECTIONS:
            self._close_connection(min(self._readers, key=lambda reader: reader.last_read_time))
        self._readers.append(_FrameReader(connection))
        self._selector.register(connection, selectors.EVENT_READ)

    def _read_frames(self, reader: _FrameReader) -> None:
        deadline = time.perf_counter() + _MAX_READ_BURST_S
        try:
            while reader.last_read_time < deadline:
                if pulse := reader.read_chunk():
                    self._buffer_pulse(reader, pulse)
        except BlockingIOError:
            pass
        except _InvalidHeaderError:
            problem = "sent bytes that are not a frame's header. Check the sending script."
            if reader is self._active_reader:  # the framing is lost, so the previous frame may be corrupt too
                self._report_error(problem)
            self._close_connection(reader, problem)
        except OSError, EOFError:
            self._close_connection(reader, "stopped in the middle of a frame." if reader.is_mid_frame else None)

    def _buffer_pulse(self, reader: _FrameReader, pulse: Pulse) -> None:
        """A full buffer drops its oldest pulse, which leaves a gap in the counters."""
        with self._condition:
            if reader.frame_start_time < self._recording_start_time or self._error:
                return
            if self._active_reader not in (None, reader):
                if reader.is_superseded:
                    self._report_error("receives frames from two senders at once. Stop one of them.")
                    return
                self._active_reader.is_superseded = True
            self._active_reader, self._deferred_error = reader, None
            self._pulses.append((reader.frame_start_time, pulse))
            self._condition.notify_all()

    def _close_connection(self, reader: _FrameReader, problem: str | None = None) -> None:
        """Report `problem` unless a sender is active, or delivers a frame within half of `timeout_s`."""
        self._selector.unregister(reader.connection)
        reader.connection.close()
        self._readers.remove(reader)
        if reader is self._active_reader:
            self._active_reader = None
        if problem and self._active_reader is None and self._deferred_error is None:
            self._deferred_error = (time.perf_counter() + self._timeout_s / 2, problem)

    def _check_timeouts(self) -> None:
        now = time.perf_counter()
        for reader in list(self._readers):
            if reader.is_mid_frame and now - reader.last_read_time > self._timeout_s:
                self._close_connection(reader, "stopped in the middle of a frame.")
        if self._deferred_error:
            report_time, problem = self._deferred_error
            if now >= report_time:
                self._deferred_error = None
                self._report_error(problem)

    def _report_error(self, problem: str) -> None:
        with self._condition:
            if self._recording_start_time < math.inf:
                self._error = self._error or problem
                self._condition.notify_all()
