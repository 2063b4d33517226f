"""Notifications above the current page."""

from collections.abc import Callable

from PySide6.QtCore import Qt, QTimer
from PySide6.QtWidgets import QFrame, QWidget

from tomoscope.gui.text import format_message
from tomoscope.gui.theme import Severity
from tomoscope.gui.widgets.controls import create_button
from tomoscope.gui.widgets.labels import create_label, set_tooltip
from tomoscope.gui.widgets.layouts import create_column, create_frame, create_row
from tomoscope.gui.widgets.status import StatusIcon

type MessageAction = tuple[str, Callable[[], object]]  # a button's text and its callback

_MAX_MESSAGES = 3
_MAX_MESSAGE_LENGTH = 700
_INFO_TIMEOUT_MS = 20_000
_PRIORITIES = {"warning": 1, "error": 2}


class MessageBar(QWidget):
    """Errors and warnings stay until they are dismissed; informational messages expire."""

    def __init__(self) -> None:
        super().__init__()
        self.banners: dict[str, QFrame] = {}  # keyed by message text
        self._rows = create_column(spacing=4)
        self.setLayout(self._rows)
        self.hide()

    def show_message(self, text: str, severity: Severity = "error", action: MessageAction | None = None) -> None:
        text = format_message(text)
        if text in self.banners and action is None:
            return
        self.dismiss_message(text)
        self._evict_messages(_PRIORITIES.get(severity, 0))
        self.banners[text] = banner = self._create_banner(text, severity, action)
        self._rows.addWidget(banner)
        self.show()
        if severity == "info":
            QTimer.singleShot(_INFO_TIMEOUT_MS, banner, lambda: self.dismiss_message(text))

    def dismiss_message(self, text: str) -> None:
        if banner := self.banners.pop(text, None):
            banner.hide()
            banner.deleteLater()
        self.setVisible(bool(self.banners))

    def clear_messages(self) -> None:
        for text in list(self.banners):
            self.dismiss_message(text)

    def _evict_messages(self, max_priority: int) -> None:
        """Free a slot for a new message. Messages with a priority above `max_priority` are never evicted."""
        priorities = {text: _PRIORITIES.get(banner.property("role"), 0) for text, banner in self.banners.items()}
        candidates = sorted(priorities, key=priorities.__getitem__)[: 1 - _MAX_MESSAGES]
        for text in candidates:
            if priorities[text] <= max_priority:
                self.dismiss_message(text)

    def _create_banner(self, text: str, severity: Severity, action: MessageAction | None) -> QFrame:
        is_truncated = len(text) > _MAX_MESSAGE_LENGTH
        label = create_label(f"{text[:_MAX_MESSAGE_LENGTH]}…" if is_truncated else text, wrap=True)
        label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        set_tooltip(label, text if is_truncated else "")
        layout = create_row(StatusIcon(severity), label, expand=label, spacing=8)
        layout.setContentsMargins(10, 5, 8, 5)
        if action:
            action_text, callback = action
            action_button = create_button(action_text, lambda: self.dismiss_message(text))
            action_button.clicked.connect(lambda: callback())
            layout.addWidget(action_button)
        layout.addWidget(create_button("Dismiss", lambda: self.dismiss_message(text), "link"))
        return create_frame(layout, severity)
