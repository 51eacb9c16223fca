#!/usr/bin/python3 -S
"""A new program for an upgrade. It says that it is ready, and exits when the state comes."""
import os
import struct

SOCKET = 3
HEADER = struct.Struct("<8sIIQ")
BATCH_FDS = 253
READY = b'{"step": "ready", "ferry": "0"}'


def receive(length):
    data = b""
    while len(data) < length:
        more = os.read(SOCKET, length - len(data))
        assert more
        data += more
    return data


magic, document_bytes, fd_count, data_bytes = HEADER.unpack(receive(HEADER.size))
receive(document_bytes + data_bytes + -(-fd_count // BATCH_FDS))
os.write(SOCKET, HEADER.pack(magic, len(READY), 0, 0) + READY)
receive(HEADER.size)
os._exit(42)
