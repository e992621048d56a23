"""A frame is two lengths, a msgpack message, and a payload of little-endian float32 rows."""

import struct
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import torch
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


def decode_rows(payload: bytearray, counts: Sequence[int], width: int) -> Sequence[Tensor]:
    """Cut a payload into tensors of [count, width]."""
    if len(payload) != sum(counts) * width * 4:
        raise ProtocolError(f"{len(payload)} bytes are not {sum(counts)} rows of {width}")
    rows = torch.frombuffer(payload, dtype=torch.float32).view(-1, width) if payload else torch.empty(0, width)
    if not np.isfinite(rows.numpy()).all():
        raise ProtocolError("it sent numbers that are not finite")
    return rows.split_with_sizes(counts)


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
