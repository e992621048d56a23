"""The first bytes of every stream: a protocol version, and proof of the swarm's secret.

libp2p has authenticated both peer ids, so a proof that names them is of no use to anyone else.
"""

import asyncio
import hmac
import struct
from typing import NamedTuple

from swarm_core.net.invite import Invite
from swarm_core.protocol.frames import ProtocolError
from swarm_core.protocol.messages import VERSION

GREETING = struct.Struct("<I32s")


class Stream(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    relayed: bool = False

    def write_text(self, text: str) -> None:
        data = text.encode()
        self.writer.write(len(data).to_bytes(2, "little") + data)

    async def read_text(self) -> str:
        size = int.from_bytes(await self.reader.readexactly(2), "little")
        return (await self.reader.readexactly(size)).decode(errors="replace")


async def shake_hands(stream: Stream, invite: Invite, own_id: str, peer: str) -> None:
    stream.writer.write(GREETING.pack(VERSION, invite.proof("link", own_id, peer)))
    version, proof = GREETING.unpack(await stream.reader.readexactly(GREETING.size))
    if peer == own_id or not hmac.compare_digest(proof, invite.proof("link", peer, own_id)):
        raise ProtocolError("it has another secret")
    if version != VERSION:
        raise ProtocolError(f"it speaks protocol {version}, and this node {VERSION}")
