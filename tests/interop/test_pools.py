"""Pools: their quota and capacity, `ferry ctl` on them here and through the API, and crashes."""
import http.client
import json
import os
import shutil
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from api import TOKEN, Caller, configure, leftovers, make_certificate, start
from harness import (MIB, ROOT, SOAK, await_true, ferry, ferry_json, needs_root, on_a_terminal,
                     refusal)
from test_api import DATA, LOOPBACK, disk_of
from test_config import write

QUOTA = [{"name": "tank", "path": "tank/", "quota": "10M"}]


@pytest.mark.parametrize("pools, cause", [
    ([{"name": "a"}], "needs a 'path'"), ([{"path": "a"}], "needs a 'name'"),
    ([{"name": "a", "path": "a"}, {"name": "A", "path": "b"}], "twice"),
    ([{"name": "a", "path": "mem:1G"}], "neither"), ([{"name": "a", "path": "rbd:"}], "neither"),
    ([{"name": "a", "path": "a", "quota": 0}], "leave it out"),
    ([{"name": "a", "path": "a", "qouta": "1G"}], "'quota'")])
def test_a_slip_in_a_pool_is_named(pools, cause):
    assert cause in refusal("check", write(pools=pools), status=2)


def test_a_pool_reports_its_space_and_keeps_its_quota(serve):
    server, api = start(serve, pools=QUOTA)
    api.create("a", "4M")
    api.expect(201, "PUT", "volumes/a/snapshots/s")
    api.create("b", cloned_from="a@s")
    for method, name, body in [("PUT", "c", {"pool": "tank", "size": "3M"}),
                               ("PATCH", "a", {"size": "7M"}),
                               ("PUT", "c", {"pool": "tank", "cloned_from": "a@s"})]:
        assert api.refusal(method, f"volumes/{name}", body) == (507, "quota_exceeded")
    assert "quota" in refusal("ctl", "resize", "a", "7M", status=1)
    assert "quota" in refusal("ctl", "add", "--pool", "tank", "--size", "3M", "tank/c.img",
                              status=1)
    assert "not in a pool" in refusal("ctl", "add", "--pool", "tank", "--size", "1M", "c.img",
                                      status=2)
    api.expect(200, "PATCH", "volumes/a", {"size": "6M"})
    pool, about = api.get("pools/tank"), os.statvfs("tank")
    assert pool["volumes"] == 2 and pool["provisioned_bytes"] == pool["quota_bytes"] == 10 * MIB
    assert pool["free_bytes"] < pool["capacity_bytes"] <= about.f_blocks * about.f_frsize
    assert pool["overcommit"] == pytest.approx(10 * MIB / pool["capacity_bytes"])
    configure(pools=[{**QUOTA[0], "quota": "1M"}])
    server.ctl("reload")
    api.expect(200, "PATCH", "volumes/a", {"labels": {"over": "quota"}})
    assert not leftovers(*api.get("volumes")["volumes"])


def test_callers_at_once_do_not_pass_the_quota(serve):
    server, api = start(serve, pools=QUOTA)
    with ThreadPoolExecutor(24) as pool:
        statuses = list(pool.map(lambda n: Caller(server).call(
            "PUT", f"volumes/v{n}", {"pool": "tank", "size": "1M"}).status, range(24)))
    assert sorted(statuses) == [201] * 10 + [507] * 14
    assert not leftovers(*api.get("volumes")["volumes"])


def test_a_missing_folder_is_the_servers_trouble_and_is_not_made(serve):
    server, api = start(serve)
    os.rmdir("tank")
    assert "mount it" in api.get("pools/tank")["problem"]
    assert api.refusal("PUT", "volumes/vm", {"pool": "tank", "size": "1M"}) == (500, "failed")
    os.mkdir("tank")
    api.create("vm")
    assert server.stop() == 0
    assert not leftovers(Caller(serve("--config", "ferry.yaml", nqn=None)).get("volumes/vm"))


@needs_root
def test_a_full_pool_refuses_a_clone_and_leaves_nothing(serve):
    configure(pools=[{"name": name, "path": name} for name in ("tank", "small")])
    server = serve("--config", "ferry.yaml", nqn=None, prefix=[
        "unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=64K none small && exec "$@"', "-"])
    api = Caller(server)
    api.create("vm", allow=LOOPBACK)
    assert disk_of(server, "vm").write(0, os.urandom(MIB // 4)) == 0
    api.expect(201, "PUT", "volumes/vm/snapshots/s")
    assert api.refusal("PUT", "volumes/copy", {"pool": "small", "cloned_from": "vm@s"}) == (
        507, "no_space")
    assert not os.listdir(f"/proc/{server.pid}/cwd/small") and not leftovers(api.get("volumes/vm"))


@pytest.mark.parametrize("is_remote", [False, True], ids=["here", "through the API"])
def test_ctl_provisions(serve, is_remote):
    server = serve("--config", configure(api=make_certificate()), nqn=None)
    where = ["--server", f"127.0.0.1:{server.banner['api_port']}/", "--token-file", "tokens",
             "--ca-file", "api.crt"] * is_remote

    def ctl(*words):
        return ferry("ctl", *where, *words).stdout

    assert "nvme connect" in ctl("create", "--pool", "tank", "--size", "1M", "--label", "a=1",
                                 "My VM")
    ctl("grant", "My VM", "127.0.0.0/8", "192.0.2.1")
    ctl("revoke", "my-vm", "192.0.2.1")
    assert disk_of(server, "my-vm").write(0, DATA) == 0 and "nvme-tcp" in ctl("sessions")
    assert "my-vm@s" in ctl("snapshot", "my-vm@s")
    ctl("clone", "--pool", "tank", "--allow", "any", "my-vm@s", "copy")
    ctl("resize", "copy", "2M")
    ctl("set", "--label", "a-", "--label", "b=2", "--iops-limit", "900", "--allow", "::1", "my-vm")
    ctl("rename", "my-vm", "vm")
    copy, vm = sorted(ferry_json("ctl", *where, "list")["volumes"], key=lambda each: each["name"])
    assert (vm["labels"], vm["iops_limit"], vm["allow"]) == ({"b": "2"}, 900, ["::1"])
    assert copy["size_bytes"] == 2 * MIB and disk_of(server, "copy").read(0) == DATA
    assert "3 MiB" in ctl("pools") and "vm@s" in ctl("snapshots") and "copy" in ctl("list")
    ctl("rollback", "vm@s")
    ctl("remove-snapshot", "vm@s")
    ctl("drop", "127.0.0.1")
    status, shown = on_a_terminal("ctl", *where, "remove", "--delete", "vm", answer=b"n\n")
    assert status == 1 and "Its data is deleted" in shown and "vm" in server.listed()
    for name in "vm", "copy":
        ctl("remove", "--delete", name)
    assert not leftovers()


def test_ctl_names_what_is_wrong_with_a_server(serve, monkeypatch):
    server = serve("--config", configure(api=make_certificate()), nqn=None)
    url = f"https://127.0.0.1:{server.banner['api_port']}"
    where = ["ctl", "--server", url, "--ca-file", "api.crt"]
    assert "FERRY_TOKEN" in refusal(*where, "list", status=2)
    monkeypatch.setenv("FERRY_TOKEN", "wrong")
    assert "the token is wrong" in refusal(*where, "list", status=1)
    monkeypatch.setenv("FERRY_TOKEN", f"{TOKEN}\r\n")
    assert "--ca-file" in refusal("ctl", "--server", url, "list", status=1)
    assert "https://" in refusal("ctl", "--server", "http://192.0.2.1:1", "list", status=2)
    ferry(*where, "create", "--pool", "tank", "--size", "1M", "vm")
    for words, cause in [(["upgrade"], "server itself"), (["add", "mem:1M"], "'create'"),
                         (["remove", "vm"], "--delete"), (["--state-dir", "x", "list"], "either"),
                         (["remove", "--delete", "--dry-run", "vm"], "--dry-run"),
                         (["set", "--chap-user", "a", "vm"], "server itself")]:
        assert cause in refusal(*where, *words, status=2)
    assert list(server.listed()) == ["vm"]


def restart(serve):
    server = serve("--config", "ferry.yaml", nqn=None)
    return server, Caller(server, checks=False)


def test_a_start_deletes_only_what_an_intent_names_and_no_volume_has(serve):
    """Every version of the intent has a sample."""
    server, api = start(serve)
    kept, removed, half = (api.create(name)["source"] for name in ("kept", "removed", "half"))
    for name in "removed", "half":
        server.ctl("remove", name)
    shutil.copy(half, half + ".bak")
    assert server.stop() == 0
    for source in kept, half:
        note_intent(source)
    server, api = restart(serve)
    assert sorted(map(str, Path("tank").resolve().iterdir())) == [half + ".bak", kept, removed]
    assert not os.listdir("state/ferry/unfinished") and server.stop() == 0
    shutil.rmtree("state")
    restart(serve)
    assert len(os.listdir("tank")) == 3


def note_intent(source):
    text = (ROOT / "tests/samples/intent-v1.json").read_text()
    name = uuid.uuid5(uuid.UUID("3b1f6c0e-8a52-4d79-9c41-e2570db693f8"), source)
    Path(f"state/ferry/unfinished/{name}.json").write_text(
        text.replace(json.loads(text)["source"], source))


@pytest.mark.parametrize("count, callers", [(1000, 50) if SOAK else (200, 50)])
def test_soak_of_creates_with_a_kill_leaves_each_volume_once_and_no_file(serve, count, callers):
    server, _ = start(serve)
    acknowledged, first = {}, set()
    enough = threading.Event()

    def create(number):
        """Each is sent twice, by neighbouring callers."""
        name = f"v{number // 2}"
        try:
            answer = Caller(server, checks=False).call("PUT", f"volumes/{name}",
                                                       {"pool": "tank", "size": "1M"})
        except (OSError, http.client.HTTPException):
            return False
        assert answer.status in (200, 201) and (answer.status == 200 or name not in first)
        first.update([name] * (answer.status == 201))
        assert acknowledged.setdefault(name, answer.body["uuid"]) == answer.body["uuid"]
        if len(acknowledged) >= count // 2:
            enough.set()
        return True

    with ThreadPoolExecutor(callers) as pool:
        answered = pool.map(create, range(2 * count))
        await_true(enough.is_set)
        server.stop(signal.SIGKILL)
        assert not all(list(answered))
        server, api = restart(serve)
        volumes = api.get("volumes")["volumes"]
        assert {each["name"]: each["uuid"] for each in volumes}.items() >= acknowledged.items()
        assert not leftovers(*volumes)
        assert all(pool.map(create, range(2 * count)))
    volumes = api.get("volumes")["volumes"]
    assert len(volumes) == len(os.listdir("tank")) == count and not leftovers(*volumes)


CALLS = {"create": ("PUT", "volumes/new", {"pool": "tank", "size": "1M", "protection": 1}),
         "clone": ("PUT", "volumes/new", {"pool": "tank", "cloned_from": "old@s"}),
         "delete": ("DELETE", "volumes/old?force=true", None)}


@pytest.mark.parametrize("how", ["kill", "once"])
@pytest.mark.parametrize("call", CALLS)
def test_soak_a_kill_or_a_failure_at_any_step_leaves_a_whole_volume_or_nothing(serve, call, how):
    """The faults are those of faulty_state.c, in the pool and in the state directory alike."""
    here, step = os.getcwd(), 0
    faults = {"FAULT_STATE": here}
    server, api = start(serve, faults=faults)
    while True:
        step += 1 if SOAK else 3
        api.expect(204, "DELETE", "volumes/new")
        if "old" not in api.names():
            api.create("old", allow=LOOPBACK, protection=1)
            assert disk_of(server, "old").write(0, DATA) == 0
            api.expect(201, "PUT", "volumes/old/snapshots/s")
        Path(f"{here}.struck").unlink(missing_ok=True)
        os.symlink(f"{how} {step}", f"{here}.fault")
        try:
            status = api.call(*CALLS[call]).status
        except (OSError, http.client.HTTPException):
            status = None
        is_struck = Path(f"{here}.struck").exists()
        server.stop(signal.SIGKILL)
        server, api = start(serve, faults=faults)
        volumes = {each["name"]: each for each in api.get("volumes")["volumes"]}
        assert not leftovers(*volumes.values()), step
        if status and status < 400:
            assert ("old" not in volumes) if call == "delete" else ("new" in volumes), step
        assert all(each["state"] == "serving" for each in volumes.values()), step
        if "old" in volumes:
            assert disk_of(server, "old").read(0) == DATA and volumes["old"]["snapshots"] == 1
        if not is_struck:
            break
    assert step > 6
