"""FMT acquisition: rig, runner, planner and auto-exposure."""
