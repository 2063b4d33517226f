"""The export formats. To add one, write its writer and add an `Exporter` to `EXPORTERS`."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # the command line's help imports this module, and must not load NumPy
    from tomoscope.core.scan import Modality


@dataclass(frozen=True)
class Exporter:
    """`entry_point` names a writer, as "module:function" in this package. Its arguments depend on `content`:

    scan    (scan, path, progress)
    image   (result, path, description)
    table   none: the numbers are written as CSV
    figure  none: Matplotlib writes the format `name`
    movie   none: Pillow writes the format `name`
    """

    name: str
    suffixes: tuple[str, ...]
    description: str
    content: Literal["scan", "image", "table", "figure", "movie"]
    entry_point: str = ""
    modalities: tuple[Modality, ...] = ("fmt", "pat")

    @property
    def suffix(self) -> str:
        return self.suffixes[0]

    def load_writer(self) -> Callable[..., None]:
        writer: Callable[..., None] = resolve_name(f"{__package__}.{self.entry_point}")
        return writer


EXPORTERS = (
    Exporter("ome-tiff", (".ome.tif", ".tif", ".tiff"), "Image as OME-TIFF", "image", "volumes:write_ome_tiff"),
    Exporter("nifti", (".nii.gz", ".nii"), "Image as NIfTI", "image", "volumes:write_nifti"),
    Exporter("csv", (".csv",), "ROI and target numbers as CSV", "table"),
    Exporter("png", (".png",), "Figure as PNG", "figure"),
    Exporter("pdf", (".pdf",), "Figure as PDF", "figure"),
    Exporter("svg", (".svg",), "Figure as SVG", "figure"),
    Exporter("gif", (".gif",), "Series as a GIF movie", "movie"),
    Exporter("webp", (".webp",), "Series as a WebP movie", "movie"),
    Exporter("ipasc", (".hdf5", ".h5"), "Raw sinograms as IPASC", "scan", "ipasc:write_ipasc", ("pat",)),
)


def list_exporters(modality: Modality) -> list[Exporter]:
    return [exporter for exporter in EXPORTERS if modality in exporter.modalities]
