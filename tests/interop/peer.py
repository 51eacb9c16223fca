"""An NVMe-oF host over TCP and over iWARP that shares no code with ferry, and can misbehave."""
import socket
import struct
from collections import namedtuple

from crc32c import crc32c

from harness import NQN, PATIENCE_S

DISCOVERY = "nqn.2014-08.org.nvmexpress.discovery"
HOST_NQN = "nqn.2026-01.test:host"
FLUSH, WRITE, READ, ZEROES, DSM = 0x00, 0x01, 0x02, 0x08, 0x09
LOG, IDENTIFY, ABORT, SET, GET, EVENT, KEEP_ALIVE = 0x02, 0x06, 0x08, 0x09, 0x0A, 0x0C, 0x18
COMPARE, VERIFY, REGISTER, REPORT, ACQUIRE, RELEASE, COPY = 0x05, 0x0C, 0x0D, 0x0E, 0x11, 0x15, 0x19
FABRICS = 0x7F
FUA = 1 << 30
CC, CSTS = 0x14, 0x1C

Reply = namedtuple("Reply", "status final result head data")


class Closed(Exception):
    """The target ended the connection. The argument is its reason, if it gave one."""


def command(opcode, nsid=0, *words):
    return struct.pack("<BBxxI32x6I", opcode, 0x40, nsid, *words, *[0] * (6 - len(words)))


def blocks(opcode, lba, count, flags=0, nsid=1):
    return command(opcode, nsid, lba & 0xFFFFFFFF, lba >> 32, count - 1 | flags)


def fused(entry, which):
    return entry[:1] + bytes([entry[1] | which]) + entry[2:]


def plain_sgl(kind, length, offset=0):
    return struct.pack("<QI3xB", offset, length, kind)


class Queue:
    def __init__(self, port, host):
        self.socket = socket.create_connection((host, port), PATIENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.cid = 0
        self.buffers = {}
        self.replies = {}

    def receive(self, length):
        data = b""
        while len(data) < length:
            try:
                more = self.socket.recv(length - len(data))
            except ConnectionResetError:
                more = b""
            if not more:
                raise Closed(None)
            data += more
        return data

    def submit(self, entry, out=b"", length=0, in_capsule=False, sgl=None):
        """Sends `out`, or expects `length` bytes back. Returns the command's ID."""
        self.cid = self.cid % 0xFFFE + 1
        self.buffers[self.cid] = bytearray(out or length)
        if sgl is None:
            sgl = plain_sgl(0x01, len(out)) if in_capsule else self.describe(len(out) or length)
        entry = entry[:2] + struct.pack("<H", self.cid) + entry[4:24] + sgl + entry[40:]
        self.send_capsule(entry, out if in_capsule else b"")
        return self.cid

    def complete(self, entry):
        result, head, _, cid, status = struct.unpack("<QHHHH", entry)
        self.replies[cid] = Reply(status >> 1 & 0x7FF, bool(status >> 15), result, head,
                                  bytes(self.buffers.pop(cid)))

    def wait(self, cid):
        while cid not in self.replies:
            self.step()
        return self.replies.pop(cid)

    def execute(self, *arguments, **options):
        return self.wait(self.submit(*arguments, **options))

    def ok(self, *arguments, **options):
        reply = self.execute(*arguments, **options)
        assert reply.status == 0, hex(reply.status)
        return reply

    def status(self, *arguments, **options):
        return self.execute(*arguments, **options).status

    def connect(self, qid=0, cntlid=0xFFFF, nqn=NQN, host_nqn=HOST_NQN, entries=32, kato=0,
                attributes=0, recfmt=0, hostid=b"h" * 16):
        data = struct.pack("<16sH238x256s256s256x", hostid, cntlid, nqn.encode(), host_nqn.encode())
        return self.execute(command(FABRICS, 1, recfmt | qid << 16, entries - 1 | attributes << 16,
                                    kato), data)

    def get(self, offset):
        return self.ok(command(FABRICS, 4, offset == 0, offset)).result

    def set_cc(self, value):
        return self.submit(command(FABRICS, 0, 0, CC, value))

    def ending(self):
        """Reads on until the target ends the connection, and returns its reason."""
        try:
            while True:
                self.step()
        except Closed as closed:
            return closed.args[0]


class TcpQueue(Queue):
    def __init__(self, port, qid=0, entries=32, host="127.0.0.1", digests=0, hpda=0, greet=True):
        super().__init__(port, host)
        self.digests = 0
        self.offsets = set()
        if greet:
            self.send_pdu(0, struct.pack("<HBB116x", 0, hpda, digests))
            assert self.read_pdu()[2][:4] == struct.pack("<HBB", 0, 0, digests)
            self.digests = digests

    def pdu(self, kind, specific, data=b"", flags=0):
        digests = self.digests if data else self.digests & 1
        front = 8 + len(specific) + 4 * (digests & 1)
        header = struct.pack("<BBBBI", kind, flags | digests, 8 + len(specific), front * bool(data),
                             front + len(data) + 2 * (digests & 2)) + specific
        return b"".join(part + (struct.pack("<I", crc32c(part)) if digests & bit else b"")
                        for bit, part in ((1, header), (2, data)))

    def send_pdu(self, *arguments):
        self.socket.sendall(self.pdu(*arguments))

    def read_pdu(self):
        header = self.receive(8)
        kind, flags, hlen, pdo, plen = struct.unpack("<BBBBI", header)
        whole = header + self.receive(plen - 8)
        data = whole[pdo:plen - 2 * (flags & 2)] if pdo else b""
        if kind == 3:
            raise Closed(struct.unpack_from("<H", whole, 8)[0])
        assert flags & 3 == (self.digests if data else self.digests & 1)
        assert not flags & 1 or whole[hlen:hlen + 4] == struct.pack("<I", crc32c(whole[:hlen]))
        assert not flags & 2 or whole[-4:] == struct.pack("<I", crc32c(data))
        self.offsets.add(pdo)
        return kind, flags, whole[8:hlen], data

    def describe(self, length):
        return plain_sgl(0x5A, length)

    def send_capsule(self, entry, data):
        self.send_pdu(4, entry, data)

    def step(self):
        kind, flags, specific, data = self.read_pdu()
        cid, tag, offset, length = struct.unpack("<HHII4x", specific)
        if kind == 5:
            self.complete(specific)
        elif kind == 7:
            self.buffers[cid][offset:offset + length] = data
            if flags & 8:
                self.complete(struct.pack("<QHHHH", 0, 0xFFFF, 0, cid, 0))
        else:
            assert kind == 9
            for at in range(offset, offset + length, 20000):
                piece = bytes(self.buffers[cid][at:min(at + 20000, offset + length)])
                self.send_pdu(6, struct.pack("<HHII4x", cid, tag, at, len(piece)), piece,
                              4 * (at + 20000 >= offset + length))


def rdma_request(qid=0, entries=32, recfmt=0, receives=None):
    return struct.pack("<HHHH24x", recfmt, qid, entries if receives is None else receives,
                       entries - 1)


class RdmaQueue(Queue):
    """A buffer's key is its command's ID, and its address is that times 2**32."""

    def __init__(self, port, qid=0, entries=32, host="127.0.0.1", private=None, revision=2,
                 flags=0, ird=16, ord_word=0):
        super().__init__(port, host)
        private = rdma_request(qid, entries) if private is None else private
        if revision == 2:
            flags |= 0x10
            private = struct.pack(">HH", ird, ord_word) + private
        self.socket.sendall(b"MPA ID Req Frame" + struct.pack(">BBH", flags, revision, len(private))
                            + private)
        key, self.flags, self.revision, length = struct.unpack(">16sBBH", self.receive(20))
        assert key == b"MPA ID Rep Frame"
        self.private = self.receive(length)
        if self.flags & 0x10:
            self.ird, self.ord = struct.unpack_from(">HH", self.private)
            self.private = self.private[4:]
        self.rejected = bool(self.flags & 0x20)
        self.msn = 0
        self.invalidated = []

    def fpdu(self, segment):
        framed = struct.pack(">H", len(segment)) + segment + bytes(-(2 + len(segment)) % 4)
        return framed + struct.pack("<I", crc32c(framed) if self.flags & 0x40 else 0)

    def untagged(self, payload, opcode=3, queue=0, msn=None, offset=0, stag=0, ddp=0x41):
        return self.fpdu(struct.pack(">BBIIII", ddp, 0x40 | opcode, stag, queue,
                                     self.msn + 1 if msn is None else msn, offset) + payload)

    def tagged(self, payload, opcode, stag, offset, last=True):
        return self.fpdu(struct.pack(">BBIQ", 0x81 | 0x40 * last, 0x40 | opcode, stag, offset)
                         + payload)

    def read_fpdu(self):
        """Returns the opcode, the STag, the tagged offset if any, and the payload."""
        start = self.receive(2)
        length = struct.unpack(">H", start)[0]
        whole = start + self.receive(length + -(2 + length) % 4 + 4)
        segment = whole[2:2 + length]
        assert self.fpdu(segment) == whole
        ddp, rdmap, stag, offset = struct.unpack_from(">BBIQ", segment)
        payload = segment[14 if ddp & 0x80 else 18:]
        if rdmap & 15 == 7:
            raise Closed(struct.unpack_from(">H", payload)[0])
        return rdmap & 15, stag, offset, payload

    def describe(self, length):
        return struct.pack("<Q3sIB", self.cid << 32, length.to_bytes(3, "little"), self.cid, 0x4F)

    def send_capsule(self, entry, data):
        self.socket.sendall(self.untagged(entry + data))
        self.msn += 1

    def answer_read(self, request):
        sink, sink_offset, size, key, address = struct.unpack(">IQIIQ", request)
        data = bytes(self.buffers[key][address - (key << 32):][:size])
        for at in range(0, size, 20001):
            self.socket.sendall(self.tagged(data[at:at + 20001], 2, sink, sink_offset + at,
                                            at + 20001 >= size))

    def step(self):
        opcode, stag, offset, payload = self.read_fpdu()
        if opcode == 0:
            at = offset - (stag << 32)
            assert 0 <= at <= len(self.buffers[stag]) - len(payload)
            self.buffers[stag][at:at + len(payload)] = payload
        elif opcode == 1:
            self.answer_read(payload)
        else:
            self.invalidated += [stag] * (opcode == 4)
            self.complete(payload)


class RdmaResponder(RdmaQueue):
    """The passive end of an iWARP connection. It asks for CRC, as adapters do."""

    def __init__(self, connection):
        self.socket, self.flags, self.msn = connection, 0x50, 0
        connection.settimeout(PATIENCE_S)
        key, flags, revision, length = struct.unpack(">16sBBH", self.receive(20))
        assert (key, flags & 0x10, revision) == (b"MPA ID Req Frame", 0x10, 2)
        self.ird, self.ord = struct.unpack_from(">HH", self.receive(length))

    def reply(self, ird, ord_word):
        self.socket.sendall(b"MPA ID Rep Frame" + struct.pack(">BBHHH", self.flags, 2, 36, ird,
                                                              ord_word)
                            + struct.pack("<HH28x", 0, 32))

    def read_until(self, opcode):
        """The payload of the next such FPDU. Only empty Writes may come before it."""
        while (fpdu := self.read_fpdu())[0] != opcode:
            assert (fpdu[0], fpdu[3]) == (0, b"")
        return fpdu[3]


QUEUES = {"tcp": TcpQueue, "rdma": RdmaQueue}


class Host:
    """An enabled controller: `admin`, and `io` unless it is for discovery."""

    def __init__(self, server, transport="tcp", nqn=NQN, kato=0, attributes=0, hostid=b"h" * 16,
                 **options):
        self.hostid, self.host_nqn = hostid, options.pop("host_nqn", HOST_NQN)
        self.new_queue = lambda qid, entries=128: QUEUES[transport](server.port, qid, entries,
                                                                    **options)
        self.admin = self.new_queue(0, 32)
        # A test may keep only an I/O queue, which would end with a collected admin queue.
        server.admin_queues.append(self.admin)
        connected = self.admin.connect(nqn=nqn, kato=kato, hostid=hostid, host_nqn=self.host_nqn)
        assert connected.status == 0
        self.id, self.nqn = connected.result, nqn
        assert self.admin.wait(self.admin.set_cc(0x460001)).status == 0
        if nqn != DISCOVERY:
            self.io = self.io_queue(1, attributes=attributes)

    def io_queue(self, qid, entries=128, **options):
        queue = self.new_queue(qid, entries)
        assert queue.connect(qid, self.id, self.nqn, entries=entries, hostid=self.hostid,
                             host_nqn=self.host_nqn, **options).status == 0
        return queue

    def write(self, lba, data, flags=0, nsid=1, **options):
        return self.io.status(blocks(WRITE, lba, len(data) // 512, flags, nsid), data, **options)

    def read(self, lba, count, nsid=1):
        return self.io.ok(blocks(READ, lba, count, nsid=nsid), length=count * 512).data

    def flush(self):
        return self.io.status(command(FLUSH, 1))

    def reserve(self, opcode, word, key=0, new_key=0):
        keys = struct.pack("<QQ", key, new_key)
        return self.io.status(command(opcode, 1, word), keys[:8] if opcode == RELEASE else keys)

    def report(self):
        """The reservation's type, and each registrant's key with whether it holds that."""
        data = self.io.ok(command(REPORT, 1, 1023, 1), length=4096).data
        kind, count = struct.unpack_from("<BH", data, 4)
        return kind, {key: bool(holds) for holds, key in struct.iter_unpack(
            "<2xB5xQ48x", data[64:64 + 64 * count])}

    def copy(self, lba, *ranges):
        return self.io.status(command(COPY, 1, lba, 0, len(ranges) - 1), b"".join(
            struct.pack("<8xQH14x", first, count - 1) for first, count in ranges))

    def swap(self, lba, old, new, in_capsule=(True, True)):
        """Compare and Write. Returns the statuses of both."""
        ids = [self.io.submit(fused(blocks(opcode, lba, len(data) // 512), which + 1), data,
                              in_capsule=in_capsule[which])
               for which, (opcode, data) in enumerate([(COMPARE, old), (WRITE, new)])]
        return tuple(self.io.wait(cid).status for cid in ids)

    def await_events(self):
        self.admin.ok(command(SET, 0, 0x0B, 0x900))
        return self.admin.submit(command(EVENT))

    def identify(self, cns, nsid=0):
        return self.admin.ok(command(IDENTIFY, nsid, cns), length=4096).data

    def log(self, page, length, offset=0, retain=False):
        return self.admin.ok(command(LOG, 0xFFFFFFFF, page | retain << 15 | length // 4 - 1 << 16,
                                     0, offset), length=length).data

    def close(self):
        self.io.socket.close()
        self.admin.socket.close()
