"""An RNBD client on iWARP that shares no code with ferry, and can misbehave."""

import os
import socket
import struct
import threading
from collections import namedtuple

from peer import Closed, RdmaQueue

READ, WRITE, FLUSH, DISCARD, ERASE, ZEROES = range(6)
FUA = 0x200
PROBE, PROBE_ANSWER, FENCE = 8, 9, 10

Response = namedtuple("Response", "errno invalidated data")


class Rejected(Exception):
    """The argument is the errno."""


def greeting(cid=0, count=2, reconnects=0, path=b"p" * 16, session=b"s" * 16, first=1, additions=1,
             magic=0x1BBD, version=0x200):
    return struct.pack("<2x5H16s16sBB10x", magic, version, cid, count, reconnects, path, session,
                       first, additions)


def connect(server, private, host="127.0.0.1"):
    conn = RdmaQueue(server.banner["rtrs_port"], host=host, private=private)
    magic, error = struct.unpack_from("<H2xh", conn.private)
    assert magic == 0x1BBD and len(conn.private) == 56 and bool(error) == conn.rejected
    if error:
        raise Rejected(-error)
    return conn


def io_message(device, operation, sector=0, length=0):
    return struct.pack("<HxxIQIIH6x", 4, device, sector, operation, length, 0)


class Path:
    """A read's buffer has its chunk's number plus one as its key."""

    def __init__(self, server, host="127.0.0.1", name=None, **fields):
        fields = {"path": os.urandom(16), "session": os.urandom(16), **fields}
        self.id, self.session = fields["path"], fields["session"]
        self.conns = [connect(server, greeting(cid, **fields), host) for cid in (0, 1)]
        self.depth, self.max_io, header = struct.unpack_from("<HII", self.conns[0].private, 6)
        self.chunk_bytes = self.max_io + header
        self.bits = 28 - (self.depth - 1).bit_length()
        self.conns[0].send_capsule(
            struct.pack("<H255s15x", 0, self.session.hex().encode() if name is None else name), b"")
        kind, count, self.address, self.key, length = struct.unpack(
            "<HH4xQII", self.conns[0].read_fpdu()[3])
        assert (kind, count, length) == (1, 1, self.depth * self.chunk_bytes)
        self.conn = self.conns[1]
        self.buffers, self.responses, self.invalidated = {}, {}, []

    def place(self, chunk, offset, data, key=None):
        address = self.address + chunk * self.chunk_bytes + offset
        self.conn.socket.sendall(b"".join(
            self.conn.tagged(data[at:at + 30000], 0, key or self.key, address + at)
            for at in range(0, len(data), 30000)))

    def signal(self, kind, payload=0, cid=1):
        self.conns[cid].send_capsule(struct.pack(">I4x", kind << 28 | payload), b"")

    def post(self, message, data=None, length=0, chunk=0, flags=0, header=None):
        """A write of `data`, or else a read of `length` bytes."""
        self.buffers[chunk] = bytearray(length)
        if header is None and data is None:
            header = struct.pack("<4HQII", 3, len(message), flags, length > 0, 0, chunk + 1, length)
        self.place(chunk, length, (data or b"") + message
                   + (header or struct.pack("<HH", 2, len(message))))
        self.signal(0, chunk << self.bits | length + len(data or b"") + len(message))

    def wait(self, chunk=0):
        while chunk not in self.responses:
            opcode, key, offset, payload = self.conn.read_fpdu()
            if opcode == 0:
                self.buffers[key - 1][offset:offset + len(payload)] = payload
            elif opcode == 4:
                assert payload == b""
                self.invalidated.append(key)
            else:
                word, zero = struct.unpack(">II", payload)
                done = word & 0x7FFFF
                assert word >> 28 in (1, 2) and zero == 0
                self.responses[done] = Response(word >> 19 & 511, word >> 28 == 2,
                                                bytes(self.buffers.pop(done)))
        return self.responses.pop(chunk)

    def call(self, *arguments, chunk=0, **options):
        self.post(*arguments, chunk=chunk, **options)
        return self.wait(chunk)

    def open(self, name=b"disk", mode=1):
        """Returns the errno, and on success sets `device`."""
        response = self.call(struct.pack("<HxxBx255s3x", 2, mode, name), length=56)
        if not response.errno:
            self.device, self.sectors = struct.unpack_from("<IQ", response.data, 4)
            self.geometry = struct.unpack_from("<IIHH", response.data, 28)
        return response.errno

    def close_device(self):
        return self.call(struct.pack("<HxxI", 5, self.device), b"").errno

    def write(self, sector, data, flags=0, **options):
        return self.call(io_message(self.device, WRITE | flags, sector, len(data)), data,
                         **options).errno

    def read(self, sector, length, **options):
        response = self.call(io_message(self.device, READ, sector, length), length=length,
                             **options)
        assert response.errno == 0
        return response.data

    def has_ended(self):
        """Reads on until the server has closed both connections."""
        for conn in self.conns:
            try:
                while True:
                    conn.read_fpdu()
            except Closed:
                pass
        return True


class Relay:
    """A network path from `host` to the server, which counts bytes, and can be slow or cut."""

    def __init__(self, server, host, delay_s=0):
        self.target = host, server.banner["rtrs_port"]
        self.listener = socket.create_server((host, 0))
        self.address = f"{host}:{self.listener.getsockname()[1]}"
        self.delay_s, self.carried, self.sockets = delay_s, 0, []
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        while True:
            near = self.listener.accept()[0]
            far = socket.create_connection(self.target)
            self.sockets += [near, far]
            for ends in ((near, far), (far, near)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self.carry, args=ends, daemon=True).start()

    def carry(self, source, sink):
        try:
            while data := source.recv(1 << 20):
                self.flowing.wait()
                threading.Event().wait(self.delay_s)
                sink.sendall(data)
                self.carried += len(data)
            self.flowing.wait()
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            pass

    def reset(self):
        while self.sockets:
            try:
                self.sockets.pop().shutdown(socket.SHUT_RDWR)
            except OSError:
                pass
