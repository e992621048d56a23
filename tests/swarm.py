"""Swarms inside the test's own process, on real daemons and links, with the servers' insides in view."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import GenerationConfig

from server.service import Service
from swarm_core.generation.engine import Engine
from swarm_core.generation.sampling import Sampler, sampling_config
from swarm_core.kernels.attention import PAGE_TOKENS
from swarm_core.kernels.team import Team
from swarm_core.models.ends import Ends
from swarm_core.net.addresses import Listening
from swarm_core.net.invite import Invite, read_invite
from swarm_core.net.node import join_swarm
from swarm_core.protocol.messages import Attach, ServerRecord
from swarm_core.routing.directory import read_directory
from swarm_core.runners.fused import FusedRunner
from swarm_core.runners.interface import Hardware
from swarm_core.sessions.ring import Ring

TEAM = Team(1)


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Inbox:
    """A link's listener that queues what it hears. None means that the link closed."""

    def __init__(self):
        self._heard = asyncio.Queue()

    def on_message(self, link, message, payload):
        self._heard.put_nowait(message)

    def on_close(self, link):
        self._heard.put_nowait(None)

    async def next(self):
        return await asyncio.wait_for(self._heard.get(), 30)


class WatchedRunner(FusedRunner):
    def __init__(self, *arguments):
        self.passes, self.error, self.gate = [], None, threading.Event()
        self.gate.set()
        super().__init__(*arguments)
        self.passes.clear()

    def run(self, hidden, segments, blocks):
        self.passes.append([segment.size for segment in segments])
        assert self.gate.wait(30)
        if self.error:
            raise self.error
        return super().run(hidden, segments, blocks)


class Server:
    def __init__(self, node, checkpoint, span, pages):
        self.node = node
        self.runner = WatchedRunner(checkpoint, span, Hardware(torch.device("cpu"), torch.float32, TEAM, 16 << 20))
        self.runner.store.count = pages
        self.service = Service(node, checkpoint, self.runner, ThreadPoolExecutor(1))
        self.record = ServerRecord("m", None, checkpoint.fingerprint, span.start, span.stop, pages * PAGE_TOKENS)
        node.accept(self.service)

    @property
    def held(self):
        scheduler = self.service._scheduler
        return len(scheduler.sessions), scheduler.pages.used

    def kill(self):
        self.node._daemon._child.kill()


class Gateway:
    def __init__(self, node, checkpoint):
        self.node, self.ends = node, Ends(checkpoint, TEAM)
        self.ring = Ring(node, checkpoint.fingerprint, self.ends.width)
        self.engine = Engine("m", self.ends, self.ring, ThreadPoolExecutor(1))

    def stream(self, prompt, count, sampler=None):
        greedy = sampling_config(GenerationConfig(), 0, None)
        return self.engine.generate(prompt, count, sampler or Sampler(self.ends.model, greedy, len(prompt), None), ())

    async def generate(self, *arguments):
        return [token.id async for token in self.stream(*arguments)]


class Swarm(contextlib.AsyncExitStack):
    def __init__(self, checkpoint):
        super().__init__()
        self.checkpoint, self.invite, self.servers = checkpoint, Invite(), []

    async def node(self, listens=True):
        node = await self.enter_async_context(join_swarm(self.invite, Listening() if listens else None))
        self.invite = self.invite if self.invite.addresses else node.invite
        return node

    async def serve(self, *spans, pages=64):
        for span in spans:
            self.servers.append(Server(await self.node(), self.checkpoint, range(*span), pages))
            self.callback(asyncio.create_task(self.servers[-1].service.run()).cancel)
        return self.servers[-len(spans) :]

    async def gateway(self):
        gateway = Gateway(await self.node(listens=False), self.checkpoint)
        self.callback(asyncio.create_task(gateway.engine.run()).cancel)
        gateway.ring.meet({server.node.id: server.record for server in self.servers})
        await until(lambda: len(gateway.ring.servers) == len(self.servers))
        return gateway

    async def emptied(self):
        await until(lambda: all(server.held == (0, 0) for server in self.servers))


@contextlib.contextmanager
def read_loads(invite_file):
    """Gives a function that asks each server of a running swarm what it holds."""
    inbox, stack = Inbox(), contextlib.AsyncExitStack()

    async def connect():
        node = await stack.enter_async_context(join_swarm(read_invite(str(invite_file)), None))
        return [node.dial(peer, inbox) for peer in await read_directory(node)]

    async def ask():
        for link in links:
            link.send(Attach())
        return [await inbox.next() for _ in links]

    with asyncio.Runner() as loop:
        try:
            links = loop.run(connect())
            yield lambda: loop.run(ask())
        finally:
            loop.run(stack.aclose())
