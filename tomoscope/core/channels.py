"""The names of a scan's channels. Each is also a directory name in stored scans."""

from typing import Final, Literal

type CameraChannel = Literal["excitation", "fluorescence", "silhouette"]

EXCITATION: Final = "excitation"
FLUORESCENCE: Final = "fluorescence"
SILHOUETTE: Final = "silhouette"
READINGS: Final = "readings"
SINOGRAM: Final = "sinogram"

CAMERA_CHANNELS: Final[tuple[CameraChannel, ...]] = (EXCITATION, FLUORESCENCE, SILHOUETTE)


def get_dark_channel(channel: str) -> str:
    """Return the name of the channel that holds the dark frames of `channel`."""
    return f"{channel}_dark"
