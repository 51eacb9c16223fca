"""EXTENDED COPY between targets: a host reaches only what it could reach by logging in there."""
from pathlib import Path

import pytest

from harness import IQN, MIB, await_true
from iscsi_peer import CONFLICT, GOOD, INITIATOR, TEST_UNIT_READY, TO_OPERATIONAL, Session, check
from test_config import write
from test_iscsi_login import challenged
from test_scsi import REGISTER, RESERVE, copy, select

FAR, STRANGER = "iqn.2026-01.test:far", "iqn.2026-01.test:stranger"
NAMES = [bytes([0x60 + number]) * 16 for number in range(2)]
UNREACHABLE, PROTECTED = check(0x0A0D02), check(0x072700)
PUSH, PULL = copy(NAMES, (0, 1, 1, 0, 1)), copy(NAMES, (1, 0, 1, 0, 1))


def configure(near=None, far=None, volume=None, more=(), protocols="iscsi"):
    """`near` and `far` are settings of the two targets, and `volume` of the far one's disk."""
    for name in "n.img", "f.img":
        if not Path(name).exists():
            Path(name).write_bytes((name[0].encode() * 512).ljust(MIB, b"\0"))
    return write({"source": "n.img", "target": IQN, "naa": NAMES[0].hex()}, *more,
                 {"source": "f.img", "target": FAR, "naa": NAMES[1].hex(), **(volume or {})},
                 targets=[{"iqn": IQN, **(near or {})}, {"iqn": FAR, **(far or {})}],
                 protocols=protocols)


def start(serve, faults=None, **settings):
    return serve("--config", configure(**settings), nqn=None, faults=faults)


def copied():
    """What the second blocks of the near and the far disk begin with."""
    return bytes(Path(f"{name}.img").read_bytes()[512] or ord("-") for name in "nf")


def account(user, secret):
    Path(secret).write_text(secret)
    return {"allow": [INITIATOR], "chap-user": user, "chap-secret-file": secret}


def test_a_copy_finds_its_disk_among_many_targets(serve):
    session = Session(start(serve, more=[{"name": f"v{n}", "source": "null:1M"}
                                         for n in range(300)]))
    assert (session.outcome(*PUSH), session.outcome(*PULL), copied()) == (GOOD, GOOD, b"fn")


@pytest.mark.parametrize("settings, pushed, pulled", [
    ({"far": {"allow": [STRANGER]}}, UNREACHABLE, UNREACHABLE),
    ({"far": {"allow": ["127.0.0.9"]}}, UNREACHABLE, UNREACHABLE),
    ({"volume": {"visible-to": [STRANGER]}}, UNREACHABLE, UNREACHABLE),
    ({"volume": {"visible-to": [{"host": INITIATOR, "read-only": True}]}}, PROTECTED, GOOD),
    ({"volume": {"read-only": True}}, PROTECTED, GOOD),
], ids=["name", "address", "hidden", "read-only-host", "read-only"])
def test_the_other_targets_rules_hold(serve, settings, pushed, pulled):
    session = Session(start(serve, **settings))
    assert (session.outcome(*PUSH), session.outcome(*PULL)) == (pushed, pulled)
    assert copied() == (b"f-" if pulled == GOOD else b"--")


def test_a_host_that_has_proved_nothing_reaches_no_guarded_target(serve):
    session = Session(start(serve, far=account("alice", "secret-of-alice")))
    assert session.outcome(*PUSH) == session.outcome(*PULL) == UNREACHABLE and copied() == b"--"


def test_only_the_account_that_was_proved_opens_another_target(serve):
    own, other = account("alice", "secret-of-alice"), account("alice", "another-secret")
    server = start(serve, near=own, far=own)
    session, keys = challenged(server, "iscsi", 5, secret="secret-of-alice")
    assert session.login(TO_OPERATIONAL, **keys).login_status == 0
    session.finish_login()
    assert session.outcome(TEST_UNIT_READY) == check(0x062900)
    assert session.outcome(*PUSH) == GOOD
    for near, far in (own, other), (own, account("bob", "secret-of-alice")), (other, other):
        server.ctl("apply", configure(near, far))
        assert session.outcome(*PULL) == UNREACHABLE
    assert copied() == b"-n"


def test_the_other_disks_path_protection_and_reservations_hold(serve):
    server = start(serve)
    session, owner = Session(server, isid=7001), Session(server, target=FAR, isid=7002)
    server.ctl("path", "f", "127.0.0.1", "standby")
    assert session.outcome(*PUSH) == session.outcome(*PULL) == UNREACHABLE
    server.ctl("path", "f", "127.0.0.1", "optimized")
    assert owner.outcome(TEST_UNIT_READY) == check(0x062A06)
    page = bytearray(owner.ok(b"\x1a\x08\x0a\0\xff", length=255)[4:])
    owner.ok(*select(bytes(page[:4] + b"\x08" + page[5:])))
    assert session.outcome(*PUSH) == check(0x072702)
    owner.ok(*select(bytes(page)))
    assert owner.reserve_out(REGISTER, 0, 1) == owner.reserve_out(RESERVE, 1, kind=3) == GOOD
    assert session.outcome(*PUSH) == session.outcome(*PULL) == CONFLICT and copied() == b"--"
    assert Session(server, isid=7002).outcome(*PUSH) == GOOD and copied() == b"-n"


@pytest.mark.parametrize("how", ["denied", "hidden", "replaced"])
def test_a_copy_stops_when_its_host_loses_the_right(serve, how):
    Path("n.img").write_bytes(b"n" * MIB)
    server = start(serve, faults={})
    session = Session(server, isid=7003)
    server.stall_one_write()
    tag = session.submit(*copy(NAMES, (0, 1, 2048, 0, 0)), immediate=108)
    server.await_stall()
    if how == "replaced":
        Session(server, isid=7003)
    else:
        server.ctl("apply", configure(far={"allow": [STRANGER]}) if how == "denied" else
                   configure(volume={"visible-to": [STRANGER]}))
    server.release()
    if how == "replaced":
        session.ends()
    else:
        assert session.wait(tag).outcome != GOOD and session.outcome(TEST_UNIT_READY) == GOOD
    await_true(lambda: Path("f.img").read_bytes()[0] == ord("n"))
    assert server.stop() == 0 and Path("f.img").read_bytes()[-1] == 0
