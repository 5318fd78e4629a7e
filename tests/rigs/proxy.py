"""A TCP proxy that injects network faults. It runs in its own process and is steered through shared memory."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import mmap
import os
import random
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time

HOST = "127.0.0.1"
KNOBS = (
    "latency_us",
    "cut_ppm",
    "stall_ppm",
    "cut_next",
    "stall_next",
    "busy_ppm",
    "busy_status",
    "hang",
    "refuse",
)
COUNTERS = ("connections", "open_connections", "requests", "bytes_down", "faults")

_CHUNK = 256 * 1024
_POLL_SECONDS = 0.005
_REQUEST_LINE = re.compile(rb"(GET|HEAD|PUT|POST|DELETE|OPTIONS) \S+ HTTP/1\.[01]\r\n")
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class _State(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in (*KNOBS, *COUNTERS, "port", "unapplied")]


class FaultyProxy:
    """Forwards `.port` to `target_port`, from construction until `close()` or the end of the creating process.

    Knobs, all off at 0. A chunk is what one read from the server returns, 256 KiB at most.

    latency_us             delay before each client-to-server send; the event loop rounds it up to whole milliseconds
    cut_ppm, cut_next      send half a chunk, then reset the connection
    stall_ppm, stall_next  send half a chunk, then stay silent until the client closes
    busy_ppm               answer HTTP requests with `busy_status` (503) instead of forwarding them
    hang                   hold back all traffic
    refuse                 reset all connections and close the port

    `*_ppm` picks that many per million at random; `*_next` picks the next N chunks over 1 kB.
    """

    def __init__(self, target_port: int, seed: int = 0):
        with tempfile.TemporaryFile() as file:
            file.truncate(ctypes.sizeof(_State))
            self._state = _State.from_buffer(mmap.mmap(file.fileno(), 0))
            arguments = map(str, (file.fileno(), target_port, seed, os.getpid()))
            self._process = subprocess.Popen(
                [sys.executable, "-I", __file__, *arguments], stdin=subprocess.DEVNULL, pass_fds=[file.fileno()]
            )
        self.set(busy_status=503)
        self.port = self._state.port

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def set(self, **knobs: int) -> None:
        """Change the given knobs and return once they are in force."""
        if unknown := knobs.keys() - KNOBS:
            raise TypeError(f"unknown knobs: {sorted(unknown)}")
        for name, value in knobs.items():
            setattr(self._state, name, value)
        self._state.unapplied = 1
        deadline = time.monotonic() + 30
        while self._state.unapplied:
            if time.monotonic() > deadline:
                raise TimeoutError("the proxy process does not respond")
            time.sleep(0.001)

    def heal(self) -> None:
        """Put every knob back to its default."""
        self.set(**dict.fromkeys(KNOBS, 0) | {"busy_status": 503})

    def counters(self) -> dict[str, int]:
        return {name: getattr(self._state, name) for name in COUNTERS}

    def reset_counters(self) -> None:
        """Zero the totals; `open_connections` is a gauge and keeps its value."""
        for name in COUNTERS:
            if name != "open_connections":
                setattr(self._state, name, 0)


class _Relay:
    def __init__(self, state: _State, target_port: int, seed: int):
        self.state = state
        self.target_port = target_port
        self.random = random.Random(seed)
        self.connections: set[asyncio.Task] = set()
        self.listener: socket.socket | None = None
        self.loop = asyncio.get_running_loop()

    async def run(self, parent: int) -> None:
        # A bound socket that never listens keeps the port from being handed out while connections are refused.
        with socket.socket() as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((HOST, 0))
            self.state.port = reservation.getsockname()[1]
            # Polled, because the parent's forked children would keep a lifeline pipe open.
            while os.getppid() == parent:
                unapplied, refuse = self.state.unapplied, self.state.refuse
                if refuse and self.listener:
                    await self.shut_port()
                elif not refuse and not self.listener:
                    self.open_port()
                if unapplied:
                    self.state.unapplied = 0
                await asyncio.sleep(_POLL_SECONDS)

    def open_port(self) -> None:
        self.listener = socket.create_server((HOST, self.state.port), backlog=1024)
        self.listener.setblocking(False)
        self.loop.add_reader(self.listener, self.accept)

    async def shut_port(self) -> None:
        self.loop.remove_reader(self.listener)
        self.listener.close()
        self.listener = None
        # A task that is cancelled before its first step would never close its socket.
        await asyncio.sleep(0)
        for task in self.connections:
            task.cancel()
        await asyncio.gather(*self.connections, return_exceptions=True)

    def accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
            task = asyncio.create_task(self.serve(self.listener.accept()[0]))
            self.connections.add(task)
            task.add_done_callback(self.connections.discard)

    async def serve(self, client: socket.socket) -> None:
        self.state.connections += 1
        self.state.open_connections += 1
        server = socket.socket()
        pumps = []
        try:
            for end in (client, server):
                end.setblocking(False)
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self.loop.sock_connect(server, (HOST, self.target_port))
            pumps = [asyncio.create_task(pump(client, server)) for pump in (self.pump_up, self.pump_down)]
            await next(asyncio.as_completed(pumps))
        except OSError, asyncio.CancelledError:
            # Closing with a linger time of zero sends RST instead of FIN.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)
            self.state.open_connections -= 1
            client.close()
            server.close()

    async def pump_up(self, client: socket.socket, server: socket.socket) -> None:
        busy = False
        while chunk := await self.receive(client):
            if self.state.latency_us:
                await asyncio.sleep(self.state.latency_us / 1e6)
            if request := _REQUEST_LINE.match(chunk):
                self.state.requests += 1
                if busy := self.chance(self.state.busy_ppm):
                    self.state.faults += 1
                    await self.send_down(client, _busy_response(request[1], self.state.busy_status))
            if not busy:
                await self.loop.sock_sendall(server, chunk)

    async def pump_down(self, client: socket.socket, server: socket.socket) -> None:
        while chunk := await self.receive(server):
            fault = self.pick_fault(chunk)
            await self.send_down(client, chunk[: len(chunk) // 2] if fault else chunk)
            if fault == "cut":
                raise ConnectionResetError
            if fault == "stall":
                await asyncio.Event().wait()

    async def receive(self, source: socket.socket) -> bytes:
        chunk = await self.loop.sock_recv(source, _CHUNK)
        # sock_recv does not yield while data is waiting, which would let one transfer starve the others.
        await asyncio.sleep(0)
        while self.state.hang:
            await asyncio.sleep(_POLL_SECONDS)
        return chunk

    async def send_down(self, client: socket.socket, data: bytes) -> None:
        self.state.bytes_down += len(data)
        await self.loop.sock_sendall(client, data)

    def pick_fault(self, chunk: bytes) -> str | None:
        for fault in ("cut", "stall"):
            remaining = getattr(self.state, f"{fault}_next")
            if remaining and len(chunk) > 1000:
                setattr(self.state, f"{fault}_next", remaining - 1)
            elif not self.chance(getattr(self.state, f"{fault}_ppm")):
                continue
            self.state.faults += 1
            return fault
        return None

    def chance(self, ppm: int) -> bool:
        return ppm > 0 and self.random.randrange(1_000_000) < ppm


def _busy_response(method: bytes, status: int) -> bytes:
    body = _SLOW_DOWN if status == 503 and method != b"HEAD" else b""
    return b"HTTP/1.1 %d Busy\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


async def _main(fd: int, target_port: int, seed: int, parent: int) -> None:
    await _Relay(_State.from_buffer(mmap.mmap(fd, 0)), target_port, seed).run(parent)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_main(*map(int, sys.argv[1:])))
