"""With the write cache off, every change is durable when it completes, and hosts are told."""
from pathlib import Path

import pytest

import iscsi_peer as scsi
from disks import BLOCK, attach, stored
from harness import MIB, NQN, each_way, ferry_json, refusal
from peer import GET, SET, Host, command
from test_scsi import BAD_LIST, copy, designators, select

WRITE_CACHE, INVALID_FIELD = 0x06, 0x02
A, B, C = (fill * BLOCK for fill in (b"a", b"b", b"d"))


@pytest.fixture
def uncached(serve):
    server = serve("--write-cache", "off", "--size", "1M", "disk.img", faults={})
    (server.faults / "durable").write_bytes(bytes(MIB))
    return server


def after_power_cut(server, lba):
    return stored(server.faults / "durable", lba)


def reports_cache(host):
    return bool(host.identify(1)[525] & 1)


@each_way
def test_plain_changes_survive_a_power_cut(uncached, transport):
    disk = attach(uncached, transport)
    assert disk.write(0, A * 16) == 0 and after_power_cut(uncached, 0) == A
    assert disk.zero(0, 8) == 0 and after_power_cut(uncached, 0) == bytes(BLOCK)
    assert disk.discard(8, 8) == 0 and after_power_cut(uncached, 8) == bytes(BLOCK)


def test_emulated_commands_survive_a_power_cut(uncached):
    session = scsi.Session(uncached)
    for request, lba, expected in (
            ((scsi.blocks(scsi.WRITE_SAME, 0, 4), A), 3, A),
            ((scsi.blocks(0x89, 0, 1), A + B), 0, B),
            ((scsi.blocks(scsi.ORWRITE, 0, 1), C), 0, b"f" * BLOCK),
            (copy([designators(session)[3]], (0, 0, 1, 1, 9)), 9, A)):
        session.ok(*request)
        assert after_power_cut(uncached, lba) == expected


@each_way
@pytest.mark.parametrize("setting", ["on", "off"])
def test_hosts_are_told(serve, transport, setting):
    Path("ferry.yaml").write_text(f"volumes:\n  - source: mem:1M\n    write-cache: {setting}\n")
    server = serve("--config", "ferry.yaml", nqn=None)
    assert ferry_json("info", server.url(transport))["write_cache"] == (setting == "on")


def test_a_host_cannot_turn_it_on(uncached):
    session, host = scsi.Session(uncached), Host(uncached)
    page = bytearray(session.ok(b"\x1a\x08\x08\0\xff", length=255)[4:])
    session.ok(*select(bytes(page)))
    page[2] |= 4
    assert session.outcome(*select(bytes(page))) == BAD_LIST
    assert session.vpd(0x86)[6] == 0
    for opcode in (GET, SET):
        assert host.admin.status(command(opcode, 0, WRITE_CACHE, 1)) == INVALID_FIELD


def test_a_namespace_added_later_is_safe_with_a_host_that_never_flushes(serve):
    server = serve("--subsystem", NQN, "--write-cache", "off", "mem:1M", nqn=None, faults={})
    early = Host(server)
    server.ctl("add", "--subsystem", NQN, "--size", "1M", "cached.img")
    (server.faults / "durable").write_bytes(bytes(MIB))
    second_path, late = Host(server), Host(server, hostid=b"l" * 16)
    assert [reports_cache(host) for host in (early, second_path, late)] == [False, False, True]
    assert late.write(0, A, nsid=2) == 0 and after_power_cut(server, 0) == bytes(BLOCK)
    for lba, host in enumerate((early, second_path)):
        assert host.write(lba, B, nsid=2) == 0 and after_power_cut(server, lba) == B


def test_the_value_is_on_or_off():
    assert "not on or off" in refusal("serve", "--write-cache", "back", "mem:1M", status=2)
