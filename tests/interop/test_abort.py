"""A request that waits behind a rate limit ends at once when it is given up, and never lands."""
from pathlib import Path

import pytest

import rnbd_peer
from iscsi_peer import VERIFY, WRITE, WRITE_SAME, Session, blocks, each_carrier

ABORT_TASK, ABORT_TASK_SET = 1, 2
BLOCKS = 64


@pytest.fixture
def throttled(serve):
    """The first write uses up hours of its limit. None of the blocks behind it is ever written."""
    server = serve("--size", "1M", "--bandwidth-limit", 1, "disk.img")
    assert Session(server).write(0, bytes(BLOCKS * 512)) == 0
    yield server
    assert server.stop() == 0 and not any(Path("disk.img").read_bytes())


@each_carrier
@pytest.mark.parametrize("function", [ABORT_TASK, ABORT_TASK_SET])
@pytest.mark.parametrize("cdb", [blocks(WRITE, BLOCKS, 1), blocks(WRITE_SAME, BLOCKS, 8),
                                 blocks(VERIFY, BLOCKS, 1, 2)], ids=["write", "same", "verify"])
def test_an_aborted_task_does_not_wait_for_the_limit(throttled, carrier, function, cdb):
    session = Session(throttled, carrier)
    tag = session.submit(cdb, b"x" * 512, immediate=512)
    session.ping()
    assert session.managed(function, tag) == 0 and tag not in session.replies


def test_a_server_stops_while_rnbd_requests_wait_for_the_limit(throttled):
    path = rnbd_peer.Path(throttled)
    assert path.open() == 0
    path.post(rnbd_peer.io_message(path.device, rnbd_peer.WRITE, BLOCKS, 512), b"x" * 512, chunk=1)
    assert path.open() == 0
    assert throttled.stop() == 0
