"""A frame is two lengths, a msgpack message, and a payload of rows."""

import struct
from collections.abc import Iterator, Sequence

import msgspec
from torch import Tensor

from swarm_core.protocol.messages import Message

LENGTHS = struct.Struct("<II")
MAX_MESSAGE_BYTES = 1 << 20
MAX_PAYLOAD_BYTES = 64 << 20

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class ProtocolError(Exception):
    """The peer broke the protocol. That ends its link, and nothing else."""


def encode_frame(message: Message, rows: Sequence[Tensor] = ()) -> bytes:
    header = msgspec.msgpack.encode(message)
    payload = [part.numpy().tobytes() for part in rows]
    return b"".join([LENGTHS.pack(len(header), sum(map(len, payload))), header, *payload])


class FrameDecoder:
    """Takes a stream's bytes, cut anywhere."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[tuple[Message, bytearray]]:
        self._buffer += data
        while len(self._buffer) >= LENGTHS.size:
            message_bytes, payload_bytes = LENGTHS.unpack_from(self._buffer)
            if message_bytes > MAX_MESSAGE_BYTES or payload_bytes > MAX_PAYLOAD_BYTES:
                raise ProtocolError("a frame is too large")
            middle = LENGTHS.size + message_bytes
            if len(self._buffer) < middle + payload_bytes:
                return
            try:
                message = _decoder.decode(self._buffer[LENGTHS.size : middle])
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"a message is malformed: {error}") from error
            payload = self._buffer[middle : middle + payload_bytes]
            del self._buffer[: middle + payload_bytes]
            yield message, payload
