"""Messages between the supervisor and a worker: length-prefixed pickles on a socket pair."""

import asyncio
import pickle
import socket
from collections.abc import Callable
from typing import Any, cast

_LENGTH_BYTES = 4


class Channel(asyncio.Protocol):
    def __init__(self, on_message: Callable[[Any], None], on_close: Callable[[], None]) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._buffer = bytearray()
        self._transport: asyncio.Transport | None = None

    async def open(self, connected_socket: socket.socket) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, connected_socket)

    def send_message(self, message: object) -> None:
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if self._transport and not self._transport.is_closing():
            self._transport.write(len(payload).to_bytes(_LENGTH_BYTES) + payload)

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH_BYTES:
            end = _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])
            if len(buffer) < end:
                return
            message = pickle.loads(buffer[_LENGTH_BYTES:end])
            del buffer[:end]
            self._on_message(message)
