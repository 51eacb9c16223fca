"""Discovery among thousands of volumes, and of entries in access lists."""
import json
import socket
import struct
from pathlib import Path

from harness import NQN, await_true, each_transport
from iscsi_peer import FINAL, IMMEDIATE, INITIATOR, NOP, TEXT, Session, each_carrier, text
from peer import DISCOVERY, HOST_NQN, KEEP_ALIVE, LOG, Host, TcpQueue, command

VOLUMES = 3000
OTHERS = [f"{kind}.2026-01.test:other{number}" for number in range(200) for kind in ("nqn", "iqn")]
# Every so many volumes have one of these lists, and are then listed or not.
OWN_LISTS = [(["127.0.0.0/31"], True), (["127.0.0.2/31", "::/0"], False), (["126.0.0.0/7"], True),
             (["124.0.0.0/7", *OTHERS[:2]], False), ([HOST_NQN.upper(), INITIATOR], True),
             ([], False), (["any"], True)]


def start(serve, volumes, allow):
    Path("ferry.yaml").write_text(json.dumps({"listen": "127.0.0.1", "allow": allow,
                                              "volumes": volumes}))
    return serve("--config", "ferry.yaml", "--threads", 1, nqn=None)


def start_many(serve):
    """Returns the server, and the volumes that the tests' host may see."""
    volumes = [{"name": f"v{number}", "source": "null:1M"} for number in range(VOLUMES)]
    hidden = set()
    for turn, volume in enumerate(volumes[::10]):
        volume["allow"], admits = OWN_LISTS[turn % len(OWN_LISTS)]
        hidden |= set() if admits else {volume["name"]}
    server = start(serve, volumes, [*OTHERS, HOST_NQN, INITIATOR])
    return server, [volume for volume in server.volumes if volume["name"] not in hidden]


def header(host):
    """The generation counter, and the number of records."""
    return struct.unpack_from("<QQ", host.log(0x70, 1024))


def subsystems(host, count):
    """Reads them as Linux does, 4 KiB at a time. Quadratic work would outlast the patience."""
    log = bytearray()

    def read_on():
        for _ in range(100):
            log.extend(host.log(0x70, 4096, 1024 + len(log)))
        return len(log) >= 1024 * count

    await_true(read_on)
    assert not any(log[1024 * count:])
    return [log[at + 256:at + 512].rstrip(b"\0").decode() for at in range(0, 1024 * count, 1024)]


@each_transport
def test_the_discovery_log_is_built_in_steps_and_read_from_a_snapshot(serve, transport):
    server, visible = start_many(serve)
    host = Host(server, transport, nqn=DISCOVERY)

    # Both commands leave in one segment, and the second overtakes the first.
    host.admin.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    log = host.admin.submit(command(LOG, 0, 0x70 | 255 << 16), length=1024)
    keep_alive = host.admin.submit(command(KEEP_ALIVE))
    host.admin.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
    assert host.admin.wait(keep_alive).status == 0 and log not in host.admin.replies
    generation, count = struct.unpack_from("<QQ", host.admin.wait(log).data)

    server.ctl("add", "late=null:1M")
    assert subsystems(host, count) == [volume["nqn"] for volume in visible] * 2
    assert header(host)[0] > generation and header(host)[1] == count + 2

    # A host that leaves during a walk takes nothing with it.
    host.admin.submit(command(LOG, 0, 0x70 | 255 << 16), length=1024)
    host.admin.socket.close()


@each_carrier
def test_send_targets_is_answered_in_steps(serve, carrier):
    server, visible = start_many(serve)
    session = Session(server, carrier, target=None)

    session.wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    listing = session.send(TEXT, data=text(SendTargets="All"))
    ping = session.send(NOP | IMMEDIATE)
    session.wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
    session.wait(ping)
    assert listing not in session.replies
    replies = [session.wait(listing)]
    while not replies[-1].header[1] & FINAL:
        replies.append(session.wait(session.send(TEXT, word=replies[-1].word(20))))
    assert [value for reply in replies for key, value in reply.pairs
            if key == "TargetName"] == [volume["iqn"] for volume in visible]

    session.send(TEXT, data=text(SendTargets="All"))
    session.close()


def test_a_host_is_known_for_as_long_as_some_volume_admits_it(serve):
    def volumes(*names):
        return [{"name": name, "source": "null:1M", "allow": [HOST_NQN]} for name in names]

    def discovers():
        return TcpQueue(server.port).connect(nqn=DISCOVERY).status == 0

    server = start(serve, volumes("a", "b"), OTHERS)
    for names, known in ((["a", "b"], True), (["b"], True), ([], False), (["c"], True)):
        Path("ferry.yaml").write_text(json.dumps({"listen": "127.0.0.1", "allow": OTHERS,
                                                  "volumes": volumes(*names)}))
        server.ctl("apply", "ferry.yaml")
        assert discovers() == known


def test_the_health_log_sums_more_namespaces_than_one_step_takes(serve):
    host = Host(serve(*["null:1M"] * 40, "--subsystem", NQN, nqn=None))
    for nsid in range(1, 41):
        host.read(0, 1, nsid)
    assert struct.unpack_from("<Q", host.log(2, 512), 64)[0] == 40
