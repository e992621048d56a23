"""The commands. Each checks what is quick to check, and only then imports the heavy libraries."""

import asyncio

from gateway.settings import GatewaySettings
from server.settings import ServerSettings, TuningSettings
from swarm_core.blocks import format_blocks, split_evenly
from swarm_core.errors import SwarmgateError
from swarm_core.net.addresses import Listening, bind
from swarm_core.net.invite import Invite, read_invite
from swarm_core.tasks import first_to_end
from swarmgate.display import Display
from swarmgate.members import keep_running
from swarmgate.settings import UpSettings

DEFAULT_SERVERS = 3


async def serve(settings: ServerSettings) -> None:
    invite = Invite() if settings.join is None else read_invite(settings.join)
    from server import main

    with Display() as display:
        await main.serve(settings, invite, display.row("server"), display.ready)


async def gateway(settings: GatewaySettings) -> None:
    invite = read_invite(settings.join)
    listener = bind(settings.host, settings.port)
    from gateway.main import http_url, run_gateway
    from swarm_core.net.node import join_swarm
    from swarm_core.routing.directory import open_as_in_swarm, read_directory

    async with join_swarm(invite, None) as node:
        servers = await read_directory(node)
        chosen = [await open_as_in_swarm(servers, model) for model in settings.model]
        print(f"Listening on {http_url(listener)}. Waiting until servers hold all of a model's blocks.", flush=True)
        with Display() as display:
            await run_gateway(node, listener, chosen, settings.threads, display.row("gateway"), display.ready)


async def up(settings: UpSettings) -> None:
    listener = bind(settings.host, settings.port)
    with Display() as display:
        progress = display.row("gateway")
        progress("starting", 0, 0)
        from gateway.main import run_gateway
        from swarm_core.net.node import join_swarm
        from swarm_core.routing.directory import open_as_in_swarm

        checkpoint = await open_as_in_swarm({}, settings.model, settings.revision)
        count = settings.servers or min(DEFAULT_SERVERS, checkpoint.block_count)
        if count > checkpoint.block_count:
            raise SwarmgateError(f"{checkpoint.name} has {checkpoint.block_count} blocks. Give --servers that or less.")
        await asyncio.to_thread(lambda: checkpoint.fingerprint)  # Fetched once here, and read from disk by the rest.

        async with join_swarm(Invite(), Listening()) as node:
            if settings.invite_file:
                node.invite.save(settings.invite_file)
            # Every field is given, so that no SWARMGATE_* variable meant for `up` reaches a server.
            shared = settings.model_dump(include={"model", *TuningSettings.model_fields})
            shared |= {"revision": checkpoint.files.commit, "join": node.invite.encode()}
            servers = [
                keep_running(ServerSettings.model_construct(**shared, blocks=blocks), display.row(f"blocks {blocks}"))
                for blocks in map(format_blocks, split_evenly(checkpoint.block_count, count))
            ]
            serving = run_gateway(node, listener, [checkpoint], settings.threads, progress, display.ready)
            await first_to_end(serving, *servers)
