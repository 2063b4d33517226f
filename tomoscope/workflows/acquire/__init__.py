"""Acquiring a scan: planning, running, monitoring and diagnosing a rig."""
