"""A user's own training data: full-view and sparse scans, and directories of images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from skimage import transform

from tomoscope.core.arrays import Array
from tomoscope.core.errors import InputError
from tomoscope.pat.detector_array import DetectorArray, select_element_indices
from tomoscope.pat.projector import PixelGrid
from tomoscope.pat.view import ArrayView
from tomoscope.reconstruction.pat import find_network_limitation
from tomoscope.reconstruction.pat.measurements import PatMeasurements, load_measurements
from tomoscope.reconstruction.pat.options import PatOptions
from tomoscope.storage.importers.registry import detect_importer, find_recordings
from tomoscope.storage.listing import find_scans
from tomoscope.storage.opening import open_scan
from tomoscope.storage.slices import count_points, list_slices
from tomoscope.storage.store.reader import is_stored_scan
from tomoscope.training.pat.dataset import PatDataset
from tomoscope.training.pat.replay_buffer import CountRange
from tomoscope.training.pat.synthetic import PIXEL_MM, IdealSinogram

_TIFF_SUFFIXES = (".tif", ".tiff")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", *_TIFF_SUFFIXES)
_MAX_SEARCH_DEPTH = 8
_MAX_VIEWS = 300  # of each kind, subsampled evenly; a full view takes about 5 MB
_IMAGE_GRID = PixelGrid(384, 256 * PIXEL_MM / 384)
_IMAGE_RING_RADIUS_MM = 40.73
_VALIDATION_CASE_COUNT = 10


@dataclass
class _DataFiles:
    scans: list[Path] = field(default_factory=list)
    full_images: list[Path] = field(default_factory=list)
    sparse_images: list[Path] = field(default_factory=list)  # those below a directory named "sparse"


def _subsample_paths(paths: Sequence[Path], max_count: int) -> list[Path]:
    return [paths[index] for index in select_element_indices(len(paths), min(max_count, len(paths)))]


def _find_data_files(roots: Sequence[Path]) -> _DataFiles:
    """Each root is a scan in any self-describing format, or a directory to search for scans and images."""
    files = _DataFiles()
    for root in roots:
        if not root.exists():
            raise InputError(f"The training data {root} does not exist.")
        if root.is_file() or is_stored_scan(root) or detect_importer(root, with_layout=False):
            files.scans.append(root)
            continue
        scan_paths = find_scans(root, _MAX_SEARCH_DEPTH) + find_recordings(root, "pat", _MAX_SEARCH_DEPTH)
        files.scans += scan_paths
        for image_path in _find_images(root, excluded_directories=set(scan_paths)):
            directory_names = (root.name, *image_path.parent.relative_to(root).parts)
            is_sparse = "sparse" in map(str.lower, directory_names)
            (files.sparse_images if is_sparse else files.full_images).append(image_path)
    return files


def _find_images(root: Path, excluded_directories: set[Path]) -> Iterator[Path]:
    for directory, subdirectories, file_names in root.walk():
        subdirectories[:] = sorted(name for name in subdirectories if directory / name not in excluded_directories)
        for name in sorted(file_names):
            if name.lower().endswith(_IMAGE_SUFFIXES) and not name.startswith("."):
                yield directory / name


def _read_image(path: Path, grid: PixelGrid) -> Array:
    """Return a square greyscale image (y, x) resampled to `grid`, with the median of its border subtracted."""
    try:
        if path.suffix.lower() in _TIFF_SUFFIXES:
            image = tifffile.imread(path).astype(np.float32)
        else:
            with Image.open(path) as image_file:
                image = np.asarray(image_file.convert("F"))
    except OSError, ValueError, Image.DecompressionBombError:
        raise InputError(f"{path} is not a readable image.") from None
    if image.ndim == 3 and image.shape[2] in (3, 4):
        image = image[..., :3].mean(axis=2)
    if image.ndim != 2 or image.shape[0] != image.shape[1] or not np.isfinite(image).all() or not np.ptp(image):
        raise InputError(f"{path} must be one square image with finite values that are not all the same.")
    background = np.median(np.r_[image[0], image[-1], image[:, 0], image[:, -1]])
    return np.asarray(transform.resize(image - background, (grid.pixels,) * 2, order=3), np.float32)


def _load_scan_measurements(path: Path, options: PatOptions, max_count: int) -> Iterator[PatMeasurements]:
    """Yield up to `max_count` measurements, evenly spaced over the scan's time points, slices and wavelengths."""
    scan = open_scan(path)
    if scan.header.modality != "pat":
        raise InputError(f"{path} is not a PAT scan.")
    wavelengths_nm = scan.header.wavelengths_nm or (None,)
    slices = [(point, frames.height_mm) for point in range(count_points(scan)) for frames in list_slices(scan, point)]
    pulse_count = len(slices) * len(wavelengths_nm)
    for pulse_index in select_element_indices(pulse_count, min(max_count, pulse_count)):
        slice_index, wavelength_index = divmod(int(pulse_index), len(wavelengths_nm))
        point, height_mm = slices[slice_index]
        pulse_options = options.copy_with(
            frame=point, height_mm=height_mm, wavelength_nm=wavelengths_nm[wavelength_index]
        )
        measurements = load_measurements(scan, pulse_options)
        if limitation := find_network_limitation(measurements.view):
            raise InputError(f"{path} cannot be trained on, because {limitation}.")
        yield measurements


def _transform_view(view: ArrayView, origin_mm: tuple[float, float], angle_rad: float) -> ArrayView:
    """Translate the elements so that `origin_mm` is the origin, then rotate them about it."""
    x, y, z = view.array.positions_mm.T
    rotated_positions = (x + 1j * y - complex(*origin_mm)) * np.exp(1j * angle_rad)
    return replace(view, array=DetectorArray(np.c_[rotated_positions.real, rotated_positions.imag, z]))


def _sample_rotated_recording(
    rng: np.random.Generator, recordings: list[tuple[ArrayView, PixelGrid]]
) -> tuple[ArrayView, PixelGrid]:
    view, grid = recordings[rng.integers(len(recordings))]
    return _transform_view(view, (0, 0), rng.uniform(0, 2 * np.pi)), grid


class RecordedDataset(PatDataset):
    """Recordings augmented by random rotation. The last tenth of the full views is held out for validation."""

    def __init__(self, paths: Sequence[Path], options: PatOptions, pixel_multiple: int) -> None:
        files = _find_data_files(paths)
        full_recordings: list[tuple[ArrayView, PixelGrid]] = []
        sparse_recordings: list[tuple[ArrayView, PixelGrid]] = []
        scan_paths = _subsample_paths(files.scans, 2 * _MAX_VIEWS)
        for path in scan_paths:
            for measurements in _load_scan_measurements(path, options, max(1, _MAX_VIEWS // len(scan_paths))):
                grid = measurements.view.build_working_grid(measurements.grid, pixel_multiple)
                centred_view = _transform_view(measurements.view, grid.centre_mm, 0)
                (sparse_recordings if measurements.is_sparse else full_recordings).append((centred_view, grid))
        for path in _subsample_paths(files.full_images, _MAX_VIEWS):
            sinogram = IdealSinogram.from_image(_read_image(path, _IMAGE_GRID), _IMAGE_GRID, _IMAGE_RING_RADIUS_MM)
            full_recordings.append((sinogram.create_ideal_view(), PixelGrid(256, PIXEL_MM)))
        if len(full_recordings) < 2:
            raise InputError(
                f"Training needs at least two full-view scans or images, and the data holds {len(full_recordings)}."
            )

        pixel_count = (
            math.ceil(max(grid.pixels for _, grid in full_recordings + sparse_recordings) / pixel_multiple)
            * pixel_multiple
        )
        full_recordings = [(view, PixelGrid(pixel_count, grid.spacing_mm)) for view, grid in full_recordings]
        training_count = len(full_recordings) - max(1, len(full_recordings) // 10)
        self._full_recordings = full_recordings[:training_count]
        self._validation_recordings = full_recordings[training_count:]
        self._sparse_recordings = [(view, PixelGrid(pixel_count, grid.spacing_mm)) for view, grid in sparse_recordings]
        image_paths = _subsample_paths(files.sparse_images, 10 * _MAX_VIEWS)
        self._sparse_images = [_read_image(path, PixelGrid(pixel_count, PIXEL_MM)) for path in image_paths]

    def sample_size_index(self, rng: np.random.Generator, progress: float) -> int:
        return 0

    def sample_full_recording(self, rng: np.random.Generator, size_index: int) -> tuple[ArrayView, PixelGrid]:
        return _sample_rotated_recording(rng, self._full_recordings)

    def sample_sparse_recording(
        self, rng: np.random.Generator, size_index: int, count_range: CountRange
    ) -> tuple[ArrayView, PixelGrid]:
        if self._sparse_recordings:
            return _sample_rotated_recording(rng, self._sparse_recordings)
        return super().sample_sparse_recording(rng, size_index, count_range)

    def sample_sparse_images(self, rng: np.random.Generator, batch_size: int) -> Array | None:
        if not self._sparse_images:
            return None
        indices = rng.integers(len(self._sparse_images), size=batch_size)
        return np.stack([self._sparse_images[index] for index in indices])[:, None]

    def list_validation_recordings(self) -> list[tuple[ArrayView, PixelGrid]]:
        recordings, case_count = self._validation_recordings, _VALIDATION_CASE_COUNT
        return [recordings[index * len(recordings) // case_count] for index in range(case_count)]
