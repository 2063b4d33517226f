"""Assigns each scan its day, its dosing and its visit, which are the keys for averaging."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from statistics import fmean

from tomoscope.core.parsing.quantities import parse_timepoint_s
from tomoscope.workflows.study.design import get_timepoint_key
from tomoscope.workflows.study.model import Dosing, StudyScan, Visit

# Scans without a label are repeats of one visit if they start within this time, or this fraction of the time since
# injection if that is known.
_MAX_REPEAT_INTERVAL = timedelta(minutes=15)
_MAX_REPEAT_FRACTION = 0.1
_MIN_ELAPSED_TOLERANCE_S = 120


def assign_timeline(animals: Sequence[Sequence[StudyScan]]) -> list[StudyScan]:
    """Return all scans with `day`, `visit` and the dosing set. Each animal's scans are in the order of its history."""
    members = [member for scans in animals for member in _assign_sessions(list(_assign_dosing(_assign_days(scans))))]
    visits = _list_labelled_visits(members) | _list_timed_visits(members)
    return [replace(member, visit=visits.get(member.name, member.visit)) for member in members]


def get_elapsed_s(member: StudyScan) -> float | None:
    """Return the time from the injection to the scan's start, or None if it is not known."""
    time_zero_s = member.quantification.time_zero_s
    return None if time_zero_s is None else -time_zero_s


def _assign_days(members: Sequence[StudyScan]) -> Iterator[StudyScan]:
    """Yield `members` with `day` counted from the earliest. A single scan has day 0, even if undated."""
    first_created = min((member.design.created for member in members if member.design.created), default=None)
    for member in members:
        if first_created and member.design.created:
            yield replace(member, day=round((member.design.created - first_created) / timedelta(days=1)))
        else:
            yield replace(member, day=0 if len(members) == 1 else None)


def _assign_dosing(members: Iterator[StudyScan]) -> Iterator[StudyScan]:
    dosing = Dosing()
    for member in members:
        previous_dosing = replace(dosing if member.design.created else Dosing(), probe=member.sample.probe.strip())
        has_injection = member.design.logged_injection_s is not None
        dosing = replace(
            previous_dosing,
            dose=member.sample.dose.strip(),
            injection_count=previous_dosing.injection_count + has_injection,
        )
        yield replace(member, dosing=dosing, dosing_before_injection=previous_dosing if has_injection else None)


def _assign_sessions(members: Sequence[StudyScan]) -> Iterator[StudyScan]:
    """Number the separate sessions that one animal has on one day with one dosing."""
    starts_by_key: dict[tuple[object, ...], list[datetime]] = defaultdict(list)
    for member in members:
        session_starts = starts_by_key[member.day, member.dosing, member.design.timepoint, member.design.modality]
        created = member.design.created
        if created and (not session_starts or created - session_starts[-1] > _MAX_REPEAT_INTERVAL):
            session_starts.append(created)
        session_number = max(len(session_starts), 1)
        yield replace(
            member,
            visit=Visit(("day", member.day, session_number), f"session {session_number}" if session_number > 1 else ""),
        )


def _list_labelled_visits(members: Sequence[StudyScan]) -> dict[str, Visit]:
    """Map labelled `members` to visits. A label without a time uses its scans' mean time since injection."""
    members_by_key = defaultdict(list)
    for member in members:
        if member.design.timepoint:
            members_by_key[get_timepoint_key(member.design.timepoint)].append(member)
    visits: dict[str, Visit] = {}
    for key, labelled_members in members_by_key.items():
        label = labelled_members[0].design.timepoint
        elapsed_s = parse_timepoint_s(label)
        if elapsed_s is None and (
            times_s := [time_s for time_s in map(get_elapsed_s, labelled_members) if time_s is not None]
        ):
            elapsed_s = fmean(times_s)
        visits |= dict.fromkeys((member.name for member in labelled_members), Visit(("label", key), label, elapsed_s))
    return visits


def _list_timed_visits(members: Sequence[StudyScan]) -> dict[str, Visit]:
    """Cluster the scans that have no label and follow an earlier injection by the time since then."""
    timed_scans = sorted(
        (elapsed_s, member.name)
        for member in members
        if not member.design.timepoint
        and member.dosing_before_injection is None
        and (elapsed_s := get_elapsed_s(member)) is not None
    )
    clusters: list[list[tuple[float, str]]] = []
    for elapsed_s, name in timed_scans:
        first_s = clusters[-1][0][0] if clusters else -float("inf")
        if not clusters or elapsed_s - first_s > max(_MAX_REPEAT_FRACTION * abs(first_s), _MIN_ELAPSED_TOLERANCE_S):
            clusters.append([])
        clusters[-1].append((elapsed_s, name))
    visits: dict[str, Visit] = {}
    for index, cluster in enumerate(clusters):
        mean_s = fmean(elapsed_s for elapsed_s, _ in cluster)
        label = f"{mean_s / 60:.0f} min" if abs(mean_s) < 3600 else f"{mean_s / 3600:.3g} h"
        visits |= dict.fromkeys((name for _, name in cluster), Visit(("elapsed", index), label, mean_s))
    return visits
