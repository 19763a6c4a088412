"""This module carries messages over a socket on the event loop, framed as in _hosts/channel.py."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Mapping
from typing import Any

from rankherd._hosts.channel import LENGTH, frame


class Frames:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, link: socket.socket) -> "Frames":
        return cls(*await asyncio.open_connection(sock=link))

    def send(self, message: Mapping[str, Any]) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    def close(self) -> None:
        self._writer.transport.abort()

    async def __aiter__(self) -> AsyncIterator[Any]:
        """Yields the messages until the other side has gone."""
        while True:
            try:
                (size,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
                data = await self._reader.readexactly(size)
            except (asyncio.IncompleteReadError, ConnectionError):
                return
            yield json.loads(data)
