"""hivemind's libp2p daemon, behind plain types and with a bound on every call."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hivemind.p2p import P2P, P2PDaemonError, PeerID, p2p_daemon
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.utils.multiaddr import Multiaddr

from swarm_core.errors import SwarmgateError, first_line
from swarm_core.net.handshake import Stream

START_S, CALL_S, STOP_S = 45, 10, 5

# Ctrl-C goes to a whole process group, and would end the daemon under a server that is still draining. hivemind has
# no option for a group of its own, so its module gets an asyncio that starts processes that way.
_start_apart = partial(asyncio.create_subprocess_exec, start_new_session=True)
_subprocess = SimpleNamespace(**vars(asyncio.subprocess) | {"create_subprocess_exec": _start_apart})
p2p_daemon.asyncio = SimpleNamespace(**vars(asyncio) | {"subprocess": _subprocess})


class Daemon:
    def __init__(self, p2p: Any) -> None:
        self.p2p = p2p
        self.id: str = p2p.peer_id.to_base58()

    async def addresses(self) -> list[str]:
        return [str(address).rpartition("/p2p/")[0] for address in await self.p2p.get_visible_maddrs()]

    async def ended(self) -> int:
        """Returns when the process dies, which hivemind itself does not notice."""
        return int(await self.p2p._child.wait())

    async def connect(self, peer: str, addresses: Iterable[str]) -> None:
        async with _calling():
            await self.p2p._client.connect(PeerID.from_base58(peer), [Multiaddr(address) for address in addresses])

    async def disconnect(self, peer: str) -> None:
        """New streams would use a connection that died silently, until the system gives up on it."""
        with contextlib.suppress(ConnectionError):
            async with _calling():
                await self.p2p._client.disconnect(PeerID.from_base58(peer))

    async def open(self, peer: str, protocol: str) -> Stream:
        async with _calling():
            _, reader, writer = await self.p2p.call_binary_stream_handler(PeerID.from_base58(peer), protocol)
        return Stream(reader, writer)

    async def handle(self, protocol: str, handler: Callable[[str, Stream], Awaitable[None]]) -> None:
        async def adapt(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            await handler(info.peer_id.to_base58(), Stream(reader, writer))

        await self.p2p.add_binary_stream_handler(protocol, adapt)


@contextlib.asynccontextmanager
async def _calling() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(CALL_S):
            yield
    except (ControlFailure, ValueError, OSError, EOFError) as error:
        raise ConnectionError(f"it can't be reached ({first_line(error)[:80]})") from error


@contextlib.asynccontextmanager
async def run_daemon(key: bytes, listen: str | None = None, announce: Sequence[str] = ()) -> AsyncIterator[Daemon]:
    """`key` is an Ed25519 seed. With no address to listen on, the daemon only dials out."""
    started: list[Any] = []

    class Remembered(P2P):  # type: ignore[misc]
        """Can be stopped even if `create` never returns it, as when start-up is cancelled."""

        def __init__(self) -> None:
            super().__init__()
            started.append(self)

    try:
        yield Daemon(await _create(Remembered, key, listen, announce))
    finally:
        for p2p in started:
            try:
                await asyncio.wait_for(p2p.shutdown(), STOP_S)
            except TimeoutError:
                p2p._child.kill()


async def _create(kind: Any, key: bytes, listen: str | None, announce: Sequence[str]) -> Any:
    public = Ed25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw()
    try:
        with NamedTemporaryFile() as identity:
            identity.write(b"\x08\x01\x12\x40" + key + public)  # libp2p's protobuf for an Ed25519 key.
            identity.flush()
            # No bootstrap peers: the daemon would dial them one by one, and exit if all were down.
            return await kind.create(
                identity_path=identity.name,
                check_if_identity_free=False,
                no_listen=listen is None,
                host_maddrs=[listen] if listen else None,
                announce_maddrs=announce,
                dht_mode="server" if listen else "client",
                nat_port_map=False,
                auto_nat=False,
                use_relay=False,
                startup_timeout=START_S,
                idle_timeout=2 * START_S,
            )
    except ValueError as error:
        raise SwarmgateError(
            f"An address is not valid: {first_line(error)}. Write --announce as /ip4/203.0.113.5/tcp/31337."
        ) from error
    except (P2PDaemonError, OSError) as error:
        raise SwarmgateError(f"The network daemon did not start: {first_line(error)}.") from error
