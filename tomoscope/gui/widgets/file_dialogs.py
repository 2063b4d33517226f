"""File dialogs. They are never modal, so that the Stop button stays clickable."""

from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QWidget

YAML_FILTER = "YAML files (*.yaml *.yml)"


def close_file_dialogs(parent: QWidget) -> None:
    for dialog in parent.window().findChildren(QFileDialog):
        dialog.reject()


def open_file_dialog(
    parent: QWidget,
    title: str,
    on_selected: Callable[[Path], object],
    name_filter: str = "",
    *,
    select_directory: bool = False,
    save_name: str = "",
    start_directory: Path | None = None,
) -> None:
    """Prompt for an existing file, for a directory, or, with `save_name` as the default, for an output file."""
    close_file_dialogs(parent)
    if start_directory is None or not start_directory.is_dir():
        start_directory = Path.home()
    dialog = QFileDialog(parent.window(), title, str(start_directory), name_filter)
    dialog.setOption(QFileDialog.Option.DontUseNativeDialog)
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    if save_name:
        dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
        dialog.setOption(QFileDialog.Option.DontConfirmOverwrite)  # Qt's confirmation is modal
        dialog.setDefaultSuffix(name_filter.lstrip("*."))
        dialog.selectFile(save_name)
    else:
        dialog.setFileMode(QFileDialog.FileMode.Directory if select_directory else QFileDialog.FileMode.ExistingFile)
    dialog.fileSelected.connect(lambda path: on_selected(Path(path)))
    dialog.show()
