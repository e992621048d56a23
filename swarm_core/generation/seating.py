"""Give a waiting job a session: one from the pool, a fork of one, or a new one."""

from enum import Enum, auto

from swarm_core.generation.jobs import Job
from swarm_core.sessions.pool import Entry
from swarm_core.sessions.ring import Ring

WORTH_REUSING = 8  # Tokens.


class Wait(Enum):
    FOR_SERVER = auto()
    FOR_ROOM = auto()
    FOR_PREFILL = auto()  # Another request is computing the same tokens.


def seat(job: Job, ring: Ring) -> Entry | Wait:
    pool, owner, typing, adapter = job.tenant
    if job.leader and job.leader[0] in pool.entries and _is_coming(*job.leader):
        return Wait.FOR_PREFILL

    def is_worth(length: int, beyond: int) -> bool:
        return length > beyond and (length - beyond >= WORTH_REUSING or length == job.first_row)

    matches = pool.matches(job.tokens, job.first_row, owner, adapter)
    held = {entry: min(length, entry.session.held) for entry, length in matches.items()}
    best = max(held.values(), default=0)
    # A cancelled keystroke's session is free as soon as the lap that is under way ends.
    coming = [
        (entry, length)
        for entry, length in matches.items()
        if (is_worth(length, best) and _is_coming(entry, length)) or (entry.leaving and length >= max(best, 1))
    ]
    job.leader = max(coming, key=lambda match: match[1], default=None)
    if job.leader:
        return Wait.FOR_PREFILL

    # The best on each route: the longest, and of those one that needs no fork.
    ranked = sorted(held, key=lambda entry: (held[entry], entry.idle_since is not None, -entry.session.confirmed))
    sources = {entry.session.route: entry for entry in ranked if is_worth(held[entry], 0)}
    warm = {entry.session: held[entry] for entry in sources.values()}
    start = ring.choose(len(job.tokens), job.max_length, warm, adapter)
    if start is None or not start.has_room:
        return Wait.FOR_ROOM if start else Wait.FOR_SERVER
    source = sources[start.route] if start.cached else None
    if source is None:
        session = ring.open(start.route, adapter)
    elif pool.may_take(source, start.cached, typing):
        pool.entries.remove(source)
        session = source.session
        session.roll_back(start.cached)
    else:
        session = source.session.fork(start.cached)
    ring.reserve(session, len(job.tokens))
    entry = Entry(session, job.tokens, owner, typing)
    pool.entries.append(entry)
    return entry


def _is_coming(entry: Entry, length: int) -> bool:
    return entry.idle_since is None and (entry.leaving or entry.session.held < length)
