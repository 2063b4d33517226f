"""The frame stream driver, with senders on its own loopback port."""

import socket
import struct
import threading
import time
from contextlib import ExitStack, closing, suppress

import numpy as np
import pytest

from tomoscope.core.errors import DeviceError
from tomoscope.core.instrument.devices import StreamSettings
from tomoscope.drivers.devices import Pulse
from tomoscope.drivers.stream import StreamRing, encode_frame

READ_TIMEOUT_S = 30


@pytest.fixture
def ring():
    with closing(StreamRing(StreamSettings(driver="stream", port=0, timeout_s=2))) as ring:
        ring.start((800.0,))
        yield ring


@pytest.fixture
def connect_sender(ring):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(socket.create_connection(ring.address))


def pack_frame(counter):
    """Follows docs/rigs.md, independently of the driver's encoder."""
    traces = np.full((3, 20), -counter, "<i2")
    return struct.pack("<4sIIIfff", b"TMS1", counter, 3, 20, 750, 12.5, float("nan")) + traces.tobytes()


def assert_frame_received(ring, sender, counter):
    sender.sendall(pack_frame(counter))
    assert ring.read(READ_TIMEOUT_S).counter == counter


def test_stream_listens_on_loopback_and_reassembles_fragmented_frames(ring, connect_sender):
    assert ring.address[0] == "127.0.0.1"
    for counter in (7, 8):
        frame = pack_frame(counter)
        with connect_sender() as sender:
            for start in range(0, len(frame), 11):
                sender.sendall(frame[start : start + 11])
        pulse = ring.read(READ_TIMEOUT_S)
        assert pulse.counter == counter
        assert pulse.wavelength_nm == 750
        assert pulse.energy_mj == 12.5
        assert pulse.temperature_c is None
        assert np.array_equal(pulse.traces, np.full((3, 20), -counter))


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (pack_frame(1)[:-5], "stopped in the middle of a frame"),
        (b"??" + pack_frame(1), "not a frame's header"),
        (struct.pack("<4sIIIfff", b"TMS1", 1, 2**31, 2**31, 0, 0, 0), "not a frame's header"),
    ],
    ids=["truncated", "misaligned", "oversized"],
)
def test_stream_error_is_raised_after_complete_frames(ring, connect_sender, data, expected_message):
    with connect_sender() as sender:
        sender.sendall(pack_frame(0) + data)
    assert ring.read(READ_TIMEOUT_S).counter == 0
    with pytest.raises(DeviceError, match=f"ring: .*{expected_message}"):
        ring.read(READ_TIMEOUT_S)


def test_port_in_use_raises(ring):
    with pytest.raises(DeviceError, match="ring: cannot listen"):
        StreamRing(StreamSettings(driver="stream", port=ring.address[1]))


def test_frames_queued_on_any_connection_before_start_are_discarded(ring, connect_sender):
    ring.stop()
    senders = [connect_sender() for _ in range(3)]
    for sender in senders:
        sender.sendall(b"".join(map(pack_frame, range(900, 1100))))
    ring.start((800.0,))
    for counter, sender in enumerate(senders):
        assert_frame_received(ring, sender, counter)
        sender.close()


@pytest.mark.parametrize("sent_byte_count", [5, 40], ids=["in-header", "in-traces"])
def test_frame_begun_before_start_is_discarded(ring, connect_sender, sent_byte_count):
    sender, stale_frame = connect_sender(), pack_frame(900)
    sender.sendall(stale_frame[:sent_byte_count])
    ring.start((800.0,))
    sender.sendall(stale_frame[sent_byte_count:])
    assert_frame_received(ring, sender, 1)


@pytest.mark.parametrize("is_closed", [False, True], ids=["left-open", "closed"])
@pytest.mark.parametrize("trailing_bytes", [b"", pack_frame(2)[:40]], ids=["between-frames", "mid-frame"])
def test_sender_can_reconnect(ring, connect_sender, trailing_bytes, is_closed):
    old_connection = connect_sender()
    assert_frame_received(ring, old_connection, 1)
    old_connection.sendall(trailing_bytes)
    if is_closed:
        old_connection.close()
    new_connection = connect_sender()
    assert_frame_received(ring, new_connection, 3)
    old_connection.close()
    assert_frame_received(ring, new_connection, 4)


def test_idle_and_invalid_connections_do_not_interrupt_the_sender(ring, connect_sender):
    sender = connect_sender()
    assert_frame_received(ring, sender, 0)
    connect_sender().sendall(bytes(100))
    for counter in range(1, 40):
        connect_sender()
        assert_frame_received(ring, sender, counter)


def test_two_alternating_senders_raise(ring, connect_sender):
    first_sender, second_sender = connect_sender(), connect_sender()
    assert_frame_received(ring, first_sender, 1)
    assert_frame_received(ring, second_sender, 500)
    first_sender.sendall(pack_frame(2))
    with pytest.raises(DeviceError, match="two senders"):
        ring.read(READ_TIMEOUT_S)


@pytest.mark.parametrize(("chunk_size", "interval_s"), [(1, 0.02), (2**16, 0)], ids=["slow", "continuous"])
def test_close_does_not_wait_for_the_sender(ring, connect_sender, chunk_size, interval_s):
    sender, data = connect_sender(), pack_frame(0) * 500
    has_started = threading.Event()

    def send_until_disconnected():
        with suppress(OSError):
            while True:
                for start in range(0, len(data), chunk_size):
                    sender.sendall(data[start : start + chunk_size])
                    time.sleep(interval_s)
                    has_started.set()

    thread = threading.Thread(target=send_until_disconnected, daemon=True)
    thread.start()
    has_started.wait()
    start_time = time.monotonic()
    ring.close()
    assert time.monotonic() - start_time < 2
    thread.join(READ_TIMEOUT_S)
    assert not thread.is_alive()


def test_frames_larger_than_the_socket_buffer_arrive_intact(ring, connect_sender):
    sender = connect_sender()
    frames = np.random.default_rng(0).integers(-2000, 2000, (5, 512, 2030), np.int16)
    for counter, traces in enumerate(frames):
        sender.sendall(encode_frame(Pulse(counter, traces)))
    for traces in frames:
        assert np.array_equal(ring.read(READ_TIMEOUT_S).traces, traces)
