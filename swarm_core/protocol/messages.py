"""What gateways and servers say to each other. Decoding checks every type and bound written here."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

VERSION = 1
MAX_STEP_TOKENS = 512

Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Rows = Annotated[int, Meta(ge=0, le=MAX_STEP_TOKENS)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
SessionId = Annotated[bytes, Meta(min_length=16, max_length=16)]


class Hop(Struct, frozen=True):
    peer: Name
    start: Count
    end: Count

    @property
    def blocks(self) -> range:
        return range(self.start, self.end)


# The hops still to go. The first is the receiver's.
Route = Annotated[tuple[Hop, ...], Meta(min_length=1, max_length=256)]


class Step(Struct, frozen=True):
    """Cut the session's cache back to `start`, then compute `size` tokens."""

    session: SessionId
    serial: Count  # Tells this step's answer from that of an earlier try.
    start: Count
    size: Rows
    keep: Rows  # How many of the last rows the gateway wants back.


class Problem(StrEnum):
    FULL = "full"  # No room now. The session stands, cut back to the step's start.
    EVICTED = "evicted"  # The session is unknown, or holds less than the step's start.
    BAD_REQUEST = "bad request"
    FAULT = "fault"  # The peer failed, or can't be reached.


class Heartbeat(Struct, tag=True):
    """Sent both ways on every link."""


class Attach(Struct, tag=True):
    """From a gateway: answer me on this link, and free my sessions when it closes. Answered with Load."""


class Load(Struct, tag=True):
    sessions: Count
    pages_used: Count


class Open(Struct, tag=True):
    """Goes round the ring ahead of the session's steps."""

    session: SessionId
    gateway: Name
    fingerprint: Name
    route: Route


class Batch(Struct, tag=True):
    """The payload is the steps' activations, one after another."""

    gateway: Name
    route: Route
    steps: list[Step]


class Answers(Struct, tag=True):
    """From a route's last hop. The payload is each step's `keep` rows."""

    steps: list[Step]


class Close(Struct, tag=True):
    """From the gateway straight to every hop, so that it overtakes queued steps."""

    session: SessionId


class Failure(Struct, tag=True):
    """From any hop straight to the gateway. It ends all of the session's steps in flight."""

    session: SessionId
    problem: Problem
    peer: Name  # The one at fault, which may be the sender's neighbour.
    detail: Annotated[str, Meta(max_length=1000)]


Message = Heartbeat | Attach | Load | Open | Batch | Answers | Close | Failure


class ServerRecord(Struct, frozen=True):
    """What a server publishes in the DHT, under its peer id."""

    model: Name  # A hub id, or a folder's last name. Never a path.
    commit: Annotated[str, Meta(pattern=r"\A[0-9a-f]{40}\Z")] | None  # None for a folder.
    fingerprint: Name
    start: Count
    end: Count
    cache_tokens: Count

    @property
    def span(self) -> range:
        return range(self.start, self.end)
