"""Light control, the watchdog process and rig locks."""
