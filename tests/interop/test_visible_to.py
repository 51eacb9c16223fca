"""Volumes that only some of an export's hosts see, and the names and numbers that import needs."""
import re
import struct
from pathlib import Path

import pytest

import iscsi_peer as scsi
import peer
import rnbd_peer
from harness import IQN, ferry, ferry_json, refusal, run
from iscsi_peer import GOOD, TEST_UNIT_READY, check
from test_config import member, namespaces, write
from test_scsi import copy, designators, select

ONE, TWO, OTHER = (f"iqn.2026-01.test:{name}" for name in ("one", "two", "other"))
FIRST, SECOND = "nqn.2026-01.test:first", "nqn.2026-01.test:second"
POWERED_ON, RESET, MODE_CHANGED = check(0x062900), check(0x062903), check(0x062A01)
LUNS_CHANGED, NO_UNIT, PROTECTED = check(0x063F0E), check(0x052500), check(0x072700)
NVME_NO_NAMESPACE, NVME_PROTECTED = 0x0B, 0x20
LUN_RESET, WARM_RESET, COLD_RESET = 5, 6, 7
BLOCK = b"data" * 128


def volume(name, number, hosts=None):
    """Its first block is filled with its name."""
    path = Path(f"{name}.img")
    if not path.exists():
        path.write_bytes((name.encode() * 512).ljust(1 << 20, b"\0"))
    return member(name, lun=number, nsid=number + 1,
                  **{} if hosts is None else {"visible-to": hosts})


def entry(host, lun=None, read_only=False):
    return {"host": host, "read-only": read_only, **({} if lun is None else {"lun": lun})}


def start(serve, *volumes, **options):
    return serve("--config", write(*volumes), nqn=None, **options)


def apply(server, *volumes):
    server.ctl("apply", write(*volumes))


def reported(session):
    data = session.ok(struct.pack(">B5xI", 0xA0, 4096), length=4096)
    return [lun for lun, in struct.iter_unpack(">H6x", data[8:])]


def login(server, name):
    """It has heard the first unit attention of each of its LUNs."""
    session = scsi.Session(server, login=False, name=name)
    session.finish_login(**session.names)
    assert all(session.outcome(TEST_UNIT_READY, lun=lun) == POWERED_ON for lun in reported(session))
    return session


def disks(session):
    """Which disk answers at each LUN, whatever unit attentions come first."""
    for lun in reported(session):
        while session.outcome(TEST_UNIT_READY, lun=lun) >> 16 == check(0x060000) >> 16:
            pass
    return {lun: chr(session.read(0, 1, lun=lun)[0]) for lun in reported(session)}


def told_protected(session, lun=0):
    return bool(session.ok(bytes([0x1A, 8, 0x3F, 0, 255]), length=255, lun=lun)[2] & 0x80)


def qemu(server, host, lun, command, *flags, status=0):
    return run("qemu-io", *flags, "-c", command, "--image-opts",
               f"driver=iscsi,transport=tcp,portal=127.0.0.1:{server.iscsi_port},target={IQN},"
               f"lun={lun},initiator-name={host}", status=status)


def libiscsi_luns(server, host):
    listing = run("iscsi-ls", "-s", "-i", host, f"iscsi://127.0.0.1:{server.iscsi_port}").stdout
    return [int(lun) for lun in re.findall(r"^Lun:(\d+)", listing, re.M)]


def test_libiscsi_and_qemu_get_each_hosts_own_disks(serve):
    server = start(serve, volume("a", 0, [ONE, entry(TWO, 1, True)]),
                   volume("b", 1, [entry(TWO, 0)]), volume("c", 2), volume("d", 3, []))
    assert [libiscsi_luns(server, host) for host in (ONE, TWO, OTHER)] == [[0, 2], [0, 1, 2], [2]]
    qemu(server, ONE, 0, "write -P 1 512 512")
    qemu(server, TWO, 0, "write -P 2 512 512")
    qemu(server, TWO, 1, "read -P 1 512 512", "-r")
    assert "write protected" in qemu(server, TWO, 1, "write 512 512", status=1).stderr
    qemu(server, ONE, 1, "read 0 512", "-r", status=1)
    assert [Path(f"{name}.img").read_bytes()[512] for name in "ab"] == [1, 2]


def test_a_hidden_lun_is_out_of_every_commands_reach(serve):
    server = start(serve, volume("a", 0), volume("b", 1, [TWO]))
    one, two = login(server, ONE), login(server, TWO.upper())
    names = [designators(two, lun=lun)[3] for lun in (0, 1)]
    assert two.outcome(b"\x16", lun=1) == GOOD
    assert one.ok(bytes([0x12, 0, 0, 0, 36]), length=36, lun=1)[0] == 0x7F
    assert one.outcome(bytes([0x12, 1, 0x83, 0, 255]), length=255, lun=1) == NO_UNIT
    assert one.write(0, BLOCK, lun=1) == NO_UNIT and one.managed(LUN_RESET, lun=1) == 2
    for segment in (0, 1, 1, 0, 0), (1, 0, 1, 0, 0):
        assert one.outcome(*copy(names, segment)) == check(0x0A0D02)
    assert one.managed(WARM_RESET) == 0 and one.managed(COLD_RESET) == 0
    one.close()
    assert two.outcome(TEST_UNIT_READY, lun=1) == GOOD and disks(two) == {0: "a", 1: "b"}
    assert login(server, TWO).outcome(TEST_UNIT_READY, lun=1) == scsi.CONFLICT


def test_a_read_only_initiator_changes_nothing(serve):
    server = start(serve, volume("a", 0, [entry(ONE, read_only=True), TWO]), volume("b", 1))
    one, two = login(server, ONE), login(server, TWO)
    names = [designators(one, lun=lun)[3] for lun in (0, 1)]
    assert told_protected(one) and not told_protected(two) and not told_protected(one, 1)
    for opcode in scsi.WRITE, scsi.ORWRITE, scsi.WRITE_SAME, 0x8E:
        assert one.outcome(scsi.blocks(opcode, 0, 1), BLOCK) == PROTECTED
    for command in [(scsi.blocks(0x89, 0, 1), b"a" * 512 + BLOCK), (b"\x16",),
                    (struct.pack(">B6xH", 0x42, 24), struct.pack(">HH4xQI4x", 22, 16, 0, 8)),
                    select(bytes([0x0A, 10, 0x22, 0x10, 8, 0x40, 0, 0, 255, 255, 0, 0]))]:
        assert one.outcome(*command) == PROTECTED
    assert one.reserve_out(0, new_key=1) == PROTECTED
    assert one.outcome(*copy(names, (1, 0, 1, 0, 0)), lun=1) == PROTECTED
    assert one.outcome(*copy(names, (0, 1, 1, 0, 1))) == GOOD
    assert one.read(0, 1) == one.read(1, 1, lun=1) == b"a" * 512

    assert two.outcome(b"\x16") == GOOD and one.managed(LUN_RESET) == 0
    assert [one.outcome(TEST_UNIT_READY) for _ in range(2)] == [RESET, scsi.CONFLICT]
    assert two.write(0, BLOCK) == GOOD


def test_nvme_hosts_have_their_own_namespaces(serve):
    server = start(serve, volume("a", 0, [entry(FIRST, read_only=True), SECOND]),
                   volume("b", 1, [SECOND]), volume("c", 2))
    first, second = (peer.Host(server, host_nqn=name, hostid=name[-16:].encode())
                     for name in (FIRST, SECOND))
    assert namespaces(first) == [1, 3] and namespaces(second) == [1, 2, 3]
    assert not any(first.identify(0, 2)) and first.write(0, BLOCK, nsid=2) == NVME_NO_NAMESPACE
    assert first.admin.status(peer.command(peer.IDENTIFY, 2, 3), length=4096) == NVME_NO_NAMESPACE
    assert struct.unpack("<8xH6xI32xI", first.log(0x0C, 56)) == (2, 1, 3)
    assert [host.identify(0, 1)[99] for host in (first, second)] == [1, 0]
    assert {first.write(0, BLOCK), first.io.status(peer.blocks(peer.ZEROES, 0, 1)),
            first.io.status(peer.command(peer.DSM, 1, 0, 4), struct.pack("<4xIQ", 8, 0)),
            first.copy(0, (1, 1)), first.swap(0, b"a" * 512, BLOCK)[1],
            first.reserve(peer.REGISTER, 0, new_key=1)} == {NVME_PROTECTED}
    assert first.read(0, 1) == b"a" * 512 and second.write(0, BLOCK) == 0
    assert reported(login(server, ONE)) == [2]
    assert rnbd_peer.Path(server).open(b"a") != 0 and rnbd_peer.Path(server).open(b"c") == 0


def test_a_change_is_told_only_to_the_initiators_that_it_concerns(serve):
    shared = volume("c", 2)
    server = start(serve, volume("a", 0, [ONE, TWO]), shared)
    one, two = login(server, ONE), login(server, TWO)
    for read_only in True, False:
        apply(server, volume("a", 0, [entry(ONE, read_only=read_only), TWO]), shared)
        assert one.outcome(TEST_UNIT_READY) == MODE_CHANGED and told_protected(one) == read_only
        assert one.write(1, BLOCK) == (PROTECTED if read_only else GOOD)
    apply(server, volume("a", 0, [entry(ONE, 5), TWO]), shared, volume("b", 1, [ONE]))
    assert one.outcome(TEST_UNIT_READY, lun=2) == LUNS_CHANGED and one.write(0, BLOCK) == NO_UNIT
    assert disks(one) == {1: "b", 2: "c", 5: "a"}
    apply(server, volume("a", 0, [TWO]), shared, volume("b", 1, [ONE]))
    assert disks(one) == {1: "b", 2: "c"}
    assert [two.outcome(TEST_UNIT_READY, lun=lun) for lun in (0, 2)] == [GOOD, GOOD]


@pytest.mark.parametrize("after", [[], [entry(ONE, read_only=True)], [entry(ONE, 5)]],
                         ids=["hidden", "read-only", "moved"])
def test_a_write_that_awaits_its_data_does_not_outlast_a_change(serve, after):
    server = start(serve, volume("a", 0, [ONE]))
    one = login(server, ONE)
    tag = one.submit(scsi.blocks(scsi.WRITE, 0, 1), BLOCK)
    ready = one.wire.read()
    apply(server, volume("a", 0, after))
    one.data_out(tag, ready.word(20), 0, 512)
    assert one.wait(tag).outcome == scsi.TASK_ABORTED
    assert Path("a.img").read_bytes()[:512] == b"a" * 512


def test_a_change_is_told_only_to_the_nvme_hosts_that_it_concerns(serve):
    server = start(serve, volume("a", 0, [FIRST, SECOND]))
    first, second = (peer.Host(server, host_nqn=name) for name in (FIRST, SECOND))
    for hosts, status in [([entry(FIRST, read_only=True)], NVME_PROTECTED),
                          ([], NVME_NO_NAMESPACE), ([FIRST], 0)]:
        event = first.await_events()
        apply(server, volume("a", 0, [*hosts, SECOND]))
        assert first.admin.wait(event).result == 0x040002
        assert struct.unpack_from("<2I", first.log(0x04, 4096)) == (1, 0)
        assert first.write(1, BLOCK) == status
    assert not any(second.log(0x04, 4096)) and second.write(1, BLOCK) == 0


def test_ctl_add_takes_hosts(serve):
    server = start(serve, volume("a", 0))
    server.ctl("add", "--target", IQN, "--lun", 4, "--visible-to", ONE, "--visible-to", TWO,
               "b=mem:1M")
    assert [reported(login(server, host)) for host in (ONE, TWO, OTHER)] == [[0, 4], [0, 4], [0]]


def test_being_listed_admits_nobody(serve):
    server = serve("--config", write(volume("a", 0, [ONE]), allow=[TWO]), nqn=None)
    session = scsi.Session(server, login=False, name=ONE)
    assert session.login(**session.names).login_status == 0x202


@pytest.mark.parametrize("second, cause", [
    (ONE.upper(), "given twice"), ("192.0.2.1", "addresses belong in 'allow'"),
    ("any", "not a host's NQN or IQN"), (f"{{host: {FIRST}, lun: 1}}", "cannot have a 'lun'"),
    ("{lun: 1}", "needs a 'host'"), (f"{{host: {TWO}, lun: 16384}}", "16383"),
    (f"{{host: {TWO}, chap-user: me}}", "does not belong"), (f"{TWO},{OTHER}", "several hosts")])
def test_a_bad_entry_is_refused_with_its_line(second, cause):
    Path("ferry.yaml").write_text(
        f"volumes:\n- source: mem:1M\n  visible-to:\n  - {ONE}\n  - {second}\n")
    said = ferry("check", "ferry.yaml", status=None)
    assert said.returncode and "ferry.yaml:5: " in said.stderr and cause in said.stderr


@pytest.mark.parametrize("keys, shown", [({}, 16684), ({"lun-addressing": "peripheral"}, 300)])
def test_a_high_lun_is_reported_in_one_form_and_answers_to_both(serve, keys, shown):
    server = serve("--config", write(volume("a", 300), targets=[{"iqn": IQN, **keys}]), nqn=None)
    session = login(server, ONE)
    assert reported(session) == [shown]
    assert session.read(0, 1, lun=300) == session.read(0, 1, lun=16684) == b"a" * 512


def test_a_subsystem_may_have_a_plain_name_where_the_file_declares_it(serve):
    disk = {"source": "mem:1M", "subsystem": "nas-disk"}
    assert "declare it" in ferry("check", write(disk), status=None).stderr
    assert "not an NQN" in refusal("serve", "--subsystem", "nas-disk", "mem:1M", status=2)
    server = serve("--config", write(disk, subsystems=[{"nqn": "nas-disk"}]), nqn=None)
    assert peer.Host(server, nqn="nas-disk").identify(1)[768:777] == b"nas-disk\0"
    assert ferry_json("info", server.url())["size_bytes"] == 1 << 20
