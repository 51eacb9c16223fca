"""Wireshark's dissectors read what our two ends send each other."""
import os
import signal
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import FERRY, await_true, needs_root, run


def decode(options, *arguments):
    return run("tshark", "-r", "capture", "-o", "tcp.reassemble_out_of_order:TRUE", *options,
               *arguments).stdout


def values(options, field):
    return set(decode(options, "-T", "fields", "-e", field).replace(",", " ").split())


@contextmanager
def capturing(server, ends, prefix=()):
    """The capture is complete once so many connections have ended."""
    with subprocess.Popen([*prefix, "dumpcap", "-q", "-B", "64", "-i", "lo", "-f",
                           f"tcp port {server.port}", "-w", "capture"], stderr=subprocess.PIPE,
                          text=True) as dumpcap:
        try:
            assert any(line.startswith("File:") for line in dumpcap.stderr)
            yield
            await_true(lambda: len(set(run(
                "tshark", "-r", "capture", "-Y", "tcp.flags.fin == 1", "-T", "fields", "-e",
                "tcp.stream", status=None).stdout.split())) == ends)
        finally:
            dumpcap.send_signal(signal.SIGTERM)


def capture(server, transport, flags, prefix=()):
    Path("sample").write_bytes(os.urandom(8192) + bytes(8192) + os.urandom(300 * 1024))
    # The copy has two queues, and asks discovery for other paths.
    with capturing(server, 4, prefix):
        run(*prefix, FERRY, "ls", *flags, server.url(transport))
        run(*prefix, FERRY, "copy", "--verify", *flags, "sample", server.url(transport))


@needs_root
@pytest.mark.parametrize("flags", [[], ["--crc"]], ids=["plain", "crc"])
def test_mpa_ddp_and_rdmap(serve, flags):
    capture(serve("mem:1M"), "rdma", flags)
    # The other protocols would each try to find themselves in NVMe's capsules.
    options = ["-o", "tcp.try_heuristic_first:TRUE", "--disable-protocol", "rpcordma",
               "--disable-protocol", "smb_direct"]
    assert not decode(options, "-Y", "_ws.malformed || (iwarp_mpa && _ws.expert.severity == error)")
    assert values(options, "iwarp_mpa.rev") == {"2"}
    assert {int(code, 0) for code in values(options, "iwarp_rdma.opcode")} == {0, 1, 2, 3, 4}
    details = decode(options, "-O", "iwarp_mpa")
    assert "Bad CRC32" not in details and ("Good CRC32" in details) == bool(flags)


def fpdu_starts(sent):
    """The offsets of the MPA frame and of each FPDU in all that one end sent."""
    starts, at = {0}, 20 + struct.unpack_from(">H", sent, 18)[0]
    while at < len(sent):
        starts.add(at)
        at += (struct.unpack_from(">H", sent, at)[0] + 5) // 4 * 4 + 4
    return starts


def packets_sent():
    """For each end of each connection: all that it sent, and its packets by their offsets.

    If a window stays too small for 200 ms, TCP probes it with a part of a segment, which no sender
    can prevent. The rest of that segment is left out.
    """
    ends, probe_ends = {}, set()
    for line in decode([], "-Y", "tcp.len > 0", "-T", "fields", "-e", "tcp.stream", "-e",
                       "tcp.srcport", "-e", "tcp.seq", "-e", "tcp.time_delta", "-e",
                       "tcp.payload").splitlines():
        stream, port, sequence, silence_s, payload = line.split()
        at, packet = int(sequence) - 1, bytes.fromhex(payload)
        ends.setdefault((stream, port), {}).setdefault(at, packet)
        if float(silence_s) > 0.15:
            probe_ends.add(((stream, port), at + len(packet)))
    for end, packets in ends.items():
        sent = bytearray()
        for at in sorted(packets):
            sent[at:at + len(packets[at])] = packets[at]
        yield sent, {at: packets[at] for at in packets if (end, at) not in probe_ends}


def segment_cuts(packets, segment):
    return {cut for at in packets for cut in range(at, at + len(packets[at]), segment)}


@needs_root
@pytest.mark.parametrize("mtu", [1500, 1450])
def test_under_crc_segments_begin_with_an_fpdu_and_share_sends(serve, mtu):
    """Loopback shows a packet as TCP hands it down, before it is cut into segments."""
    # The receive windows are small, so that sends often reach their edge.
    network = (f"ip link set lo mtu {mtu} up && sysctl -q net.ipv4.tcp_rmem='4096 131072 131072' "
               '&& exec "$@"')
    server = serve("mem:1M", prefix=["unshare", "-n", "sh", "-c", network, "-"])
    capture(server, "rdma", ["--crc"], ["nsenter", "-n", "-t", str(server.process.pid)])
    segment, bulky = mtu - 52, 0
    for sent, packets in packets_sent():
        cuts = segment_cuts(packets, segment)
        assert cuts <= fpdu_starts(sent)
        if len(sent) > 300 * 1024:
            bulky += 1
            # No FPDU can fill a segment whose size is not a multiple of 4.
            assert segment % 4 or len(packets) < len(cuts) / 3
    assert bulky == 2


@needs_root
@pytest.mark.parametrize("flags", [[], ["--digests"]], ids=["plain", "digests"])
def test_nvme_tcp(serve, flags):
    server = serve("mem:1M")
    capture(server, "tcp", flags)
    options = ["-d", f"tcp.port=={server.port},nvme-tcp", "-o", "nvme-tcp.check_hdgst:TRUE",
               "-o", "nvme-tcp.check_ddgst:TRUE"]
    assert decode(options, "-Y", "_ws.malformed") == ""
    assert {int(kind) for kind in values(options, "nvme-tcp.type")} == {0, 1, 4, 5, 6, 7, 9}
    for field in ("nvme-tcp.hdgst.status", "nvme-tcp.ddgst.status"):
        assert values(options, field) == ({"1"} if flags else set())
