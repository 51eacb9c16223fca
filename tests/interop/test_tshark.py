"""Wireshark's dissectors read what our two ends send each other."""
import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import await_true, ferry, needs_root, run


def decode(options, *arguments):
    return run("tshark", "-r", "capture", "-o", "tcp.reassemble_out_of_order:TRUE", *options,
               *arguments).stdout


def values(options, field):
    return set(decode(options, "-T", "fields", "-e", field).replace(",", " ").split())


def capture(server, transport, flags):
    Path("sample").write_bytes(os.urandom(8192) + bytes(8192) + os.urandom(300 * 1024))
    with subprocess.Popen(["dumpcap", "-q", "-B", "64", "-i", "lo", "-f", f"tcp port {server.port}",
                           "-w", "capture"], stderr=subprocess.PIPE, text=True) as dumpcap:
        try:
            assert any(line.startswith("File:") for line in dumpcap.stderr)
            ferry("ls", *flags, server.url(transport))
            ferry("copy", "--verify", *flags, "sample", server.url(transport))
            # The copy has two queues, and asks discovery for other paths.
            await_true(lambda: len(set(run(
                "tshark", "-r", "capture", "-Y", "tcp.flags.fin == 1", "-T", "fields", "-e",
                "tcp.stream", status=None).stdout.split())) == 4)
        finally:
            dumpcap.send_signal(signal.SIGTERM)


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
