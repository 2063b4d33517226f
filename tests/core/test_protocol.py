"""The expansion of protocols into events."""

import pytest

from tomoscope import InputError
from tomoscope.core.protocol import MAX_FRAMES, FmtProtocol, FrameEvent, PatProtocol, Position


def test_events_are_ordered_by_point_position_and_channel():
    protocol = FmtProtocol(projections=2, frames=2)
    events = list(protocol.iter_pending_events({}))
    assert len(events) == protocol.event_count == 8
    assert [event.point for event in events] == [0, 0, 0, 0, 1, 1, 1, 1]
    assert [event.position.angle_deg for event in events] == [0, 0, 180, 180] * 2
    assert [event.channel for event in events] == ["excitation", "fluorescence"] * 4
    assert [event.index for event in events] == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("complete_channel", "incomplete_channel"), [("excitation", "fluorescence"), ("fluorescence", "excitation")]
)
def test_pending_events_exclude_stored_frames(complete_channel, incomplete_channel):
    protocol = FmtProtocol(projections=360, frames=MAX_FRAMES)
    channel_length = 360 * MAX_FRAMES
    pending_events = list(
        protocol.iter_pending_events({complete_channel: channel_length, incomplete_channel: channel_length - 1})
    )
    assert pending_events == [FrameEvent(MAX_FRAMES - 1, Position(359, 359.0), incomplete_channel, channel_length - 1)]


def test_schedule_determines_frame_count():
    protocol = PatProtocol(schedule=[{"frames": 2}, {"frames": 3, "interval_s": 5}])
    assert protocol.frames == 5
    assert protocol.copy_with(projections=4).event_count == 5
    assert PatProtocol.model_validate_json(protocol.model_dump_json()) == protocol


@pytest.mark.parametrize(
    ("heights", "expected"),
    [("10, 14", (10, 14)), ("0.1:0.3:0.1", (0.1, 0.2, 0.3)), (["3:-1:2", 7], (3, 1, -1, 7)), ("0:5:2", (0, 2, 4))],
)
def test_height_ranges_include_their_stop(heights, expected):
    assert PatProtocol(heights_mm=heights).heights_mm == expected


@pytest.mark.parametrize(
    ("heights", "message"),
    [("1:2", "START:STOP:STEP"), ("1:2:0", "nonzero"), ([5, 5], "twice"), ("1:1e9:1", "1000 heights"), ([0], "0")],
)
def test_invalid_laser_heights_are_rejected(heights, message):
    with pytest.raises(InputError, match=f"heights_mm.*{message}"):
        FmtProtocol(heights_mm=heights)


def test_heights_are_the_slowest_position_axis():
    fmt_events = FmtProtocol(projections=2, heights_mm=[20, 10], dyes=["a", "b"]).list_point_events(1)
    assert [(event.position.height_mm, event.position.projection, event.position.dye) for event in fmt_events[::2]] == [
        (height_mm, projection, dye) for height_mm in (20, 10) for projection in (0, 1) for dye in "ab"
    ]
    assert [event.index for event in fmt_events[::2]] == list(range(8, 16))
    pat_positions = PatProtocol(heights_mm=[0, 1], repeats=2).positions
    assert [(position.height_mm, position.repeat) for position in pat_positions] == [(0, 0), (0, 1), (1, 0), (1, 1)]
