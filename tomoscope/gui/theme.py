"""The window's colors, style sheet and icons."""

from typing import Literal

import pyqtgraph as pg
from PySide6.QtCore import QByteArray, Qt
from PySide6.QtGui import QColor, QIcon, QPainter, QPalette, QPixmap
from PySide6.QtSvg import QSvgRenderer
from PySide6.QtWidgets import QApplication, QWidget

type Severity = Literal["ok", "busy", "info", "warning", "error", "idle"]

# Backgrounds and borders.
CANVAS = "#08090c"
WINDOW = "#111419"
CARD = "#191d24"
FIELD = "#232933"
BORDER = "#303845"

# Foregrounds.
TEXT = "#e3e8ef"
MUTED = "#9aa5b4"
DISABLED = "#66707f"
ACCENT = "#4cc2d9"
SUCCESS = "#5ecb8b"
WARNING = "#f0b849"
ERROR = "#f2635f"
SIMULATED = "#b79cf5"

SEVERITY_COLORS: dict[Severity, str] = {
    "ok": SUCCESS,
    "busy": ACCENT,
    "info": ACCENT,
    "warning": WARNING,
    "error": ERROR,
    "idle": DISABLED,
}

_STYLE_SHEET = f"""
* {{ font-size: 12px; }}
QToolTip {{ background: {FIELD}; color: {TEXT}; border: 1px solid {BORDER}; padding: 5px; }}
QLabel[role=title] {{ font-size: 17px; font-weight: 600; }}
QLabel[role=strong] {{ font-weight: 600; }}
QLabel[role=heading] {{ color: {MUTED}; font-size: 11px; font-weight: 600; letter-spacing: 1px; }}
QLabel[role=muted] {{ color: {MUTED}; }}
QLabel[role=small] {{ color: {MUTED}; font-size: 11px; }}
QLabel[role=simulated] {{ color: {SIMULATED}; border: 1px solid {SIMULATED}; border-radius: 4px; padding: 2px 6px;
    font-size: 10px; font-weight: 600; letter-spacing: 1px; }}
QLabel[role="light-off"], QLabel[role="light-on"] {{ border-radius: 6px; font-weight: 600; color: {MUTED};
    background: {FIELD}; }}
QLabel[role="light-on"] {{ color: #1a1200; background: {WARNING}; }}
QFrame[role=card] {{ background: {CARD}; border-radius: 8px; }}
QFrame[role=bar] {{ background: {CARD}; border-bottom: 1px solid {BORDER}; }}
QFrame[role=sidebar] {{ background: {CARD}; border-right: 1px solid {BORDER}; }}
QFrame[role=error] {{ background: #3a1f22; border: 1px solid {ERROR}; border-radius: 6px; }}
QFrame[role=warning] {{ background: #352c18; border: 1px solid {WARNING}; border-radius: 6px; }}
QFrame[role=info], QFrame[role=busy] {{ background: #16303a; border: 1px solid #2a6573; border-radius: 6px; }}
QScrollArea, QScrollArea > QWidget > QWidget {{ background: transparent; border: none; }}

QPushButton {{ background: {FIELD}; border: 1px solid {BORDER}; border-radius: 5px; padding: 5px 11px; outline: none; }}
QPushButton:hover, QPushButton:focus {{ border-color: {DISABLED}; }}
QPushButton:pressed {{ background: {BORDER}; }}
QPushButton:checked {{ background: #1b3a44; border-color: {ACCENT}; }}
QPushButton:disabled {{ color: {DISABLED}; background: transparent; border-color: {FIELD}; }}
QPushButton::menu-indicator {{ width: 0; }}
QPushButton[role=primary] {{ background: {ACCENT}; border-color: {ACCENT}; color: #04171c; font-size: 13px;
    font-weight: 600; padding: 8px 18px; }}
QPushButton[role=primary]:hover, QPushButton[role=primary]:focus {{ background: #74d6e9; }}
QPushButton[role=primary]:disabled {{ background: {FIELD}; border-color: {FIELD}; color: {DISABLED}; }}
QPushButton[role=link] {{ background: transparent; border: none; color: {ACCENT}; padding: 2px 3px; }}
QPushButton[role=link]:hover, QPushButton[role=link]:focus {{ color: {TEXT}; }}
QPushButton[role=link]:checked {{ color: {TEXT}; background: #1b3a44; }}
QPushButton[role=link]:disabled {{ color: {DISABLED}; }}
QPushButton[role=stop] {{ background: #c9372f; border: none; color: white; font-size: 13px; font-weight: 600;
    padding: 9px 16px; }}
QPushButton[role=stop]:hover {{ background: #e2463d; }}
QToolButton[role=page] {{ border: none; border-radius: 6px; color: {MUTED}; font-size: 11px; padding: 8px 0 6px 0; }}
QToolButton[role=page]:hover {{ background: {FIELD}; }}
QToolButton[role=page]:focus {{ color: {TEXT}; }}
QToolButton[role=page]:checked {{ background: #1b3a44; color: {TEXT}; }}

QFileDialog QToolButton {{ background: {DISABLED}; border-radius: 4px; padding: 3px; }}
QLineEdit {{ background: {FIELD}; border: 1px solid {FIELD}; border-radius: 4px; padding: 3px 5px; }}
QLineEdit:focus {{ border-color: {ACCENT}; }}
QLineEdit:disabled {{ color: {DISABLED}; }}
QComboBox {{ background: {FIELD}; border: 1px solid {FIELD}; border-radius: 4px; padding: 3px 20px 3px 7px;
    combobox-popup: 0; }}
QComboBox:hover, QComboBox:focus {{ border-color: {DISABLED}; }}
QComboBox::drop-down {{ border: none; width: 0; }}
QComboBox QAbstractItemView {{ background: {FIELD}; border: 1px solid {BORDER}; outline: none; }}
QComboBox QAbstractItemView::item {{ padding: 5px; }}
QComboBox QAbstractItemView::item:selected {{ background: #25606e; }}
QMenu {{ background: {FIELD}; border: 1px solid {BORDER}; padding: 4px; }}
QMenu::item {{ padding: 6px 18px; border-radius: 4px; }}
QMenu::item:disabled {{ color: {DISABLED}; }}
QMenu::item:selected {{ background: #1b3a44; }}
QCheckBox {{ padding: 3px 0; outline: none; }}
QCheckBox::indicator {{ width: 12px; height: 12px; border: 1px solid {DISABLED}; border-radius: 3px; }}
QCheckBox::indicator:checked {{ background: {ACCENT}; border-color: {ACCENT}; }}
QCheckBox::indicator:focus {{ border-color: {TEXT}; }}
QProgressBar {{ background: {FIELD}; border: none; border-radius: 3px; min-height: 6px; max-height: 6px; }}
QProgressBar::chunk {{ background: {ACCENT}; border-radius: 3px; }}
QSlider::groove:horizontal {{ height: 4px; background: {BORDER}; border-radius: 2px; }}
QSlider::handle:horizontal {{ width: 14px; margin: -5px 0; background: {ACCENT}; border-radius: 7px; }}
QSlider::handle:horizontal:disabled {{ background: {DISABLED}; }}
QSplitter::handle {{ background: transparent; }}
QScrollBar {{ background: transparent; }}
QScrollBar:vertical {{ width: 8px; }}
QScrollBar:horizontal {{ height: 8px; }}
QScrollBar::handle {{ background: {BORDER}; border-radius: 4px; min-height: 24px; min-width: 24px; }}
QScrollBar::add-line, QScrollBar::sub-line {{ width: 0; height: 0; }}
QScrollBar::add-page, QScrollBar::sub-page {{ background: transparent; }}
QTabWidget::pane {{ border: none; margin-top: 6px; }}
QTabBar::tab {{ color: {MUTED}; padding: 5px 8px; border-bottom: 2px solid transparent; }}
QTabBar::tab:selected {{ color: {TEXT}; border-color: {ACCENT}; }}
QTableView {{ background: transparent; border: none; outline: none; selection-background-color: #1b3a44;
    selection-color: {TEXT}; }}
QTableView::item {{ padding: 0 3px 0 5px; border-bottom: 1px solid {FIELD}; }}
QTableView::item:selected {{ background: #1b3a44; }}
QHeaderView {{ background: transparent; }}
QHeaderView::section {{ background: transparent; color: {MUTED}; border: none; border-bottom: 1px solid {BORDER};
    padding: 4px 0 4px 7px; font-size: 11px; }}
"""

# SVG path data on a 24 x 24 grid.
_ICON_PATHS = {
    "logo": "M12 3a9 9 0 1 0 .01 0 M12 9a3 3 0 1 0 .01 0 M12 3v3 M4.2 16.5l2.6-1.5 M19.8 16.5l-2.6-1.5",
    "setup": "M4 7h9 M17 7h3 M15 5a2 2 0 1 0 .01 0 M4 17h3 M11 17h9 M9 15a2 2 0 1 0 .01 0",
    "scan": "M4 8V4h4 M16 4h4v4 M20 16v4h-4 M8 20H4v-4 M12 8a4 4 0 1 0 .01 0",
    "results": "M12 3l8 4.5v9L12 21l-8-4.5v-9z M4 7.5l8 4.5l8-4.5 M12 12v9",
    "library": "M3 6h6l2 2h10v11H3z",
    "study": "M4 5h16v14H4z M4 10h16 M4 14.5h16 M10 5v14 M15 5v14",
    "calibrate": "M12 5a7 7 0 1 0 .01 0 M12 2v6 M12 16v6 M2 12h6 M16 12h6",
    "qc": "M12 3l8 3v6c0 4-3 7.5-8 9c-5-1.5-8-5-8-9V6z M8.5 12l2.5 2.5l4.5-5",
    "train": "M4 4v16h16 M7 6c2 9 5 10 13 11",
}


def create_icon(name: str, color: str = MUTED, checked_color: str = ACCENT) -> QIcon:
    icon = QIcon()
    for stroke, state in ((color, QIcon.State.Off), (checked_color, QIcon.State.On)):
        svg = (
            f'<svg viewBox="0 0 24 24"><path d="{_ICON_PATHS[name]}" fill="none" stroke="{stroke}" stroke-width="1.6" '
            'stroke-linecap="round" stroke-linejoin="round"/></svg>'
        )
        for size in (24, 48, 96):
            pixmap = QPixmap(size, size)
            pixmap.fill(Qt.GlobalColor.transparent)
            with QPainter(pixmap) as painter:
                QSvgRenderer(QByteArray(svg.encode())).render(painter)
            icon.addPixmap(pixmap, QIcon.Mode.Normal, state)
    return icon


def set_style_role[W: QWidget](widget: W, role: str) -> W:
    """Set the `role` property that the style sheet selects on, and return `widget`."""
    if widget.property("role") != role:
        widget.setProperty("role", role)
        widget.style().unpolish(widget)
        widget.style().polish(widget)
    return widget


def apply_theme(application: QApplication) -> None:
    if application.styleSheet() == _STYLE_SHEET:
        return
    roles = QPalette.ColorRole
    palette = QPalette(QColor(FIELD), QColor(WINDOW))
    for role in (roles.WindowText, roles.Text, roles.ButtonText, roles.HighlightedText):
        palette.setColor(role, QColor(TEXT))
        palette.setColor(QPalette.ColorGroup.Disabled, role, QColor(DISABLED))
    for role, color in ((roles.Base, FIELD), (roles.Highlight, "#25606e"), (roles.PlaceholderText, DISABLED)):
        palette.setColor(role, QColor(color))
    application.setStyle("Fusion")
    application.setPalette(palette)
    application.setStyleSheet(_STYLE_SHEET)
    application.setWindowIcon(create_icon("logo", ACCENT))
    pg.setConfigOptions(foreground=MUTED, antialias=True)
