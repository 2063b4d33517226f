from tomoscope.gui.widgets.message_bar import MessageBar


def test_info_message_never_evicts_an_error_or_a_warning(qtbot):
    message_bar = MessageBar()
    qtbot.addWidget(message_bar)
    message_bar.show_message("a", "error")
    message_bar.show_message("b", "error")
    message_bar.show_message("c", "warning")
    for text in ("d", "e"):
        message_bar.show_message(text, "info")
        assert list(message_bar.banners) == ["a", "b", "c", text]
    message_bar.show_message("f", "error")
    assert list(message_bar.banners) == ["a", "b", "f"]
