"""An iSCSI initiator over TCP and over iSER that shares no code with ferry, and can misbehave."""
import itertools
import struct
from collections import deque, namedtuple

import pytest
from crc32c import crc32c

from harness import IQN
from peer import Closed, Queue, RdmaQueue

INITIATOR = "iqn.2026-01.test:host"
NOP, COMMAND, MANAGEMENT, LOGIN, TEXT, DATA_OUT, LOGOUT = range(7)
IMMEDIATE, FINAL, CONTINUE, NO_TAG = 0x40, 0x80, 0x40, 0xFFFFFFFF
TO_OPERATIONAL, TO_FULL = 0x81, 0x87
READ, WRITE, VERIFY, ORWRITE, WRITE_SAME, FUA = 0x88, 0x8A, 0x8F, 0x8B, 0x93, 0x08
GOOD, CONFLICT, TASK_ABORTED = 0, 0x18 << 24, 0x40 << 24
TEST_UNIT_READY, SYNCHRONIZE = bytes(6), b"\x35"

each_carrier = pytest.mark.parametrize("carrier", ["iscsi", "iser"])
isids = itertools.count(1)

# The outcome is the status, then the sense key, the code and its qualifier, a byte each.
Reply = namedtuple("Reply", "outcome data residual sense")


class Pdu(namedtuple("Pdu", "header data")):
    def word(self, offset):
        return int.from_bytes(self.header[offset:offset + 4], "big")

    @property
    def pairs(self):
        return [tuple(pair.split("=", 1)) for pair in self.data.decode().split("\0") if pair]

    @property
    def login_status(self):
        return self.word(36) >> 16


def check(sense):
    return 2 << 24 | sense


def text(**keys):
    return "".join(f"{key}={value}\0" for key, value in keys.items()).encode()


def blocks(opcode, lba, count, flags=0):
    return struct.pack(">BBQIxx", opcode, flags, lba, count)


class TcpWire(Queue):
    def __init__(self, port, host):
        super().__init__(port, host)
        self.digests = False

    def frame(self, header, data):
        parts = [header] + [data + bytes(-len(data) % 4)] * bool(data)
        return b"".join(part + struct.pack("<I", crc32c(part)) * self.digests for part in parts)

    def send(self, header, data, keys=None):
        self.socket.sendall(self.frame(header, data))

    def read(self):
        header = self.receive(48 + 4 * self.digests)
        length = int.from_bytes(header[5:8], "big")
        data = self.receive(length + -length % 4 + 4 * (self.digests and length > 0))
        assert self.frame(header[:48], data[:length]) == header + data
        return Pdu(header[:48], data[:length])


class IserWire(RdmaQueue):
    def __init__(self, port, host, flags=0x80, **options):
        super().__init__(port, host=host, private=bytes([flags, 0, 0, 0]), **options)
        self.arrived = deque()

    def send(self, header, data, keys=None):
        self.send_capsule((keys or b"\x10" + bytes(27)) + header, data)

    def complete(self, entry):
        assert entry[:28] == b"\x10" + bytes(27)
        assert len(entry) == 76 + int.from_bytes(entry[33:36], "big")
        self.arrived.append(Pdu(entry[28:76], entry[76:]))

    def read(self):
        while not self.arrived:
            self.step()
        return self.arrived.popleft()


class Session:
    """Unless `login` is false, it is logged in, and has heard LUN 0's first unit attention."""

    def __init__(self, server, carrier="iscsi", login=True, name=INITIATOR, isid=None,
                 host="127.0.0.1", wire=None, target=IQN, **keys):
        self.iser = carrier == "iser"
        self.wire = (IserWire if self.iser else TcpWire)(server.iscsi_port, host, **wire or {})
        self.names = {"InitiatorName": name, **({"TargetName": target} if target else
                                                {"SessionType": "Discovery"})}
        self.isid = isid or next(isids)
        self.tag, self.cmd_sn, self.stat_sn, self.max_cmd_sn = 0, 0xFFFFFFF0, None, None
        self.replies, self.others, self.data_pdus = {}, [], []
        if login:
            self.finish_login(**self.names, **keys)
        if login and target:
            assert self.outcome(TEST_UNIT_READY) == check(0x062900)

    def header(self, opcode, flags, length=0, lun=0, word=NO_TAG, rest=b""):
        self.tag += 1
        header = struct.pack(">BBxxIQIIII16s", opcode, flags, length, lun, self.tag, word,
                             self.cmd_sn, 0, rest)
        self.cmd_sn = self.cmd_sn + (opcode < IMMEDIATE) & NO_TAG
        return header

    def send(self, opcode, flags=FINAL, data=b"", lun=0, **fields):
        lun = self.isid << 16 if opcode & 0x3F == LOGIN else lun << 48
        self.wire.send(self.header(opcode, flags, len(data), lun, **fields), data)
        return self.tag

    def login(self, flags=TO_FULL, data=b"", **keys):
        return self.wait(self.send(LOGIN | IMMEDIATE, flags, data + text(**keys), word=0))

    def finish_login(self, **keys):
        reply = self.login(**keys, **({"RDMAExtensions": "Yes"} if self.iser else {}))
        assert (reply.login_status, reply.header[1]) == (0, TO_FULL) and reply.word(12) & 0xFFFF
        self.agreed = dict(reply.pairs)
        self.wire.digests = self.agreed.get("HeaderDigest") == "CRC32C"

    def submit(self, cdb, out=b"", length=0, lun=0, immediate=0, attribute=1, final=FINAL):
        """Sends `out`, `immediate` bytes of it at once, or expects `length` bytes back."""
        flags = final | attribute | 0x20 * bool(out) | 0x40 * bool(length)
        header = self.header(COMMAND, flags, immediate, lun << 48, len(out) or length, cdb)
        self.wire.buffers[self.tag] = bytearray(out or length)
        buffer = struct.pack(">IQ", self.tag, (self.tag << 32) + immediate)
        valid = struct.pack(">B3x", 0x10 | 8 * (len(out) > immediate) | 4 * bool(length))
        self.wire.send(header, out[:immediate], valid + buffer * 2)
        return self.tag

    def data_out(self, tag, transfer_tag, offset, length, step=20000):
        for number, at in enumerate(range(offset, offset + length, step)):
            data = bytes(self.wire.buffers[tag][at:min(at + step, offset + length)])
            self.wire.send(struct.pack(">BBxxI8xII12xII4x", DATA_OUT,
                                       FINAL * (at + step >= offset + length), len(data), tag,
                                       transfer_tag, number, at), data)

    def finish(self, pdu, sense):
        code = b"" if not sense else sense[1:4] if sense[0] == 0x72 else sense[2:3] + sense[12:14]
        residual = pdu.word(44) * (-1 if pdu.header[1] & 2 else 1)
        self.replies[pdu.word(16)] = Reply(pdu.header[3] << 24 | int.from_bytes(code, "big"),
                                           bytes(self.wire.buffers.pop(pdu.word(16))), residual,
                                           sense)

    def step(self):
        pdu = self.wire.read()
        opcode, tag = pdu.header[0], pdu.word(16)
        self.max_cmd_sn = pdu.word(32)
        if opcode == 0x20 and tag == NO_TAG:
            assert self.stat_sn == pdu.word(24)
            return self.answer_ping(pdu)
        if opcode != 0x31 and (opcode != 0x25 or pdu.header[1] & 1):
            assert self.stat_sn in (None, pdu.word(24))
            self.stat_sn = pdu.word(24) + 1
        if opcode in (0x25, 0x31):
            self.data_pdus.append(pdu)
        if opcode == 0x31:
            self.data_out(tag, pdu.word(20), pdu.word(40), pdu.word(44))
        elif opcode == 0x25:
            self.wire.buffers[tag][pdu.word(40):pdu.word(40) + len(pdu.data)] = pdu.data
            if pdu.header[1] & 1:
                self.finish(pdu, b"")
        elif opcode == 0x21:
            self.finish(pdu, pdu.data[2:])
        elif tag == NO_TAG:
            self.others.append(pdu)
        else:
            self.replies[tag] = pdu

    def answer_ping(self, pdu):
        self.wire.send(struct.pack(">BB6x8sIII20x", NOP | IMMEDIATE, FINAL, pdu.header[8:16],
                                   NO_TAG, pdu.word(20), self.cmd_sn), b"")

    def wait(self, tag):
        while tag not in self.replies:
            self.step()
        return self.replies.pop(tag)

    def execute(self, *arguments, **options):
        return self.wait(self.submit(*arguments, **options))

    def outcome(self, *arguments, **options):
        return self.execute(*arguments, **options).outcome

    def ok(self, *arguments, **options):
        reply = self.execute(*arguments, **options)
        assert reply.outcome == GOOD, hex(reply.outcome)
        return reply.data[:len(reply.data) + min(reply.residual, 0)]

    def write(self, lba, data, flags=0, **options):
        return self.outcome(blocks(WRITE, lba, len(data) // 512, flags), data, **options)

    def read(self, lba, count, **options):
        return self.ok(blocks(READ, lba, count), length=count * 512, **options)

    def vpd(self, page, **options):
        return self.ok(bytes([0x12, 1, page, 8, 0]), length=2048, **options)

    def ping(self, data=b""):
        return self.wait(self.send(NOP | IMMEDIATE, data=data)).data

    def manage(self, function, tag=NO_TAG, lun=0):
        return self.send(MANAGEMENT | IMMEDIATE, FINAL | function, lun=lun, word=tag)

    def managed(self, *arguments, **options):
        return self.wait(self.manage(*arguments, **options)).header[2]

    def reserve_out(self, action, key=0, new_key=0, kind=0, flags=0, more=b""):
        data = struct.pack(">QQ", key, new_key) + (more or struct.pack(">4xB3x", flags))
        return self.outcome(struct.pack(">BBBxxI", 0x5F, action, kind, len(data)), data)

    def reserve_in(self, action):
        return self.ok(struct.pack(">BB5xH", 0x5E, action, 65535), length=65535)

    def ends(self):
        with pytest.raises(Closed):
            while True:
                self.step()

    def close(self):
        self.wire.socket.close()
