"""A server's life: join, load, announce, serve."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from server.service import Service
from server.settings import ServerSettings
from swarm_core.blocks import format_blocks, parse_blocks
from swarm_core.errors import SwarmgateError
from swarm_core.kernels.attention import PAGE_TOKENS
from swarm_core.kernels.team import usable_cores
from swarm_core.models.checkpoint import Checkpoint
from swarm_core.net.addresses import Listening
from swarm_core.net.invite import Invite
from swarm_core.net.node import Node, join_swarm
from swarm_core.progress import Progress
from swarm_core.protocol.messages import ServerRecord
from swarm_core.routing.directory import announce, open_as_in_swarm, read_directory
from swarm_core.runners.loading import choose_device, load_runner
from swarm_core.tasks import first_to_end

log = logging.getLogger(__name__)


async def serve(settings: ServerSettings, invite: Invite, progress: Progress, on_ready: Callable[[str], None]) -> None:
    """Runs until it is cancelled. `on_ready` is given a line for the operator."""
    public_ip = str(settings.public_ip) if settings.public_ip else None
    async with join_swarm(invite, Listening(settings.host, settings.port, public_ip, settings.announce)) as node:
        await first_to_end(_serve_on(node, settings, progress, on_ready), node.watch_daemon())


async def _serve_on(node: Node, settings: ServerSettings, progress: Progress, on_ready: Callable[[str], None]) -> None:
    device = choose_device(settings.device)
    servers = await read_directory(node)
    checkpoint = await open_as_in_swarm(servers, settings.model, settings.revision)
    span = _span(settings.blocks, checkpoint)
    if settings.invite_file:
        node.invite.save(settings.invite_file)

    fingerprint = await asyncio.to_thread(lambda: checkpoint.fingerprint)
    if any(other.model == checkpoint.name and other.fingerprint != fingerprint for other in servers.values()):
        log.warning(
            "Other servers hold different weights called %s. No route will mix them with these.", checkpoint.name
        )
    thread = ThreadPoolExecutor(1, "compute")
    runner = await asyncio.get_running_loop().run_in_executor(
        thread, load_runner, checkpoint, span, device, settings.threads or usable_cores(), settings.cache_size, progress
    )
    service = Service(node, checkpoint, runner, thread)
    node.accept(service)
    tokens = min(runner.store.count * PAGE_TOKENS, 1 << 30)
    record = ServerRecord(checkpoint.name, checkpoint.files.commit, fingerprint, span.start, span.stop, tokens)
    ready = f"Serving blocks {format_blocks(span)} of {checkpoint.name} on {device}, with cache for {tokens:,} tokens."
    if settings.new_swarm and not settings.invite_file:
        ready += f"\nOthers join with this invite. Keep it secret:\n\n  --join {node.invite.encode()}\n"
    on_ready(ready)
    await first_to_end(service.run(), announce(node, record))


def _span(blocks: str | None, checkpoint: Checkpoint) -> range:
    count = checkpoint.block_count
    span = range(count) if blocks is None else parse_blocks(blocks)
    if span.stop > count:
        raise SwarmgateError(f"{checkpoint.name} has {count} blocks. Give --blocks a range within 0:{count}.")
    return span
