"""Forward and backward passes for training. They need no session: the caller keeps each piece's input, and asks
one server at a time, so any server that holds a piece can stand in for a lost one.
"""

import asyncio
import time
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from torch import Tensor

from swarm_core.blocks import format_blocks
from swarm_core.errors import UnavailableError
from swarm_core.protocol.frames import MAX_PAYLOAD_BYTES
from swarm_core.protocol.messages import MAX_DERIVED_BLOCKS, MAX_DERIVED_TOKENS, Derive, Derived, Hop, Problem, Route
from swarm_core.protocol.rows import decode_rows
from swarm_core.routing.roster import Roster
from swarm_core.tasks import within

ANSWER_S = 1800
MAX_FAILURES = 8


class Piece(NamedTuple):
    blocks: range
    hidden: Tensor  # Their input, [sequences, tokens, width].


class Deriving:
    def __init__(self, roster: Roster, fingerprint: str, width: int, find: Callable[[range, str], Route | None]):
        """`find` gives a route for some blocks and an adapter."""
        self._roster, self._fingerprint, self._width, self._find = roster, fingerprint, width, find
        self.most_tokens = min(MAX_DERIVED_TOKENS, MAX_PAYLOAD_BYTES // (8 * width))  # In one call.
        self._serials = count()
        self._asked: dict[tuple[str, int], tuple[int, asyncio.Future[Tensor | Derived]]] = {}

    async def forward(self, whole: Piece, adapter: str, patience: float) -> tuple[Tensor, list[Piece]]:
        """The output, and what `backward` needs. `patience` is the wait for a block that has no server."""
        (blocks, hidden), pieces = whole, []
        while blocks:
            done, output = await self._advance(Piece(blocks, hidden), None, adapter, patience)
            pieces.append(Piece(done, hidden))
            blocks, hidden = blocks[len(done) :], output
        return hidden, pieces

    async def backward(self, pieces: list[Piece], gradient: Tensor, adapter: str, patience: float) -> Tensor:
        left = list(pieces)
        while left:
            piece = left.pop()
            done, result = await self._advance(piece, gradient, adapter, patience)
            if done == piece.blocks:
                gradient = result
            else:  # No one server holds the piece any more.
                left += [Piece(done, piece.hidden), Piece(piece.blocks[len(done) :], result)]
        return gradient

    def on_answer(self, peer: str, answer: Derived, payload: bytearray) -> None:
        rows, future = self._asked.get((peer, answer.serial), (0, None))
        if future and not future.done():
            future.set_result(answer if answer.problem else decode_rows(payload, [(rows, "float32")], self._width)[0])

    def on_loss(self, peer: str, why: str) -> None:
        for asked, serial in self._asked:
            if asked == peer:
                self.on_answer(peer, Derived(serial, Problem.CUT, why), bytearray())

    async def _advance(
        self, piece: Piece, gradient: Tensor | None, adapter: str, patience: float
    ) -> tuple[range, Tensor]:
        """The first blocks that one server takes, and their output. If that is all of them, it goes backward."""
        for failures in range(MAX_FAILURES):
            await asyncio.sleep(0.1 * (2**failures - 2) if failures else 0)
            hop = await self._first_hop(piece.blocks[:MAX_DERIVED_BLOCKS], adapter, patience)
            tensors = (
                [piece.hidden, gradient] if gradient is not None and hop.blocks == piece.blocks else [piece.hidden]
            )
            answer = await self._ask(hop, tensors, adapter)
            if isinstance(answer, Tensor):
                return hop.blocks, answer.view_as(piece.hidden)
            self._roster.health.failed(hop.peer, time.monotonic())
            detail = answer.detail
        raise UnavailableError(f"Server {hop.peer} keeps failing: {detail}. See its log.")

    async def _first_hop(self, blocks: range, adapter: str, patience: float) -> Hop:
        deadline = time.monotonic() + patience
        while (route := self._find(blocks, adapter)) is None:
            if time.monotonic() >= deadline:
                raise UnavailableError(f"Some of blocks {format_blocks(blocks)} have no server. Start one.")
            await asyncio.sleep(0.1)
        return route[0]

    async def _ask(self, hop: Hop, tensors: list[Tensor], adapter: str) -> Tensor | Derived:
        (sequences, length, _), serial = tensors[0].shape, next(self._serials)
        answer: asyncio.Future[Tensor | Derived] = asyncio.get_running_loop().create_future()
        self._asked[hop.peer, serial] = (sequences * length, answer)
        request = Derive(serial, self._fingerprint, hop.start, hop.end, sequences, length, len(tensors) > 1, adapter)
        self._roster.send(hop.peer, request, tensors)
        try:
            return await within(ANSWER_S, answer)
        except TimeoutError:
            return Derived(serial, Problem.FAULT, f"it gave no answer in {ANSWER_S} s")
        finally:
            del self._asked[hop.peer, serial]
