"""Discovery takes the CHAP account that the host has on a target."""
import os
from pathlib import Path

import pytest

from harness import IQN, run
from iscsi_peer import IMMEDIATE, INITIATOR, LOGIN, NOP, TO_OPERATIONAL, Session, each_carrier, text
from test_discovery_scale import start
from test_iscsi_login import answer, challenged, send_targets

STRANGER, PLAIN = "iqn.2026-01.test:stranger", "iqn.2026-01.test:plain"


def secret(name):
    return f"secret-of-{name}"


def entry(host, user, name, mutual=None):
    for each in filter(None, (name, mutual)):
        Path(each).write_text(secret(each))
    return {"host": host, "chap-user": user, "chap-secret-file": name,
            **({"mutual-chap-user": "ferry", "mutual-chap-secret-file": mutual} if mutual else {})}


@pytest.fixture
def server(serve):
    """The host's accounts lie behind more targets than one step of a walk looks at."""
    lists = [[PLAIN]] * 600 + [
        [entry(STRANGER, "bob", "bob")], [entry(INITIATOR, "alice", "first")],
        [entry(INITIATOR, "alice", "second")], [entry(INITIATOR, "alice", "second", "target")]]
    return start(serve, [{"name": f"v{number}", "source": "null:1M", "iqn": f"{IQN}{number}",
                          "allow": allow} for number, allow in enumerate(lists)], [PLAIN])


@each_carrier
def test_each_of_the_hosts_accounts_is_taken_and_no_other(server, carrier):
    def login(user, name, **more):
        session, keys = challenged(server, carrier, 5, user, secret(name), "CHAP", target=None)
        return session, session.login(TO_OPERATIONAL, **keys, **more)

    for name in ("first", "second"):
        session, reply = login("alice", name)
        assert (reply.login_status, reply.header[1]) == (0, TO_OPERATIONAL)
        session.finish_login()
        assert [value for key, value in send_targets(session, "All", 8192)
                if key == "TargetName"] == [f"{IQN}{number}" for number in (601, 602, 603)]
    for wrong in (("alice", "guess"), ("alice", "target"), ("bob", "bob"), ("bob", "first")):
        assert login(*wrong)[1].login_status == 0x201

    challenge = os.urandom(16)
    mutual = dict(CHAP_I=9, CHAP_C="0x" + challenge.hex())
    assert dict(login("alice", "second", **mutual)[1].pairs) == dict(
        CHAP_N="ferry", CHAP_R="0x" + answer(5, 9, secret("target"), challenge))
    assert login("alice", "first", **mutual)[1].login_status == 0x201

    for name, methods, status, chosen in ((PLAIN, "CHAP", 0x201, None),
                                          (PLAIN, "CHAP,None", 0, "None"),
                                          (INITIATOR, "None,CHAP", 0, "None")):
        session = Session(server, carrier, login=False, name=name, target=None)
        reply = session.login(TO_OPERATIONAL, **session.names, AuthMethod=methods)
        assert (reply.login_status, dict(reply.pairs).get("AuthMethod")) == (status, chosen)


def test_a_pdu_in_the_middle_of_the_search_ends_the_connection(server):
    session, keys = challenged(server, "iscsi", 5, "alice", secret("second"), "CHAP", target=None)
    data = text(**keys)
    session.wire.socket.sendall(
        session.wire.frame(session.header(LOGIN | IMMEDIATE, 0x83, len(data), word=0), data) +
        session.header(NOP | IMMEDIATE, 0x80, 512))
    session.ends()
    assert "before its login request was answered" in server.log


def test_libiscsi_discovers_with_its_account(server):
    def listing(name, mutual=None):
        target = {"LIBISCSI_CHAP_TARGET_USERNAME": "ferry",
                  "LIBISCSI_CHAP_TARGET_PASSWORD": secret(mutual)} if mutual else {}
        return run("iscsi-ls", "-i", INITIATOR,
                   f"iscsi://alice%{secret(name)}@127.0.0.1:{server.iscsi_port}",
                   env={**os.environ, **target}, status=None).stdout.count("Target:")

    assert [listing("first"), listing("second", "target")] == [3, 3]
    assert listing("guess") == 0 and "user or secret is wrong" in server.log
