"""A long-lived stream of frames to one peer, shared by all sessions."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from torch import Tensor

from swarm_core.errors import first_line
from swarm_core.net.handshake import Stream
from swarm_core.protocol.frames import MAX_PAYLOAD_BYTES, FrameDecoder, ProtocolError, encode_frame
from swarm_core.protocol.messages import Heartbeat, Message

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
SILENT_BEATS = 15
MAX_UNSENT_BYTES = 4 * MAX_PAYLOAD_BYTES


class Listener(Protocol):
    """Neither method may wait, so a link's reader never does."""

    def on_message(self, link: "Link", message: Message, payload: bytearray) -> None:
        """May raise ProtocolError, which closes the link."""

    def on_close(self, link: "Link") -> None: ...


class Link:
    """Usable at once: what is sent while it connects goes out afterwards, in order."""

    def __init__(self, peer: str, connect: Callable[[], Awaitable[Stream]], listener: Listener) -> None:
        self.peer = peer
        self.closed_because: str | None = None
        self._listener = listener
        self._writer: asyncio.StreamWriter | None = None
        self._early = bytearray()
        self._silent_beats = 0
        self._timer: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._run(connect))

    def send(self, message: Message, rows: Sequence[Tensor] = ()) -> None:
        """Never waits or fails. If the frame is lost, the listener hears that the link closed."""
        if self.closed_because:
            return
        if self._writer is None:
            self._early += encode_frame(message, rows)
        elif not self._writer.is_closing():
            self._writer.write(encode_frame(message, rows))
        if (self._writer.transport.get_write_buffer_size() if self._writer else len(self._early)) > MAX_UNSENT_BYTES:
            self.close("it stopped reading")

    def close(self, reason: str) -> None:
        if self.closed_because:
            return
        self.closed_because = reason
        self.task.cancel()
        if self._timer:
            self._timer.cancel()
        if self._writer:
            self._writer.transport.abort()
        asyncio.get_running_loop().call_soon(self._listener.on_close, self)

    async def _run(self, connect: Callable[[], Awaitable[Stream]]) -> None:
        try:
            reader, self._writer = await connect()
            self._writer.write(bytes(self._early))
            self._early.clear()
            self._beat()
            decoder = FrameDecoder()
            while data := await reader.read(1 << 20):
                self._silent_beats = 0
                for message, payload in decoder.feed(data):
                    if not isinstance(message, Heartbeat):
                        self._listener.on_message(self, message, payload)
            self.close("it closed the link")
        except (OSError, EOFError, ProtocolError) as error:
            self.close(first_line(error))
        except Exception as error:
            log.exception("The link to %s failed", self.peer)
            self.close(first_line(error))

    def _beat(self) -> None:
        # Counting beats, not seconds, keeps a pause of our own from being blamed on the peer.
        self._silent_beats += 1
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_S, self._beat)
        self.send(Heartbeat())
        if self._silent_beats > SILENT_BEATS:
            self.close(f"it was silent for {SILENT_BEATS * HEARTBEAT_S:.0f} s")
