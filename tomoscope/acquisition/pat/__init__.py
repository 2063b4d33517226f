"""PAT acquisition: rig, runner and planner."""
