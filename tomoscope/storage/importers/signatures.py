"""File signatures: tests for the supported formats, and descriptions of common unsupported ones."""

from pathlib import Path

NPY, MATLAB = b"\x93NUMPY", b"MATLAB"
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HDF5 = b"\x89HDF\r\n\x1a\n"
_HDF5_OFFSETS = (0, 512, 1024, 2048)  # the signature follows an optional user block

_EXTRACT = "extract it, and open its contents"
_SAVE_AS_TIFF = "save the frames as 16-bit TIFF stacks, and import those with --layout"
_SAVE_AS_ARRAY = "save the sinograms as .npy, .mat or HDF5, and import that with --layout"
_USE_RAW_DATA = "open the raw recording instead"

# Byte offset, signature, description, advice.
_UNSUPPORTED_SIGNATURES = (
    (0, b"Andor Technology", "an Andor .sif file", _SAVE_AS_TIFF),
    (0, b"DCIMG", "a Hamamatsu .dcimg file", _SAVE_AS_TIFF),
    (0, b"ZISRAW", "a Zeiss .czi file", _SAVE_AS_TIFF),
    (0, b"\xda\xce\xbe\x0a", "a Nikon .nd2 file", _SAVE_AS_TIFF),
    (0, b"SIMPLE  =", "a FITS file", _SAVE_AS_TIFF),
    (0, b"\x89PNG", "a PNG image", _USE_RAW_DATA),
    (0, b"\xff\xd8\xff", "a JPEG image", _USE_RAW_DATA),
    (0, b"%PDF", "a PDF document", _USE_RAW_DATA),
    (128, b"DICM", "a DICOM image", _USE_RAW_DATA),
    (0, b"TDSm", "a LabVIEW .tdms file", _SAVE_AS_ARRAY),
    (0, b"\xd0\xcf\x11\xe0", "an Excel 97 or other Office file", "save the table as CSV"),
    (0, b"PK\x03\x04", "a zip archive", _EXTRACT),
    (0, b"\x1f\x8b", "a gzip archive", _EXTRACT),
    (0, b"BZh", "a bzip2 archive", _EXTRACT),
    (0, b"\xfd7zXZ", "an xz archive", _EXTRACT),
    (0, b"7z\xbc\xaf", "a 7-Zip archive", _EXTRACT),
    (0, b"Rar!", "a RAR archive", _EXTRACT),
    (257, b"ustar", "a tar archive", _EXTRACT),
    (0, b"version https://git-lfs", "a Git LFS pointer", "fetch the data with `git lfs pull`"),
    (0, b"\xff\xfe", "UTF-16 text", "save a readings table as UTF-8"),
    (0, b"\xfe\xff", "UTF-16 text", "save a readings table as UTF-8"),
)
# Formats that have no signature, or that are containers with a generic one.
_UNSUPPORTED_SUFFIXES = (
    ((".sif", ".sifx"), "an Andor .sif file", _SAVE_AS_TIFF),
    ((".spe",), "a Princeton Instruments .spe file", _SAVE_AS_TIFF),
    ((".npz",), "a NumPy .npz archive", "save the sinograms alone with numpy.save, and import that with --layout"),
    ((".xlsx", ".ods"), "a spreadsheet workbook", "save the table as CSV"),
    ((".nii", ".nii.gz"), "a NIfTI volume", "name a body mask under `volume` in a sample file"),
    ((".pkl", ".pickle"), "a Python pickle", _SAVE_AS_ARRAY),
    ((".yaml", ".yml"), "a YAML settings file", "pass it with --profile, --protocol, --sample or --layout"),
    ((".bin", ".raw", ".dat"), "a headerless data file", f"open an iThera scan by its directory, or {_SAVE_AS_ARRAY}"),
)


def read_prefix(path: Path, byte_count: int = 4096) -> bytes:
    """Return the first bytes of a regular file, or no bytes for any other path."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(byte_count)


def is_text(prefix: bytes) -> bool:
    return bool(prefix) and b"\0" not in prefix


def is_hdf5(path: Path) -> bool:
    prefix = read_prefix(path)
    return any(prefix.startswith(_HDF5, offset) for offset in _HDF5_OFFSETS)


def has_hdf5_nodes(path: Path, *names: str) -> bool:
    """Whether `path` is an HDF5 file that has all of `names`. Raises InputError if it is damaged."""
    if not is_hdf5(path):
        return False
    from tomoscope.storage.importers.hdf5 import open_hdf5

    with open_hdf5(path) as file:
        return all(name in file for name in names)


def describe_unsupported(path: Path) -> str | None:
    """Return an error message that names the file's format and the next step, or None if it is unrecognised."""
    prefix, name = read_prefix(path), path.name.lower()
    if not prefix:
        return f"{path} is empty."
    matches = [row[1:] for row in _UNSUPPORTED_SUFFIXES if name.endswith(row[0])]
    matches += [row[2:] for row in _UNSUPPORTED_SIGNATURES if prefix.startswith(row[1], row[0])]
    if matches:
        description, hint = matches[0]
        return f"{path} is {description}, a format that tomoscope does not open: {hint}."
    if name.endswith((".h5", ".hdf5")):
        return f"{path} cannot be read as HDF5: it has no HDF5 signature."
    return None
