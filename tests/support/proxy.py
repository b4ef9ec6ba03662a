"""A TCP proxy on loopback that slows or breaks connections on request."""

import asyncio
import socket
import struct
import threading
from contextlib import contextmanager, suppress

from tests.support.servers import free_port

_PIECE = 16384


class _Wire:
    """One direction of a slow link, which all connections share."""

    def __init__(self, delay, bandwidth):
        self.delay = delay
        self._bandwidth = bandwidth
        self._free_at = 0.0

    async def carry(self, size):
        """Wait until the wire has had time for that many bytes."""
        if self._bandwidth:
            now = asyncio.get_running_loop().time()
            # A little credit makes up for sleeps that overrun.
            self._free_at = max(self._free_at, now - 0.01) + size / self._bandwidth
            await asyncio.sleep(self._free_at - now)


class _Link:
    """One client's connection, and the proxy's own to the server."""

    def __init__(self, client):
        self.client = client
        self.server = None
        #: A dead link passes nothing more, not even its closing, as after a partition.
        self.dead = False
        #: Whether the next bytes from the server begin a reply, or its greeting.
        self.asked = True
        self.server_has_closed = asyncio.Event()

    async def hang_up(self):
        """Wait until the server has finished with it, which it may not do in mid-request."""
        self.dead = True
        if self.server is not None:
            with suppress(OSError):
                self.server.write_eof()
                await self.server_has_closed.wait()

    def reset(self):
        for writer in filter(None, [self.client, self.server]):
            with suppress(OSError):
                at_once = struct.pack("ii", 1, 0)
                end = writer.get_extra_info("socket")
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
            writer.transport.abort()


class Proxy:
    """Forwards ``self.port`` to ``target``, another loopback port."""

    def __init__(self, target):
        self.target = target
        self.port = free_port()
        #: Connections accepted, and replies lost, so far.
        self.connections = 0
        self.lost = 0
        #: How often a server has begun to answer a request.
        self.round_trips = 0
        #: The bytes of all replies so far.
        self.received = 0
        self._links = set()
        self._silent = False
        self._gap = self._delay = 0
        self._wires = None
        self._countdown = None
        self._quietly = False

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._do(self._listen())
        return self

    def __exit__(self, *exc_info):
        self._do(self._finish())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def reset(self):
        """Reset every open connection."""
        self._do(self._reset())

    def forget(self):
        """Pass nothing more on any open connection, as a firewall that has lost its state."""
        for link in list(self._links):
            link.dead = True

    @contextmanager
    def refusing(self, until_let_go=False):
        """Reset every connection and refuse new ones. If asked, wait for the server to let go."""
        self._do(self._deafen(until_let_go))
        try:
            yield
        finally:
            self._do(self._listen())

    @contextmanager
    def silent(self):
        """Accept connections and swallow their bytes. Those that met this never recover."""
        with self._setting("_silent", True):
            yield

    def trickling(self, gap):
        """Pass replies on one byte at a time, ``gap`` seconds apart."""
        return self._setting("_gap", gap)

    def delaying(self, seconds):
        """Hold each reply back for that long."""
        return self._setting("_delay", seconds)

    def slow(self, round_trip=0.0, bandwidth=None):
        """A link with that round trip in seconds, and that many bytes a second each way."""
        return self._setting("_wires", [_Wire(round_trip / 2, bandwidth) for _ in range(2)])

    def losing_reply(self, skip=0, quietly=False):
        """Let ``skip`` replies pass and lose the next: with a reset, or ``quietly`` without."""
        self._quietly = quietly
        return self._setting("_countdown", skip)

    @contextmanager
    def _setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def _do(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", self.port)
        # Small, so that what a slow link has yet to carry stays with its sender.
        self._listener.sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * _PIECE)

    async def _reset(self):
        for link in self._links:
            link.reset()
        self._links.clear()
        await asyncio.sleep(0)  # a transport closes its socket on the loop's next turn

    async def _deafen(self, until_let_go=False):
        # asyncio would leak a connection that it has accepted but not yet set up.
        self._loop.remove_reader(self._listener.sockets[0])
        await asyncio.sleep(0.01)
        self._listener.close()
        if until_let_go:
            await asyncio.gather(*(link.hang_up() for link in self._links))
        await self._reset()

    async def _finish(self):
        await self._deafen()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _serve(self, requests, client):
        self.connections += 1
        link = _Link(client)
        self._links.add(link)
        link.dead = self._silent
        if link.dead:
            return
        with suppress(OSError, asyncio.CancelledError):
            replies, link.server = await asyncio.open_connection("127.0.0.1", self.target)
            await asyncio.gather(self._pump(link, requests, True), self._pump(link, replies, False))
        if not link.dead:
            link.reset()
            self._links.discard(link)

    async def _pump(self, link, reader, upward):
        loop, in_flight = asyncio.get_running_loop(), asyncio.Queue()
        delivery = asyncio.create_task(self._deliver(link, in_flight, upward))
        with suppress(OSError):
            while data := await reader.read(_PIECE if self._wires else 65536):
                if wires := self._wires:
                    await wires[upward].carry(len(data))
                in_flight.put_nowait((loop.time() + (wires[upward].delay if wires else 0), data))
                if not link.dead and (link.server if upward else link.client).is_closing():
                    break
        if not upward:
            link.server_has_closed.set()
        in_flight.put_nowait(None)
        await delivery

    async def _deliver(self, link, in_flight, upward):
        loop, writer = asyncio.get_running_loop(), link.server if upward else link.client
        with suppress(OSError):
            while piece := await in_flight.get():
                due, data = piece
                if due > loop.time():
                    await asyncio.sleep(due - loop.time())
                link.dead |= self._silent
                if link.dead:
                    continue
                if upward:
                    link.asked = True
                    if not writer.is_closing():
                        writer.write(data)
                else:
                    await self._reply(link, data)
        if not link.dead:
            writer.close()

    async def _reply(self, link, data):
        begins, link.asked = link.asked, False
        self.round_trips += begins
        self.received += len(data)
        if begins and (countdown := self._countdown) is not None:
            self._countdown = countdown - 1 if countdown else None
            if not countdown:
                self.lost += 1
                link.dead = self._quietly
                if not link.dead:
                    link.reset()
                return
        if begins and self._delay:
            await asyncio.sleep(self._delay)
        while self._gap and data and not link.client.is_closing():
            link.client.write(data[:1])
            data = data[1:]
            await asyncio.sleep(self._gap)
        if not link.client.is_closing():
            link.client.write(data)
