"""Selects the image to show: a wavelength, an unmixed component or a dye, and the spectra to unmix."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QMenu, QWidget

from tomoscope.analysis.unmixing import SpectrumSource, check_wavelengths, load_spectra, serialise_spectra
from tomoscope.core.errors import InputError
from tomoscope.core.result import Result
from tomoscope.core.scan import Scan
from tomoscope.gui.services import Services
from tomoscope.gui.text import HAEMOGLOBIN_TITLES, format_error
from tomoscope.gui.widgets.controls import ComboBox, create_button
from tomoscope.gui.widgets.labels import create_label
from tomoscope.gui.widgets.layouts import create_row
from tomoscope.pat.spectra import BUILT_IN_NAMES
from tomoscope.workflows.viewing.images import get_image_name, list_images, resolve_spectra

LABEL_WIDTH = 44


class ImageSelector(QWidget):
    image_requested = Signal(str, object)  # the name, and the spectra if they have changed, or else None

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._scan: Scan | None = None
        self._spectra: dict[str, SpectrumSource] = {}  # the selected ones, by name
        self.combo_box = ComboBox()
        self.combo_box.setAccessibleName("Image")
        self.spectra_button = create_button("Spectra  ▾", tooltip="The absorbers to unmix")
        self.spectra_menu = QMenu(self)
        self.spectra_button.setMenu(self.spectra_menu)
        label = create_label("Image", "muted")
        label.setFixedWidth(LABEL_WIDTH)
        self.setLayout(create_row(label, self.combo_box, self.spectra_button, expand=self.combo_box, spacing=6))
        self.combo_box.currentIndexChanged.connect(lambda: self.image_requested.emit(self.selected_name, None))

    @property
    def selected_name(self) -> str:
        return str(self.combo_box.currentData() or "")

    def set_scan(self, scan: Scan) -> None:
        self._scan = scan
        self._set_spectra(resolve_spectra(scan, None), "")

    def show_result(self, result: Result) -> None:
        """Select the entry of `result` and, if it is unmixed, its spectra. No signal is emitted."""
        spectra = result.options.get("spectra") or list(self._spectra.values())
        if spectra != list(self._spectra.values()) or get_image_name(result) != self.selected_name:
            self._set_spectra(spectra, get_image_name(result))

    def get_spectra(self) -> list[SpectrumSource]:
        return list(self._spectra.values())

    def _set_spectra(self, sources: Sequence[SpectrumSource] | None, selected_name: str) -> None:
        assert self._scan is not None
        spectra = load_spectra(sources)
        self._spectra = {
            spectrum.name: source for spectrum, source in zip(spectra, serialise_spectra(spectra), strict=True)
        }
        names = list_images(self._scan, self.get_spectra())
        titles = {name: f"{name} ({title.lower()})" for name, title in HAEMOGLOBIN_TITLES.items()}
        self.combo_box.set_choices({name: titles.get(name, name) for name in names}, selected_name)
        self.setVisible(len(names) > 1)
        self.spectra_button.setVisible(self._scan.header.modality == "pat")
        for action in self.spectra_menu.actions():  # deletion is deferred: an action may be the signal's sender
            self.spectra_menu.removeAction(action)
            action.deleteLater()
        for name in dict.fromkeys((*BUILT_IN_NAMES, *self._spectra)):
            action = self.spectra_menu.addAction(name.replace("&", "&&"), partial(self._toggle_spectrum, name))
            action.setCheckable(True)
            action.setChecked(name in self._spectra)
        self.spectra_menu.addAction("From a CSV file…", self._select_spectrum_file)

    def _toggle_spectrum(self, name: str) -> None:
        if name in self._spectra:
            self._request_spectra([source for key, source in self._spectra.items() if key != name], self.selected_name)
        else:
            self._request_spectra([*self.get_spectra(), name], name)

    def _select_spectrum_file(self) -> None:
        def add_spectrum(path: Path) -> None:
            self._request_spectra([*self.get_spectra(), path], path.stem)

        self._services.select_path("A table of wavelength and extinction", add_spectrum, "*.csv")

    def _request_spectra(self, sources: list[SpectrumSource], name: str) -> None:
        """Request the image `name`, unmixed with `sources`. Invalid spectra are reported, and change nothing."""
        assert self._scan is not None
        try:
            check_wavelengths(self._scan.header.wavelengths_nm, sources)
        except InputError as error:
            self._services.show_message(format_error(error))
            self._set_spectra(self.get_spectra(), self.selected_name)
            return
        self._set_spectra(sources, name)
        self.image_requested.emit(self.selected_name, self.get_spectra())
