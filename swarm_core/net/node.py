"""A member of a swarm: its libp2p daemon, its part of the DHT, and its links."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import Any, NoReturn

from hivemind.dht.node import DHTNode
from hivemind.dht.routing import DHTID
from hivemind.p2p import P2P, P2PDaemonError, PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.utils.multiaddr import Multiaddr

from swarm_core.errors import SwarmgateError, first_line
from swarm_core.net.addresses import Listening, is_loopback
from swarm_core.net.handshake import Stream, shake_hands
from swarm_core.net.invite import WHERE_FROM, Invite
from swarm_core.net.link import Link, Listener
from swarm_core.net.records import RECORD_LIFE_S, MembersOnly
from swarm_core.protocol.frames import ProtocolError

LINK_PROTOCOL = "/swarmgate/link"
START_S, CONNECT_S, DHT_S, STOP_S = 45, 10, 20, 5
MAX_LINKS = 900
MAX_INVITE_ADDRESSES = 6


@contextlib.asynccontextmanager
async def join_swarm(invite: Invite, listening: Listening | None) -> AsyncIterator["Node"]:
    """An invite without addresses starts a swarm. A node that isn't listening only dials out."""
    async with contextlib.AsyncExitStack() as stack:

        class Daemon(P2P):  # type: ignore[misc]
            """Stopped with the stack even if `create` never returns it, as when start-up is cancelled."""

            def __init__(self) -> None:
                super().__init__()
                stack.push_async_callback(_stop_daemon, self)

        node = Node(invite, await _start_daemon(Daemon, invite, listening))
        stack.callback(node.close_links)
        await node.start(listens=listening is not None)
        yield node


async def _stop_daemon(daemon: Any) -> None:
    try:
        await asyncio.wait_for(daemon.shutdown(), STOP_S)
    except TimeoutError:
        daemon._child.kill()


async def _start_daemon(kind: Any, invite: Invite, listening: Listening | None) -> Any:
    options: dict[str, Any] = {"no_listen": True, "host_maddrs": None, "dht_mode": "client"}
    if listening:
        listen, announce = listening.multiaddresses(invite.addresses)
        options = {"host_maddrs": [listen], "announce_maddrs": announce}
    try:
        return await kind.create(
            initial_peers=invite.addresses,
            nat_port_map=False,
            auto_nat=False,
            use_relay=False,
            startup_timeout=START_S,
            idle_timeout=2 * START_S,
            **options,
        )
    except ValueError as error:
        raise SwarmgateError(
            f"An address is not valid: {first_line(error)}. Write --announce as /ip4/203.0.113.5/tcp/31337."
        ) from error
    except P2PDaemonError as error:
        if invite.addresses and ("bootstrap" in str(error) or "seconds" in str(error)):
            raise _unreachable(invite) from error
        raise SwarmgateError(f"The network daemon did not start: {first_line(error)}.") from error


def _unreachable(invite: Invite) -> SwarmgateError:
    places = ", ".join(address.partition("/p2p/")[0] for address in invite.addresses)
    return SwarmgateError(
        f"No node of the swarm answers at {places}. Check that it is running and reachable from here; "
        "one that was restarted has a new invite."
    )


class Node:
    def __init__(self, invite: Invite, daemon: Any) -> None:
        self.id: str = daemon.peer_id.to_base58()
        self.invite = invite
        self._bootstrap = list(dict.fromkeys(str(Multiaddr(address)["p2p"]) for address in invite.addresses))
        self._daemon = daemon
        self._dht: Any = None
        self._listener: Listener | None = None
        self._links: set[Link] = set()

    async def start(self, listens: bool) -> None:
        await self._confirm_secret()
        if listens:
            await self._daemon.add_binary_stream_handler(LINK_PROTOCOL, self._accept)
        try:
            self._dht = await DHTNode.create(
                p2p=self._daemon,
                node_id=DHTID.generate(secrets.token_bytes(20)),  # Its default follows the global random seed.
                initial_peers=self.invite.addresses,
                client_mode=not listens,
                record_validator=MembersOnly(self.invite),
                strict=False,
                bootstrap_timeout=CONNECT_S,
                cache_locally=False,
                cache_nearest=0,
                cache_on_store=False,
            )
        except RuntimeError as error:
            raise _unreachable(self.invite) from error
        if listens:
            own = [str(address) for address in await self._daemon.get_visible_maddrs()]
            own = [address for address in own if not is_loopback(address)] or own
            self.invite = replace(self.invite, addresses=(*own, *self.invite.addresses)[:MAX_INVITE_ADDRESSES])

    def close_links(self) -> None:
        for link in list(self._links):
            link.close("this node is stopping")

    async def watch_daemon(self) -> NoReturn:
        """Raises when the daemon dies, which hivemind itself does not notice."""
        status = await self._daemon._child.wait()
        raise SwarmgateError(f"The network daemon ended with status {status}. Start this node again.")

    def dial(self, peer: str, listener: Listener) -> Link:
        return self._link(peer, lambda: self._connect(peer), listener)

    def accept(self, listener: Listener) -> None:
        self._listener = listener

    async def publish(self, key: str, value: bytes) -> bool:
        """Put this node's entry under `key` for RECORD_LIFE_S. False if nobody stored it."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DHT_S):
                await self._rejoin()
                return bool(await self._dht.store(key, value, time.time() + RECORD_LIFE_S, subkey=self.id))
        return False

    async def entries(self, key: str) -> dict[str, bytes]:
        """Each peer's entry under `key`. Raises TimeoutError."""
        async with asyncio.timeout(DHT_S):
            await self._rejoin()
            found = await self._dht.get(key, latest=True)
        return {peer: entry.value for peer, entry in found.value.items()} if found else {}

    async def _rejoin(self) -> None:
        """hivemind forgets a peer that misses one call, and never looks for its first peers again."""
        if not self._dht.protocol.routing_table.uid_to_peer_id:
            await asyncio.gather(*(self._dht.protocol.call_ping(PeerID.from_base58(peer)) for peer in self._bootstrap))

    async def _confirm_secret(self) -> None:
        """Otherwise a wrong secret would look like an empty swarm."""
        for peer in self._bootstrap:
            try:
                _, writer = await self._connect(peer)
            except ProtocolError as error:
                raise SwarmgateError(f"The swarm refused this invite: {error}. {WHERE_FROM}") from error
            except (OSError, EOFError):
                continue
            writer.close()
            return
        if self._bootstrap:
            raise _unreachable(self.invite)

    async def _connect(self, peer: str) -> Stream:
        try:
            async with asyncio.timeout(CONNECT_S):
                _, *stream = await self._daemon.call_binary_stream_handler(PeerID.from_base58(peer), LINK_PROTOCOL)
        except (ControlFailure, ValueError, TimeoutError) as error:
            raise ConnectionError(f"it can't be reached ({first_line(error)})") from error
        return await self._greet(peer, (stream[0], stream[1]))

    async def _greet(self, peer: str, stream: Stream) -> Stream:
        try:
            async with asyncio.timeout(CONNECT_S):
                await shake_hands(stream, self.invite, self.id, peer)
        except BaseException:
            stream[1].close()
            raise
        return stream

    async def _accept(self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = info.peer_id.to_base58()
        with contextlib.suppress(OSError, EOFError, ProtocolError):
            stream = await self._greet(peer, (reader, writer))
            if self._listener is None or len(self._links) >= MAX_LINKS:
                writer.close()
            else:
                self._link(peer, lambda: asyncio.sleep(0, stream), self._listener)

    def _link(self, peer: str, connect: Callable[[], Awaitable[Stream]], listener: Listener) -> Link:
        link = Link(peer, connect, listener)
        self._links.add(link)
        link.task.add_done_callback(lambda _: self._links.discard(link))
        return link
