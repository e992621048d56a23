"""Which server holds what: one DHT key, with an entry for each server."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from typing import NoReturn

import msgspec

from swarm_core.errors import SwarmgateError
from swarm_core.models.checkpoint import Checkpoint, as_folder, open_checkpoint
from swarm_core.net.node import Node
from swarm_core.protocol.messages import VERSION, ServerRecord

log = logging.getLogger(__name__)

KEY = f"swarmgate/{VERSION}/servers"
REFRESH_S, RETRY_S = 20, 2
HUB_S = 120

Servers = Mapping[str, ServerRecord]  # By peer id.


async def announce(node: Node, record: ServerRecord) -> NoReturn:
    while True:
        stored = await node.publish(KEY, msgspec.msgpack.encode(record))
        if not stored:
            log.warning("No node stored this server's record. Check the network, and this machine's clock.")
        await asyncio.sleep(REFRESH_S if stored else RETRY_S)


async def read_directory(node: Node) -> Servers:
    """Empty if the DHT does not answer in time."""
    servers = {}
    with contextlib.suppress(TimeoutError):
        for peer, entry in (await node.entries(KEY)).items():
            with contextlib.suppress(msgspec.DecodeError, TypeError, UnicodeDecodeError):
                servers[peer] = msgspec.msgpack.decode(entry, type=ServerRecord)
    return servers


def commit_in_use(servers: Servers, model: str) -> str | None:
    """The revision of a hub model that most of its servers hold."""
    commits = sorted(record.commit for record in servers.values() if record.model == model and record.commit)
    return max(commits, key=commits.count, default=None)


async def open_as_in_swarm(servers: Servers, model: str, revision: str | None = None) -> Checkpoint:
    """Unless told otherwise, take a hub model at the swarm's revision, even if the hub has a newer one."""
    revision = revision or (None if as_folder(model) else commit_in_use(servers, model))
    try:
        return await asyncio.wait_for(asyncio.to_thread(open_checkpoint, model, revision), HUB_S)
    except TimeoutError as error:
        raise SwarmgateError(f"The hub said nothing of {model} in {HUB_S} s. Check the connection.") from error
