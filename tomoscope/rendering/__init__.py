"""How results are displayed, shared by the window, the command line, exports and reports. Nothing here uses Qt."""
