"""One rank's sockets to the other ranks of a group. A thread takes in whatever they send."""

from __future__ import annotations

import _thread
import contextlib
import os
import selectors
import socket
import struct
import threading
import weakref
from collections import Counter
from typing import NamedTuple

_HEADER = struct.Struct("iiq")  # The sender, the channel, and the number of bytes.
_CREDENTIALS = struct.Struct("iII")
_listening: weakref.WeakSet[Mailbox] = weakref.WeakSet()


class Label(NamedTuple):
    sender: int
    channel: int
    position: int


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError
        rest = rest[count:]
    return data


def _socket() -> socket.socket:
    new = socket.socket(socket.AF_UNIX)
    new.setblocking(True)  # Whatever socket.setdefaulttimeout() has said.
    return new


class Mailbox:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.is_closed = False
        self.gone: set[int] = set()  # Peers that have closed theirs. All that they sent has been taken in.
        self._messages: dict[Label, bytearray] = {}
        self._counts: Counter[tuple[int, int]] = Counter()
        self._arrival = threading.Condition()
        self._sending = threading.Lock()
        self._outgoing: dict[int, socket.socket] = {}
        self._sockets: list[socket.socket] = []

    def listen(self) -> str:
        """Returns the address. It is an abstract one, which leaves no file however the process ends."""
        address = f"gpucheck-{os.urandom(12).hex()}"
        self._listener, self._selector = _socket(), selectors.EpollSelector()
        self._listener.bind("\0" + address)
        self._listener.listen()
        self._bell, bell = socket.socketpair()
        self._sockets += self._bell, bell, self._listener
        for watched in (self._listener, bell):
            self._selector.register(watched, selectors.EVENT_READ)
        _listening.add(self)
        _thread.start_new_thread(self._take_in, ())  # Unknown to `threading.enumerate`, as NCCL's are.
        return address

    def knows(self, peer: int) -> bool:
        return peer == self._rank or peer in self._outgoing or peer in self.gone

    def connect(self, peer: int, address: str) -> None:
        with self._sending:
            if self.is_closed or self.knows(peer):
                return
            connection = self._outgoing[peer] = _socket()
            with contextlib.suppress(ConnectionError):  # It then reads as ended, like one that closes later.
                connection.connect("\0" + address)
            self._selector.register(connection, selectors.EVENT_READ, peer)

    def send(self, peer: int, channel: int, data: bytes) -> None:
        """It does not wait for the peer's program. What is sent to one that has gone is lost."""
        if peer == self._rank:
            self._put(peer, channel, bytearray(data))
            return
        with self._sending, contextlib.suppress(OSError):
            self._outgoing[peer].sendall(
                _HEADER.pack(self._rank, channel, len(data)) + data, socket.MSG_NOSIGNAL
            )

    def lacks(self, labels: list[Label], seconds: float = 0) -> list[Label]:
        """Waits that long for them all."""
        if seconds:
            with self._arrival:
                self._arrival.wait_for(lambda: all(label in self._messages for label in labels), seconds)
        return [label for label in labels if label not in self._messages]

    def take(self, label: Label) -> bytearray:
        return self._messages.pop(label)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            if self._sockets:
                self._bell.close()

    def _put(self, sender: int, channel: int, data: bytearray) -> None:
        with self._arrival:
            self._messages[Label(sender, channel, self._counts[sender, channel])] = data
            self._counts[sender, channel] += 1
            self._arrival.notify_all()

    def _take_in(self) -> None:
        leaving: list[int] = []
        while not self.is_closed:
            # A peer has gone only once nothing is left to read.
            if not (ready := self._selector.select(0 if leaving else None)):
                self.gone.update(leaving)
                leaving.clear()
            for key, _ in ready:
                if key.data is not None:
                    self._selector.unregister(key.fileobj)
                    leaving.append(key.data)
                elif isinstance(key.fileobj, socket.socket):
                    self._accept() if key.fileobj is self._listener else self._receive(key.fileobj)
        for incoming in self._sockets:  # First, since a peer may be waiting to send, and we to send to it.
            incoming.close()
        with self._sending:
            self._close_all()

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():  # An abstract address has no permissions.
            connection.close()
            return
        connection.setblocking(True)
        self._sockets.append(connection)
        self._selector.register(connection, selectors.EVENT_READ)

    def _receive(self, connection: socket.socket) -> None:
        try:
            sender, channel, size = _HEADER.unpack(_read(connection, _HEADER.size))
            self._put(sender, channel, _read(connection, size))
        except OSError:
            self._selector.unregister(connection)

    def _close_all(self) -> None:
        self.is_closed = True
        for one in (*self._sockets, *self._outgoing.values()):
            one.close()
        self._selector.close()


def close_in_fork() -> None:
    """A DataLoader's worker would keep its rank's sockets open after the rank has ended."""
    for mailbox in list(_listening):
        mailbox._close_all()
