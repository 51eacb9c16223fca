"""What the API's resources do. api.py holds each answer to the OpenAPI document."""
import os
import shutil
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest

from api import DOCUMENT, Caller, configure, leftovers, make_certificate, start
from disks import BLOCK, attach
from harness import KIB, MIB, WAYS, await_true, ferry, run
from peer import HOST_NQN, Closed, TcpQueue
from test_control import send
from test_security import key_file

DATA = b"provide!" * 64
LOOPBACK = ["127.0.0.1"]


@pytest.fixture
def started(serve):
    return start(serve)


@pytest.fixture
def api(started):
    return started[1]


def disk_of(server, name, way="tcp", number=1):
    server.listed()
    return attach(server, way, name, number)


def admits(server, volume, host=HOST_NQN):
    queue = TcpQueue(server.port)
    with queue.socket:
        return queue.connect(nqn=volume["nqn"], host_nqn=host).status == 0


def test_it_is_off_unless_it_is_configured(serve):
    assert serve("mem:1M").banner["api_port"] is None


def test_the_document_is_served_and_has_every_route_and_code(started):
    server, api = started
    assert Caller(server, None).get("openapi.json") == DOCUMENT
    for template, item in DOCUMENT["paths"].items():
        answer = api.call("OPTIONS", re.sub(r"{\w+}", "x", template))
        assert answer.status == 405
        assert set(answer.headers["Allow"].lower().split(", ")) == {*item} - {"parameters"}
    sources = Path(__file__).parents[2] / "src/server"
    routes = re.findall(r'^\t{ "[A-Z]+", ', (sources / "api/resources.c").read_text(), re.MULTILINE)
    assert len(routes) == sum(len({*item} - {"parameters"}) for item in DOCUMENT["paths"].values())
    assert set(re.findall(r', "(\w+)", \d', (sources / "refusals.c").read_text())) == set(
        DOCUMENT["components"]["schemas"]["Error"]["properties"]["code"]["enum"])


def test_a_volume_is_made_once_and_deleted_once(started):
    server, api = started
    made = api.create("vm", "1G")
    assert (made["size_bytes"], made["pool"], made["allow"]) == (1 << 30, "tank", [])
    assert os.stat(made["source"]).st_blocks < 64 and os.stat(made["source"]).st_mode & 0o77 == 0
    assert {"protocol": "nvme-tcp", "address": "127.0.0.1", "port": server.port} in made["portals"]
    assert any(made["nqn"] in command for command in made["commands"])
    for size in "1G", "1024 MiB", 1 << 30:
        assert api.expect(200, "PUT", "volumes/VM", {"pool": "Tank", "size": size}) == made
    assert api.get("volumes/vm") == made and not leftovers(made)
    for _ in range(2):
        api.expect(204, "DELETE", "volumes/vm")
    assert api.refusal("GET", "volumes/vm") == (404, "not_found") and not leftovers()


@pytest.mark.parametrize("other", [
    {"size": "2M"}, {"pool": "other"}, {"block_size": 4096}, {"labels": {"a": "c"}}, {"labels": {}},
    {"allow": ["any"]}, {"read_only": True}, {"protection": 1}, {"iops_limit": 5}])
def test_another_body_for_the_same_name_conflicts(serve, other):
    _, api = start(serve, pools=[{"name": name, "path": name} for name in ("tank", "other")])
    made = api.create("vm", labels={"a": "b"})
    assert api.refusal("PUT", "volumes/vm", {"pool": "tank", "size": "1M", **other}) == (
        409, "conflict")
    assert api.get("volumes/vm") == made


def test_a_repeat_ignores_what_it_does_not_give_but_not_another_spelling(api):
    api.create("My_Disk")
    api.expect(201, "PUT", "volumes/my_disk/access/any")
    again = api.expect(200, "PUT", "volumes/My_Disk", {"pool": "tank", "size": "1M"})
    assert (again["name"], again["allow"]) == ("my-disk", ["any"])
    assert api.refusal("PUT", "volumes/my-disk", {"pool": "tank", "size": "1M"})[0] == 409
    assert api.create(quote("Café 1"))["name"] == "café-1" == api.get(
        "volumes/" + quote("cafe\u0301 1"))["name"]


@pytest.mark.parametrize("body, cause", [
    ({"size": "1M"}, "pool"), ({"pool": "tank"}, "size"),
    ({"pool": "tank", "szie": "1M"}, "'size'"),
    ({"pool": "tank", "size": "1 elephant"}, "size"), ({"pool": "tank", "size": 1000}, "multiple"),
    ({"pool": "tank", "size": 0}, "block"), ({"pool": "tank", "size": -512}, "size"),
    ({"pool": "tank", "size": 1.5}, "size"), ({"pool": 7, "size": "1M"}, "pool"),
    ({"pool": "tank", "size": "1M", "labels": {"a=b": "c"}}, "labels"),
    ({"pool": "tank", "size": "1M", "labels": {"a": "\x1b[2J"}}, "label"),
    ({"pool": "tank", "size": "1M", "allow": ["192.0.2.5/24"]}, "host bits"),
    ({"pool": "tank", "size": "1M", "cloned_from": "a@b"}, "either"),
    (b"size=1M", "JSON"), (b"[]", "list"), (b'{"pool": "a", "pool": "b"}', "duplicate"),
    (b"[" * 60000, "depth")])
def test_a_slip_is_named_and_leaves_nothing(api, body, cause):
    assert cause in api.expect(400, "PUT", "volumes/vm", body)["error"]
    assert not api.names() and not leftovers()


def test_a_new_volume_admits_nobody_even_on_an_open_server(serve):
    server, api = start(serve, allow="any")
    volume = api.create("vm")
    server.listed()
    for way in WAYS:
        with pytest.raises((AssertionError, Closed)):
            attach(server, way, "vm")
    path = f"volumes/vm/access/{HOST_NQN}"
    assert [api.call("PUT", path).status for _ in range(2)] == [201, 200]
    assert admits(server, volume) and not admits(server, volume, HOST_NQN + "2")
    assert api.get(path) == {"host": HOST_NQN}
    api.expect(204, "DELETE", path.upper().replace("VOLUMES/VM/ACCESS", "volumes/vm/access"))
    assert not admits(server, volume) and api.refusal("GET", path) == (404, "not_found")


def test_an_access_list_is_replaced_and_a_revoked_host_is_disconnected(started):
    server, api = started
    api.create("vm")
    hosts = ["127.0.0.0/8", "2001:db8::1"]
    assert api.expect(200, "PUT", "volumes/vm/access", {"hosts": hosts}) == {"hosts": hosts}
    disk = disk_of(server, "vm")
    api.expect(204, "DELETE", "volumes/vm/access/2001:DB8:0::1%2F128")
    assert api.get("volumes/vm/access") == {"hosts": hosts[:1]} and disk.write(0, DATA) == 0
    api.expect(204, "DELETE", "volumes/vm/access/127.0.0.0/8")
    assert disk.queue.ending() is None
    api.expect(201, "PUT", "volumes/vm/access/any")
    api.expect(204, "DELETE", "volumes/vm/access")
    assert api.get("volumes/vm")["allow"] == []
    assert api.refusal("PUT", "volumes/vm/access/nobody") == (400, "invalid")


def test_grants_at_once_lose_none(started):
    server, api = started
    access = "volumes/vm/access"
    api.create("vm")
    hosts = [f"192.0.2.{n}" for n in range(1, 31)]
    with ThreadPoolExecutor(15) as pool:
        assert {*pool.map(lambda host: Caller(server).call("PUT", f"{access}/{host}").status,
                          hosts)} == {201}
    assert sorted(api.get("volumes/vm/access")["hosts"]) == sorted(hosts)


def test_a_host_keeps_the_secret_that_the_operator_has_given_it(started):
    server, api = started
    api.create("vm")
    key_file("key", "DHHC-1", 0)
    with send(command="set", name="vm", settings={
            "allow": [{"host": HOST_NQN, "dhchap-key-file": os.path.abspath("key")}]}) as client:
        assert b'"ok":true' in client.recv(64)
    api.expect(200, "PUT", "volumes/vm/access", {"hosts": [HOST_NQN + "2", HOST_NQN]})
    assert server.listed()["vm"]["allow"] == [f"{HOST_NQN} (secret)", HOST_NQN + "2"]


def test_snapshot_clone_grow_roll_back_and_delete(started):
    server, api = started
    api.create("vm", allow=LOOPBACK, protection=1)
    disk = disk_of(server, "vm")
    assert disk.write(3, DATA) == 0
    taken = api.expect(201, "PUT", "volumes/vm/snapshots/Monday")
    assert api.expect(200, "PUT", "volumes/vm/snapshots/monday")["id"] == taken["id"]
    assert disk.write(3, bytes(BLOCK)) == 0
    assert api.expect(200, "PATCH", "volumes/vm", {"size": "2M"})["size_bytes"] == 2 * MIB
    assert disk.write(4000, DATA) == 0
    clone = api.create("copy", cloned_from="VM@monday")
    assert (clone["size_bytes"], clone["protection"], clone["allow"]) == (MIB, 1, [])
    assert clone["cloned_from"] == "vm@Monday" and clone["uuid"] != taken["volume_uuid"]
    api.expect(200, "PUT", "volumes/copy", {"pool": "tank", "cloned_from": "vm@Monday"})
    assert api.refusal("PUT", "volumes/copy", {"pool": "tank", "size": "1M"})[0] == 409
    assert api.names("?cloned_from=vm@monday") == ["copy"]
    for method, path in ("POST", "volumes/vm/snapshots/monday/rollback"), ("DELETE", "volumes/vm"):
        assert api.refusal(method, path) == (409, "in_use")
    disk.close()
    await_true(lambda: not api.get("volumes/vm/sessions")["sessions"])
    assert api.expect(200, "POST", "volumes/vm/snapshots/monday/rollback")["written_bytes"]
    assert disk_of(server, "vm").read(3) == DATA
    api.expect(204, "DELETE", "volumes/vm?force=true")
    api.expect(201, "PUT", "volumes/copy/access/127.0.0.1")
    assert disk_of(server, "copy").read(3) == DATA and not leftovers(clone)


def test_snapshots_are_listed_and_deleted(started):
    server, api = started
    api.create("vm")
    for name in "abc":
        api.expect(201, "PUT", f"volumes/vm/snapshots/{name}")
    first = api.get("volumes/vm/snapshots?limit=2")
    for _ in range(2):
        api.expect(204, "DELETE", "volumes/vm/snapshots/b")
    rest = api.get(f"volumes/vm/snapshots?after={quote(first['next'])}")
    assert [each["name"] for each in first["snapshots"] + rest["snapshots"]] == [*"abc"]
    assert rest["next"] is None and api.refusal("GET", "volumes/vm/snapshots/b")[0] == 404
    assert api.refusal("PUT", "volumes/new", {"pool": "tank", "cloned_from": "vm@b"})[0] == 404
    server.ctl("remove-snapshot", "--keep-bookmark", "vm@a")
    assert api.refusal("PUT", "volumes/vm/snapshots/a") == (409, "conflict")
    assert api.refusal("PUT", "volumes/none/snapshots/a") == (404, "not_found")


def test_a_name_that_is_used_again_shows_no_earlier_data(started):
    server, api = started
    seen = set()
    for leave in (lambda: api.expect(204, "DELETE", "volumes/vm?force=1"),
                  lambda: server.ctl("remove", "vm"),
                  lambda: api.expect(200, "PATCH", "volumes/vm", {"name": "former"}), lambda: None):
        volume = api.create("vm", allow=LOOPBACK)
        disk = disk_of(server, "vm")
        assert disk.read(0, 8) == bytes(4 * KIB) and disk.write(0, DATA) == 0
        assert not api.get("volumes/vm/snapshots")["snapshots"] and volume["nqn"] not in seen
        api.expect(201, "PUT", "volumes/vm/snapshots/s")
        seen.add(volume["nqn"])
        leave()
    assert disk_of(server, "former").read(0) == DATA


def test_a_change_with_a_slip_in_one_part_makes_none(api):
    made = api.create("vm", labels={"kept": "1", "gone": "2"})
    api.create("taken")
    for slip, status in [({"name": "taken"}, 409), ({"labels": {"": "x"}}, 400),
                         ({"name": "a/b"}, 400)]:
        api.expect(status, "PATCH", "volumes/vm", {"size": "2M", "iops_limit": 9, **slip})
    assert api.refusal("PATCH", "volumes/vm", {"size": "512K"}) == (400, "invalid")
    assert api.get("volumes/vm") == made
    changed = api.expect(200, "PATCH", "volumes/vm", {
        "size": 2 * MIB, "name": "base", "read_only": True, "bandwidth_limit": "1M",
        "labels": {"gone": None, "new": 'é "x"=y'}})
    assert changed == {**changed, "name": "base", "size_bytes": 2 * MIB, "read_only": True,
                       "nqn": made["nqn"], "labels": {"kept": "1", "new": 'é "x"=y'}}
    api.expect(204, "DELETE", "volumes/base")
    assert not leftovers(api.get("volumes/taken"))


def test_lists_are_filtered_and_paged(serve):
    server, api = start(serve, {"source": "mem:1M"},
                        pools=[{"name": name, "path": name} for name in ("tank", "fast")])
    for n in reversed(range(7)):
        api.create(f"v{n}", pool="fast" if n == 3 else "tank",
                   labels={"odd": str(n % 2), **({"a b/c": "x=y&z"} if n > 4 else {})})
    assert api.names() == [f"v{n}" for n in range(7)]
    assert api.names("?label=odd=1&pool=tank") == ["v1", "v5"] and api.names("?pool=FAST") == ["v3"]
    assert api.names("?label=odd%3D0&label=a+b/c") == ["v6"] and not api.names("?label=odd=")
    assert api.names("?label=" + quote("a b/c=x=y&z", safe="")) == ["v5", "v6"]
    page = api.get("volumes?limit=3")
    api.expect(204, "DELETE", "volumes/v2")
    assert api.names(f"?limit=3&after={page['next']}") == ["v3", "v4", "v5"]
    assert api.get("volumes?limit=3&after=v3")["next"] is None
    assert [pool["name"] for pool in api.get("pools?limit=1&after=fast")["pools"]] == ["tank"]
    for query in "limit=0", "limit=1001", "lable=odd", "pool=a&pool=b", "label=%00":
        assert api.refusal("GET", f"volumes?{query}") == (400, "invalid")
    assert "'tank'" in api.expect(404, "GET", "volumes?pool=tnak")["error"]
    listed = api.get("volumes")
    assert server.stop() == 0
    again = serve("--config", "ferry.yaml", nqn=None, after=server)
    assert Caller(again).get("volumes") == listed


def test_sessions_are_listed_and_ended(started):
    server, api = started
    for name in "ab":
        api.create(name, allow=LOOPBACK)
    first, second, other = disk_of(server, "a"), disk_of(server, "b"), disk_of(server, "a", "iscsi")
    assert len(api.get("sessions")["sessions"]) == 3
    assert api.get("sessions?volume=a") == api.get("volumes/a/sessions")
    assert sorted(each["protocol"] for each in api.get("sessions?volume=a")["sessions"]) == [
        "iscsi", "nvme-tcp"]
    api.expect(204, "DELETE", f"volumes/a/sessions/{HOST_NQN}1")
    assert first.queue.ending() is None and second.flush() == other.flush() == 0
    api.expect(204, "DELETE", "sessions/127.0.0.1")
    assert second.queue.ending() is None and not api.get("sessions")["sessions"]


def test_each_change_is_logged_with_its_caller(started):
    server, api = started
    api.create("vm")
    api.get("volumes/vm")
    api.call("DELETE", "pools/tank")
    lines = [line for line in server.log.splitlines() if "api:" in line]
    assert lines[0].endswith(
        'builder at 127.0.0.1: PUT /v1/volumes/vm {"pool":"tank","size":"1M"}: 201')
    assert len(lines) == 2 and "DELETE /v1/pools/tank: 403" in lines[1]
    assert api.token not in server.log


def test_curl_alone_provisions_over_tls(serve):
    server = serve("--config", configure(api=make_certificate()), nqn=None)

    def curl(*words):
        return run("curl", "--silent", "--noproxy", "*", "--cacert", "api.crt", "--oauth2-bearer",
                   Caller(server).token, "--output", "answer", "--write-out", "%{http_code}",
                   *words[:-1],
                   f"https://127.0.0.1:{server.banner['api_port']}/v1/{words[-1]}").stdout

    body = ("-X", "PUT", "-d", '{"pool": "tank", "size": "1G"}', "volumes/vm")
    assert [curl(*body), curl(*body), curl("--head", "volumes/vm")] == ["201", "200", "200"]
    assert curl("-H", "Transfer-Encoding: chunked", "-H", "Expect: 100-continue", *body) == "200"
    assert curl("-X", "DELETE", "volumes/vm") == "204"


def test_callers_notice_no_upgrade(serve):
    server = serve("--config", configure(api=make_certificate()), nqn=None)
    idle, done = Caller(server, authority="api.crt"), threading.Event()
    idle.create("first")

    def keep_creating(prefix):
        count = 0
        while not done.is_set():
            Caller(server, authority="api.crt", checks=False).create(f"{prefix}{count}")
            count += 1
        return count

    with ThreadPoolExecutor() as pool:
        creating = [pool.submit(keep_creating, prefix) for prefix in "ab"]
        try:
            server.fail_upgrade()
            server.upgrade()
            server.upgrade()
        finally:
            done.set()
    volumes = Caller(server, authority="api.crt").get("volumes")["volumes"]
    assert len(volumes) == 1 + sum(each.result() for each in creating) and not leftovers(*volumes)


def test_an_upgrade_turns_it_on(serve):
    Path("ferry.yaml").write_text("volumes: [{source: 'mem:1M'}]")
    server = serve("--config", "ferry.yaml", nqn=None)
    configure({"source": "mem:1M"})
    assert "ferry ctl upgrade" in ferry("ctl", "reload", status=2).stderr
    server.upgrade()
    assert server.ctl("reload")["changes"][0]["what"] == ["pools"]
    server.banner = server.ctl("list")
    Caller(server).create("vm")


def test_a_file_that_the_server_misses_is_no_success_and_no_404(started):
    server, api = started
    api.create("vm", allow=LOOPBACK)
    shutil.rmtree("state/ferry")
    for method, path, body in [("DELETE", "/access/127.0.0.1", None), ("DELETE", "/access", None),
                               ("PATCH", "", {"iops_limit": 9})]:
        assert api.refusal(method, f"volumes/vm{path}", body) == (500, "failed")
    assert api.get("volumes/vm/access")["hosts"] == LOOPBACK
