"""Acquisition and live reconstruction for small-animal fluorescence and photoacoustic tomography."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tomoscope.analysis.rois import Roi
    from tomoscope.core.errors import InputError, ScanError, TomoscopeError
    from tomoscope.core.notes import Note
    from tomoscope.core.protocol import FmtProtocol, PatProtocol
    from tomoscope.core.result import Result, Target
    from tomoscope.core.sample import Sample
    from tomoscope.core.scan import Scan
    from tomoscope.reconstruction import reconstruct
    from tomoscope.reconstruction.registry import list_methods
    from tomoscope.storage.opening import open_scan
    from tomoscope.workflows.acquire.api import Acquisition, acquire
    from tomoscope.workflows.batch import reconstruct_many
    from tomoscope.workflows.export import export_scan
    from tomoscope.workflows.importing import import_scan
    from tomoscope.workflows.live import Session
    from tomoscope.workflows.reconstruct import load_result, reconstruct_and_store, store_result, unmix_and_store
    from tomoscope.workflows.report import write_report
    from tomoscope.workflows.rois import load_rois, measure_rois, save_rois, time_course
    from tomoscope.workflows.study.corrections import edit_scan, exclude_scan
    from tomoscope.workflows.study.report import run_study
    from tomoscope.workflows.study.table import load_study_table
    from tomoscope.workflows.train import train
    from tomoscope.workflows.unmix import unmix

__version__ = "0.2.0"

_MODULES = {
    "Acquisition": "workflows.acquire.api",
    "FmtProtocol": "core.protocol",
    "InputError": "core.errors",
    "Note": "core.notes",
    "PatProtocol": "core.protocol",
    "Result": "core.result",
    "Roi": "analysis.rois",
    "Sample": "core.sample",
    "Scan": "core.scan",
    "ScanError": "core.errors",
    "Session": "workflows.live",
    "Target": "core.result",
    "TomoscopeError": "core.errors",
    "acquire": "workflows.acquire.api",
    "edit_scan": "workflows.study.corrections",
    "exclude_scan": "workflows.study.corrections",
    "export_scan": "workflows.export",
    "import_scan": "workflows.importing",
    "list_methods": "reconstruction.registry",
    "load_result": "workflows.reconstruct",
    "load_rois": "workflows.rois",
    "load_study_table": "workflows.study.table",
    "measure_rois": "workflows.rois",
    "open_scan": "storage.opening",
    "reconstruct": "reconstruction",
    "reconstruct_and_store": "workflows.reconstruct",
    "reconstruct_many": "workflows.batch",
    "run_study": "workflows.study.report",
    "save_rois": "workflows.rois",
    "store_result": "workflows.reconstruct",
    "time_course": "workflows.rois",
    "train": "workflows.train",
    "unmix": "workflows.unmix",
    "unmix_and_store": "workflows.reconstruct",
    "write_report": "workflows.report",
}
__all__ = [
    "Acquisition",
    "FmtProtocol",
    "InputError",
    "Note",
    "PatProtocol",
    "Result",
    "Roi",
    "Sample",
    "Scan",
    "ScanError",
    "Session",
    "Target",
    "TomoscopeError",
    "acquire",
    "edit_scan",
    "exclude_scan",
    "export_scan",
    "import_scan",
    "list_methods",
    "load_result",
    "load_rois",
    "load_study_table",
    "measure_rois",
    "open_scan",
    "reconstruct",
    "reconstruct_and_store",
    "reconstruct_many",
    "run_study",
    "save_rois",
    "store_result",
    "time_course",
    "train",
    "unmix",
    "unmix_and_store",
    "write_report",
]

if not TYPE_CHECKING:  # hidden from type checkers, so that they report a misspelt name

    def __getattr__(name: str) -> object:
        """Import each public name on first use, so that `import tomoscope` loads no other library."""
        if name not in _MODULES:
            raise AttributeError(f"module 'tomoscope' has no attribute {name!r}")
        return getattr(import_module(f"tomoscope.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
