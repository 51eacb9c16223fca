"""A change that waits for one volume's storage holds up only changes of that volume."""
import contextlib
import json
import resource
import select
from pathlib import Path

import pytest

from harness import MIB, NQN, await_true, ferry, needs_root, refusal, run
from peer import FUA, READ, WRITE, Host, blocks
from test_control import send
from test_watching import scrape


def start(serve, **faults):
    return serve("--size", "1M", "--metrics", "127.0.0.1:0", "disk.img", "other=mem:1M",
                 nqn=None, faults=faults)


def connect_to_disk(server):
    return Host(server, nqn=server.volumes[0]["nqn"])


def stall_a_write(server):
    host = connect_to_disk(server)
    server.stall("io")
    host.io.submit(blocks(WRITE, 0, 1, FUA), bytes(512), in_capsule=True)
    server.await_stall()


def is_answered(client):
    poller = select.poll()
    poller.register(client, select.POLLIN)
    return bool(poller.poll(0))


def reply_to(client):
    return json.loads(client.makefile().readline())


def check_that_all_else_works(server):
    """It stores nothing, because a stall of faulty_sys.c affects the state directory too."""
    assert server.ctl("resize", "other", "2M")["ok"] and server.ctl("sessions")["ok"]
    assert server.ctl("clear-reservations", "other")["ok"]
    assert server.ctl("reservations", "other")["ok"] and "other" in server.listed()
    assert 'ferry_volume_size_bytes{volume="other"} 2097152\n' in scrape(server)
    assert server.ctl("remove", "other")["removed"]


@pytest.mark.parametrize("command", ["clear-reservations", "remove"])
def test_a_change_behind_a_stuck_write(serve, command):
    server = start(serve)
    stall_a_write(server)
    with send(command=command, name="disk") as stuck:
        check_that_all_else_works(server)
        assert not is_answered(stuck) or "yet to finish" in reply_to(stuck)["error"]
        server.release()
        assert command == "remove" or reply_to(stuck)["ok"]


def test_a_removal_whose_last_flush_is_stuck(serve):
    server = start(serve)
    assert connect_to_disk(server).write(0, bytes(512)) == 0
    server.stall("sync")
    with send(command="remove", name="disk") as stuck:
        server.await_stall()
        with send(command="add", volume={"name": "disk", "source": "mem:1M"}) as behind:
            check_that_all_else_works(server)
            assert not is_answered(stuck) and not is_answered(behind)
            server.release()
            assert reply_to(stuck)["removed"] and reply_to(behind)["ok"]


def test_a_removal_that_has_given_up_fails_no_other(serve):
    server = start(serve, FAULT_CLOCK="5")
    stall_a_write(server)
    for _ in range(2):
        assert "hosts have lost disk" in refusal("ctl", "remove", "disk", status=1)
    check_that_all_else_works(server)
    server.release()
    await_true(lambda: ferry("ctl", "remove", "disk", status=None).returncode == 0)


@pytest.fixture
def mount(private_folder):
    """A file system of this test's own, which it may freeze."""
    Path("mount").mkdir()
    run("mkfs.ext4", "-q", "ext4.img", "16M")
    run("mount", "-o", "loop", "ext4.img", "mount")
    yield "mount"
    run("umount", "--lazy", "mount")


@contextlib.contextmanager
def frozen(mount):
    run("fsfreeze", "--freeze", mount)
    try:
        yield
    finally:
        run("fsfreeze", "--unfreeze", mount)


def has_a_blocked_thread(server):
    with contextlib.suppress(OSError):
        return any("rwsem" in (task / "wchan").read_text()
                   for task in Path(f"/proc/{server.process.pid}/task").iterdir())


@needs_root
def test_a_resize_on_a_frozen_file_system(mount, serve):
    def describe(size):
        Path("ferry.yaml").write_text(json.dumps({"volumes": [
            {"source": f"{mount}/disk.img", "size": size}, {"name": "other", "source": "mem:1M"}]}))

    run("truncate", "--size", "1M", f"{mount}/disk.img")
    describe("1M")
    server = serve("--config", "ferry.yaml", "--metrics", "127.0.0.1:0", nqn=None)
    with frozen(mount):
        stuck = send(command="resize", name="disk", size_bytes=2 * MIB)
        await_true(lambda: has_a_blocked_thread(server))
        behind = send(command="resize", name="disk", size_bytes=3 * MIB)
        assert server.ctl("add", "--size", "1M", "new.img")["ok"]
        assert server.ctl("apply", "ferry.yaml")["changes"] == []
        describe("4M")
        applying = send(command="reload")
        check_that_all_else_works(server)
        assert not any(map(is_answered, (stuck, behind, applying)))
    with stuck, behind, applying:
        assert reply_to(stuck)["ok"] and reply_to(applying)["ok"]
        assert "does not shrink" in reply_to(behind).get("error", "does not shrink")
    assert server.listed()["disk"]["size_bytes"] == 4 * MIB


@needs_root
@pytest.mark.parametrize("command", ["add", "apply"])
def test_opening_a_file_on_a_frozen_file_system(mount, serve, command):
    def describe(*volumes):
        return json.dumps({"volumes": [{"name": "other", "source": "mem:1M"}, *volumes]})

    Path("ferry.yaml").write_text(describe())
    server = serve("--config", "ferry.yaml", "--metrics", "127.0.0.1:0", nqn=None)
    volume = {"source": str(Path(mount, "disk.img").resolve()), "size": "1M"}
    with frozen(mount):
        stuck = send(command="add", volume=volume) if command == "add" else send(
            command="apply", path=str(Path("ferry.yaml").resolve()), text=describe(volume))
        await_true(lambda: has_a_blocked_thread(server))
        assert server.ctl("add", "--size", "1M", "new.img")["ok"]
        check_that_all_else_works(server)
        assert server.ctl("reload")["changes"][0]["name"] == "other" and not is_answered(stuck)
    with stuck:
        reply = reply_to(stuck)
    if command == "add":
        assert reply["ok"] and sorted(server.listed()) == ["disk", "new", "other"]
    else:
        assert "a later configuration" in reply["error"] and not Path(volume["source"]).exists()


def test_only_so_many_changes_wait(serve):
    server = start(serve)
    stall_a_write(server)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(send(command="clear-reservations", name="disk"))
                   for _ in range(1025)]
        await_true(lambda: any(map(is_answered, clients)))
        refused = next(filter(is_answered, clients))
        assert "too many changes are waiting" in reply_to(refused)["error"]
        assert "disk" in server.listed()
        server.release()
        assert all(reply_to(client)["ok"] for client in clients if client is not refused)


@pytest.mark.parametrize("connected", [True, False])
def test_removing_a_stuck_namespace_costs_its_neighbours_nothing(serve, connected):
    server = serve("--size", "1M", "--subsystem", NQN, "disk.img", "b=mem:1M", "c=mem:1M",
                   nqn=None, faults={"FAULT_CLOCK": "10"})
    host = Host(server)
    server.stall("io")
    host.io.submit(blocks(WRITE, 0, 1, FUA), bytes(512), in_capsule=True)
    server.await_stall()
    assert "yet to finish" in refusal("ctl", "remove", "disk", status=1)
    if connected:
        assert host.io.status(blocks(READ, 0, 1, nsid=2), length=512) == 0
    else:
        server.ctl("drop", "127.0.0.1")
    assert server.ctl("remove", "b")["removed"] and server.ctl("remove", "c")["removed"]
