"""Prefill's and decode's logs side by side: which failed first, and what is known of a transfer's peer."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

from pdctl.doctor.catalog import find_rule
from pdctl.doctor.hits import Hit, order
from pdctl.doctor.log_timeline import Timeline

# A peer sees a connection drop a moment before the process that failed has logged why.
_LOGGING_DELAY = timedelta(seconds=5)
# Each engine adds a suffix of its own to the id that the proxy gave.
_REQUEST = re.compile(r"cmpl-\w{6,64}")
_ASK = (
    "The other side may have died: read its log, and restart it if so. Doctor lines the two logs up if it is "
    "given both. If it is running:"
)


def line_up(roots: list[Hit], timelines: Sequence[Timeline]) -> list[Hit]:
    """The findings, with each transfer fault under the peer's failure that it follows from."""
    # An environment report or a command is nobody's peer.
    logs = [log for log in timelines if log.role or log.deaths or set(log.phases.values()) != {"unknown"}]
    for fault in [hit for hit in roots if hit.rule.involves_peer and hit.timeline and not hit.is_harmless]:
        peers = [log for log in logs if _is_peer(log, fault)]
        cause = next(filter(None, (_failure(peer, fault, roots) for peer in peers)), None)
        if cause:
            cause.evidence.append(_sequence(cause, fault))
            cause.absorb(fault)
            roots = [*(hit for hit in roots if hit not in (fault, cause)), cause]
        else:
            fault.about_peer = " ".join([*(_state(peer, fault, roots) for peer in peers)]) or _ASK
    minor = {hit for hit in roots if len(logs) > 1 and hit.is_logged_error and _was_served_past(hit)}
    return _earliest_first(sorted(roots, key=lambda hit: (order(hit)[0], hit in minor, order(hit))))


def _is_peer(log: Timeline, fault: Hit) -> bool:
    assert fault.timeline
    return log is not fault.timeline and (log.role is None or log.role != fault.timeline.role)


def _time(hit: Hit) -> datetime | None:
    return hit.timeline.time_of(hit.position) if hit.timeline else None


def _failure(peer: Timeline, fault: Hit, roots: Sequence[Hit]) -> Hit | None:
    """The peer's own error or shutdown, unless the times show that it came after the fault."""
    candidates = [hit for hit in roots if hit.timeline is peer and hit.severity == "error"]
    candidates = [hit for hit in candidates if not hit.rule.involves_peer and not _was_served_past(hit)]
    seen = _time(fault)
    if seen and peer.last_ready >= 0 and (peer.time_of(peer.last_ready) or seen) < seen:
        candidates = [hit for hit in candidates if hit.position > peer.last_ready]  # it has come back since
    if peer.stopped >= 0 and seen and peer.time_of(peer.stopped):
        evidence = [peer.lines[peer.stopped].text]
        candidates.append(Hit(find_rule("peer-stopped"), fault.severity, evidence, {}, peer, peer.stopped))
    for hit in candidates:
        failed = _time(hit)
        delay = timedelta() if hit.position == peer.stopped else _LOGGING_DELAY
        if not (failed and seen) or failed <= seen + delay:
            return hit
    return None


def _was_served_past(hit: Hit) -> bool:
    """An error that failed one request, in a server that went on, is no failure of that side."""
    assert hit.timeline
    return hit.timeline.outlived(hit.position) and not hit.rule.degrades


def _sequence(cause: Hit, fault: Hit) -> str:
    assert cause.timeline and fault.timeline
    first, second = _name(cause.timeline), _name(fault.timeline)
    failed, seen = _time(cause), _time(fault)
    if failed and seen:
        text = f"{first} went first, at {failed:%H:%M:%S}; {second}'s transfer failed at {seen:%H:%M:%S}"
    else:
        text = f"{second}'s transfer probably failed because of this in {first}; a log shows no times"
    request = _shared_request(cause.timeline, fault)
    return f"{text}. Both logs show request {request}" if request else text


def _state(peer: Timeline, fault: Hit, roots: Sequence[Hit]) -> str:
    """What the peer's log shows, where it holds no cause."""
    name, seen = _name(peer), _time(fault)
    request = _shared_request(peer, fault)
    got = f"The request {request} reached {name}. " if request else ""
    if any(hit.timeline is peer and hit.rule.involves_peer for hit in roots):
        return f"{got}Both sides report a transfer fault, so both were running."
    following = next((at for at in peer.lines if seen and (peer.time_of(at) or seen) > seen), None)
    if following is not None and peer.phases[following] == "starting":
        return f"{got}The log of {name} shows it starting after this, so it was down. If it fails again:"
    if following is not None:
        return f"{got}The log of {name} goes on after this, so it was running."
    return (
        f"{got}The log of {name} ends before this with no error, so it may have been killed: see whether it "
        "still runs. If it does:"
    )


def _shared_request(peer: Timeline, fault: Hit) -> str:
    named = {found for text in (*fault.evidence, *fault.consequences) for found in _REQUEST.findall(text)}
    own = (found for line in peer.lines.values() for found in _REQUEST.findall(line.text))
    return next((found for found in own if found in named), "")


def _earliest_first(roots: list[Hit]) -> list[Hit]:
    """Of several logs with errors of their own, the one that failed first leads."""
    failures = [hit for hit in roots if hit.is_logged_error and not _was_served_past(hit)]
    firsts = {hit.timeline: hit for hit in reversed(failures)}
    timed = sorted(((time, hit) for hit in firsts.values() if (time := _time(hit))), key=lambda each: each[0])
    if len(timed) < 2 or timed[0][0] == timed[1][0]:
        return roots
    (time, first), (later, second) = timed[:2]
    assert first.timeline and second.timeline
    names = _name(first.timeline), _name(second.timeline)
    first.evidence.append(f"{names[0]} failed first, at {time:%H:%M:%S}; {names[1]} at {later:%H:%M:%S}")
    return [first, *(hit for hit in roots if hit is not first)]


def _name(timeline: Timeline) -> str:
    role = timeline.role
    if role is None or role in timeline.name.lower():
        return timeline.name or "the first log"
    return f"{role} ({timeline.name})" if timeline.name else role
