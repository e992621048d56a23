"""The decoding loop and the servers together: batching, memory, and what happens when things go wrong."""

import asyncio
import signal
import time

import pytest
import torch
from hivemind.p2p import PeerID

from swarm_core.errors import SwarmgateError
from swarm_core.generation import engine as engine_module
from swarm_core.generation.engine import OverloadedError, UnavailableError
from swarm_core.models.checkpoint import open_checkpoint
from swarm_core.net import link as link_module
from swarm_core.net.handshake import GREETING
from swarm_core.net.invite import Invite
from swarm_core.net.node import LINK_PROTOCOL, join_swarm
from swarm_core.net.records import MembersOnly
from swarm_core.protocol.frames import encode_frame
from swarm_core.protocol.messages import VERSION, Answers, Attach, Batch, Hop, Load, Open, Problem, Step
from tests.swarm import Inbox, Swarm, until
from tests.tiny import reference, save_model

THREE = [(0, 1), (1, 3), (3, 4)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def greedy(folder):
    model = reference(folder)
    return lambda tokens, count: model.generate(torch.tensor([tokens]), max_new_tokens=count)[0, len(tokens) :].tolist()


@pytest.fixture
async def swarm(folder):
    async with Swarm(open_checkpoint(str(folder))) as running:
        yield running


def prompt(seed, length):
    return torch.randint(128, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


async def test_batches_stay_together_from_hop_to_hop_and_prefill_is_chunked(swarm, greedy):
    first, second, third = await swarm.serve((0, 2), (1, 3), (3, 4))  # The second runs part of its span.
    gateway = await swarm.gateway()
    prompts = [prompt(seed, 5 + seed) for seed in range(7)] + [prompt(7, 600)]
    replies = await asyncio.gather(*(gateway.generate(tokens, 20) for tokens in prompts))
    assert replies == [greedy(tokens, 20) for tokens in prompts]
    assert first.runner.passes == second.runner.passes == third.runner.passes
    assert [1] * 8 in first.runner.passes
    assert max(map(sum, first.runner.passes)) == engine_module.PREFILL_ALONE
    await swarm.emptied()


async def test_requests_that_outgrow_the_cache_take_turns_across_two_gateways(swarm, greedy):
    await swarm.serve(*THREE, pages=5)
    gateways = [await swarm.gateway(), await swarm.gateway()]
    assert gateways[0].engine.context == 160
    prompts = [prompt(seed, 30) for seed in range(6)]
    replies = await asyncio.gather(*(gateways[i % 2].generate(tokens, 50) for i, tokens in enumerate(prompts)))
    assert replies == [greedy(tokens, 50) for tokens in prompts]
    await swarm.emptied()


@pytest.mark.parametrize("hop", range(3))
async def test_a_cancel_in_the_middle_of_a_pass_frees_every_hop(swarm, greedy, hop):
    held_up = (await swarm.serve(*THREE))[hop]
    gateway = await swarm.gateway()
    held_up.runner.gate.clear()
    request = asyncio.create_task(gateway.generate(prompt(0, 900), 5))
    await until(lambda: held_up.runner.passes)
    request.cancel()
    await until(lambda: held_up.held == (0, 8))  # The pages outlive the session until the runner is done with them.
    held_up.runner.gate.set()
    await swarm.emptied()
    assert len(held_up.runner.passes) == 1
    assert await gateway.generate([1, 2], 5) == greedy([1, 2], 5)


async def test_a_gateway_that_dies_leaves_nothing_on_the_servers(swarm):
    servers = await swarm.serve(*THREE)
    gateway = await swarm.gateway()
    stream = gateway.stream([1, 2, 3], 1500)
    await anext(stream)
    assert all(server.held[1] for server in servers)
    gateway.node._daemon._child.kill()
    await swarm.emptied()
    await stream.aclose()


async def test_a_reply_survives_a_lost_server_if_another_holds_its_blocks(swarm, greedy):
    *_, one, other = await swarm.serve((0, 2), (2, 4), (2, 4))
    gateway = await swarm.gateway()
    stream, tokens = gateway.stream([1, 2, 3], 200), []
    async for token in stream:
        tokens.append(token.id)
        if len(tokens) == 10:
            (one if one.runner.passes else other).kill()
    assert tokens == greedy([1, 2, 3], 200)
    assert one.runner.passes
    assert other.runner.passes
    await swarm.emptied()


async def test_without_a_spare_the_missing_blocks_are_named(swarm):
    _, middle, _ = await swarm.serve(*THREE)
    gateway = await swarm.gateway()
    stream = gateway.stream([1, 2, 3], 1500)
    await anext(stream)
    middle.kill()
    with pytest.raises(UnavailableError, match="No server holds blocks 1:3 of m"):
        [token async for token in stream]
    await swarm.emptied()


async def test_a_server_that_keeps_failing_ends_the_request_and_frees_it(swarm):
    *_, last = await swarm.serve(*THREE)
    gateway = await swarm.gateway()
    last.runner.error = MemoryError("out of memory")
    with pytest.raises(UnavailableError, match="out of memory"):
        await gateway.generate([1, 2, 3], 5)
    assert len(last.runner.passes) == engine_module.MAX_RESTARTS + 1
    await swarm.emptied()


async def test_one_requests_sampling_error_spares_its_batch(swarm, greedy):
    class Broken:
        def pick(self, tokens, logits):
            raise ValueError("the scores are not finite")

    await swarm.serve((0, 4))
    gateway = await swarm.gateway()
    bad, good = await asyncio.gather(
        gateway.generate([1], 5, Broken()), gateway.generate([2], 5), return_exceptions=True
    )
    assert (type(bad), good) == (UnavailableError, greedy([2], 5))


async def test_the_queue_is_bounded_and_a_queued_request_can_be_cancelled(swarm, monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_WAITING", 2)
    (server,) = await swarm.serve((0, 4))
    gateway = await swarm.gateway()
    server.runner.gate.clear()
    running = asyncio.create_task(gateway.generate([1], 1))
    await until(lambda: server.runner.passes)
    cancelled, queued, refused = (asyncio.create_task(gateway.generate([1] * size, 1)) for size in (2, 3, 4))
    with pytest.raises(OverloadedError):
        await refused
    cancelled.cancel()
    server.runner.gate.set()
    await asyncio.gather(running, queued)
    assert server.runner.passes == [[1], [3]]


async def test_a_server_refuses_what_it_cannot_run(swarm):
    (server,) = await swarm.serve((1, 3))
    node, inbox, session = await swarm.node(listens=False), Inbox(), bytes(16)
    link = node.dial(server.node.id, inbox)
    route, fingerprint = (Hop(server.node.id, 1, 3),), swarm.checkpoint.fingerprint

    async def answer(message, rows=None):
        link.send(message, [] if rows is None else [torch.ones(*rows)])
        reply = await inbox.next()
        return getattr(reply, "problem", type(reply))

    def step(start, size):
        return answer(Batch(node.id, route, [Step(session, 1, start, size, size)]), (size, 64))

    assert await answer(Attach()) is Load
    assert await step(0, 1) == Problem.EVICTED  # A step never creates a session.
    assert await answer(Open(session, node.id, "other weights", route)) == Problem.BAD_REQUEST
    assert await answer(Open(session, node.id, fingerprint, (Hop(server.node.id, 0, 2),))) == Problem.BAD_REQUEST
    link.send(Open(session, node.id, fingerprint, route))
    assert await step(0, 40) is Answers
    assert await step(41, 1) == Problem.EVICTED
    assert await step(2048, 1) == Problem.BAD_REQUEST
    assert await step(3, 0) is Answers  # A step of no tokens only rolls back.
    assert server.held == (1, 1)
    link.send(Batch(node.id, route, [Step(session, 1, 3, 1, 1)]), [torch.ones(1, 63)])
    assert await inbox.next() is None
    await swarm.emptied()


async def test_a_silent_peer_loses_its_link(swarm, monkeypatch):
    monkeypatch.setattr(link_module, "HEARTBEAT_S", 0.02)
    (server,) = await swarm.serve((0, 4))
    gateway = await swarm.gateway()
    server.node._daemon._child.send_signal(signal.SIGSTOP)
    try:
        await until(lambda: gateway.engine.missing_blocks == [range(4)])
    finally:
        server.kill()


@pytest.mark.parametrize("fault", ["secret", "reflected proof", "version"])
async def test_a_link_needs_the_secret_and_the_version(swarm, fault):
    (server,) = await swarm.serve((0, 4))
    node = await swarm.node(listens=False)
    _, reader, writer = await node._daemon.call_binary_stream_handler(PeerID.from_base58(server.node.id), LINK_PROTOCOL)
    theirs = await reader.readexactly(GREETING.size)
    greetings = {
        "secret": GREETING.pack(VERSION, Invite().proof("link", node.id, server.node.id)),
        "reflected proof": theirs,
        "version": GREETING.pack(VERSION + 1, swarm.invite.proof("link", node.id, server.node.id)),
    }
    writer.write(greetings[fault] + encode_frame(Attach()))
    heard = await asyncio.gather(asyncio.wait_for(reader.read(), 30), return_exceptions=True)
    assert heard == [b""] or isinstance(heard[0], ConnectionError)
    writer.close()


async def test_a_wrong_secret_is_reported_when_joining(swarm):
    await swarm.node()
    with pytest.raises(SwarmgateError, match="refused this invite"):
        async with join_swarm(Invite(swarm.invite.addresses), None):
            pass


async def test_only_members_write_to_the_dht(swarm):
    first, member, stranger = await swarm.node(), await swarm.node(), await swarm.node(listens=False)
    assert await member.publish("key", b"true")
    later = time.time() + 200
    assert not await member._dht.store("key", b"replaces all", later)
    assert not await member._dht.store("key", b"never expires", later + 1e6, subkey=member.id)
    stranger._dht.protocol.record_validator = MembersOnly(Invite())
    await stranger._dht.store("key", b"forged", later, subkey=member.id)
    await stranger.publish("key", b"planted")
    assert await first.entries("key") == {member.id: b"true"}
