"""Serve the ring: take steps from links, compute them on one thread, and pass them on."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NoReturn

import torch
from torch import Tensor

from server.pages import PageTable
from server.scheduler import RefusedError, Scheduler, Session, Work
from swarm_core.blocks import format_blocks
from swarm_core.errors import first_line
from swarm_core.models.checkpoint import Checkpoint
from swarm_core.models.skeleton import context_length
from swarm_core.net.link import Link
from swarm_core.net.node import Node
from swarm_core.protocol.frames import ProtocolError, decode_rows
from swarm_core.protocol.messages import (
    Answers,
    Attach,
    Batch,
    Close,
    Failure,
    Load,
    Message,
    Open,
    Problem,
    Route,
    Step,
)
from swarm_core.runners.interface import Runner, Segment

log = logging.getLogger(__name__)


class Service:
    def __init__(self, node: Node, checkpoint: Checkpoint, runner: Runner, thread: Executor) -> None:
        self._node, self._runner, self._thread = node, runner, thread
        self._fingerprint = checkpoint.fingerprint
        self._width, self._context = checkpoint.config.hidden_size, context_length(checkpoint.config)
        self._scheduler = Scheduler(PageTable(runner.store.count, runner.store.release))
        self._gateways: dict[str, Link] = {}
        self._neighbours: dict[str, Link] = {}
        self._arrival = asyncio.Event()

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        while True:
            self._arrival.clear()
            batch = self._scheduler.start_pass(lambda session, why: self._refuse(session.gateway, session.id, why))
            if not batch:
                await self._arrival.wait()
                continue
            try:
                self._pass_on(batch, await loop.run_in_executor(self._thread, self._compute, batch))
            except Exception as error:
                log.exception("A pass failed")
                for work in batch:
                    self._abandon(work.session, self._node.id, first_line(error))
            finally:
                self._scheduler.end_pass()

    def on_message(self, link: Link, message: Message, payload: bytearray) -> None:
        match message:
            case Batch(gateway, route, steps):
                for step, rows in zip(steps, decode_rows(payload, [s.size for s in steps], self._width), strict=True):
                    try:
                        self._scheduler.submit(Work(self._session_for(step, gateway, route), step, rows))
                    except RefusedError as refusal:
                        self._refuse(gateway, step.session, refusal)
                self._arrival.set()
            case Open():
                try:
                    self._open(message)
                except RefusedError as refusal:
                    self._refuse(message.gateway, message.session, refusal)
            case Close(session):
                self._scheduler.close(session)
            case Attach():
                self._attach(link)
            case _:
                raise ProtocolError(f"a server takes no {type(message).__name__}")

    def on_close(self, link: Link) -> None:
        sessions = list(self._scheduler.sessions.values())
        if self._gateways.get(link.peer) is link:
            del self._gateways[link.peer]
            for session in sessions:
                if session.gateway == link.peer:
                    self._scheduler.close(session.id)
        elif self._neighbours.get(link.peer) is link:
            del self._neighbours[link.peer]
            for session in sessions:
                if len(session.route) > 1 and session.route[1].peer == link.peer:
                    self._abandon(session, link.peer, f"the server before it found that {link.closed_because}")

    def _attach(self, link: Link) -> None:
        earlier = self._gateways.get(link.peer)
        if earlier and earlier is not link:
            earlier.close("it opened another link")
            self.on_close(earlier)
        self._gateways[link.peer] = link
        link.send(Load(len(self._scheduler.sessions), self._scheduler.pages.used))

    def _open(self, message: Open) -> None:
        if message.gateway not in self._gateways:
            return  # It is gone, so nobody would close the session, or hear a refusal.
        hop, span = message.route[0], self._runner.span
        if message.fingerprint != self._fingerprint:
            raise RefusedError(Problem.BAD_REQUEST, "it holds another checkpoint")
        if not span.start <= hop.start < hop.end <= span.stop:
            raise RefusedError(Problem.BAD_REQUEST, f"it holds {format_blocks(span)}, not {format_blocks(hop.blocks)}")
        self._scheduler.open(Session(message.session, message.gateway, message.route))
        if onward := message.route[1:]:
            self._neighbour(onward[0].peer).send(Open(message.session, message.gateway, message.fingerprint, onward))

    def _session_for(self, step: Step, gateway: str, route: Route) -> Session:
        session = self._scheduler.sessions.get(step.session)
        if session is None or session.gateway != gateway:
            raise RefusedError(Problem.EVICTED, "it has no such session")
        if route != session.route or step.keep > step.size or step.start + step.size > self._context:
            raise RefusedError(Problem.BAD_REQUEST, "a step does not fit its session's route or the model's context")
        return session

    def _compute(self, batch: list[Work]) -> Sequence[Tensor]:
        segments = [Segment(work.step.start, work.step.size, work.session.pages) for work in batch]
        hidden = self._runner.run(torch.cat([work.rows for work in batch]), segments, batch[0].session.route[0].blocks)
        return hidden.split_with_sizes([segment.size for segment in segments])

    def _pass_on(self, batch: list[Work], outputs: Sequence[Tensor]) -> None:
        """One frame for each destination, since a batch that splits makes the next hop read its weights twice."""
        frames: defaultdict[tuple[str, Route], dict[Step, Tensor]] = defaultdict(dict)
        for work, rows in zip(batch, outputs, strict=True):
            if work.session.id in self._scheduler.sessions:
                frames[work.session.gateway, work.session.route[1:]][work.step] = rows
        for (gateway, onward), steps in frames.items():
            if onward:
                self._neighbour(onward[0].peer).send(Batch(gateway, onward, list(steps)), list(steps.values()))
            else:
                kept = [rows[step.size - step.keep :] for step, rows in steps.items()]
                self._gateways[gateway].send(Answers(list(steps)), kept)

    def _neighbour(self, peer: str) -> Link:
        if peer not in self._neighbours:
            self._neighbours[peer] = self._node.dial(peer, self)
        return self._neighbours[peer]

    def _refuse(self, gateway: str, session_id: bytes, refusal: RefusedError) -> None:
        if link := self._gateways.get(gateway):
            link.send(Failure(session_id, refusal.problem, self._node.id, str(refusal)))

    def _abandon(self, session: Session, peer: str, detail: str) -> None:
        self._scheduler.close(session.id)
        if link := self._gateways.get(session.gateway):
            link.send(Failure(session.id, Problem.FAULT, peer, detail))
