"""The first bytes of every link: a protocol version, and proof of the swarm's secret.

libp2p has authenticated both peer ids, so a proof that names them is of no use to anyone else.
"""

import asyncio
import hmac
import struct

from swarm_core.net.invite import Invite
from swarm_core.protocol.frames import ProtocolError
from swarm_core.protocol.messages import VERSION

GREETING = struct.Struct("<I32s")
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def shake_hands(stream: Stream, invite: Invite, own_id: str, peer: str) -> None:
    reader, writer = stream
    writer.write(GREETING.pack(VERSION, invite.proof("link", own_id, peer)))
    version, proof = GREETING.unpack(await reader.readexactly(GREETING.size))
    if not hmac.compare_digest(proof, invite.proof("link", peer, own_id)):
        raise ProtocolError("it has another secret")
    if version != VERSION:
        raise ProtocolError(f"it speaks protocol {version}, and this node {VERSION}")
