"""usage: silent_target.py ADDRESS PORT

Accepts one NVMe host over iWARP, and ignores its first message as a passive siw can. It fails
unless an empty Write follows, which would make siw look again.
"""
import socket
import sys

from peer import RdmaResponder

SEND, WRITE = 3, 0

with socket.create_server((sys.argv[1], int(sys.argv[2]))) as listener:
    print("waiting", flush=True)
    target = RdmaResponder(listener.accept()[0])
    target.reply(16, 16)
    target.read_until(SEND)
    opcode, _, _, payload = target.read_fpdu()
    assert (opcode, payload) == (WRITE, b"")
