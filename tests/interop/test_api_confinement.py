"""What a caller of the API cannot do, with a token or without."""
import http.client
import json
import os
import shutil
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from api import READER, TOKEN, Caller, configure, leftovers, make_certificate, start
from disks import assert_served
from harness import PATIENCE_S, await_true, ferry, refusal
from test_api import LOOPBACK, disk_of
from test_control import send

NEW = {"pool": "tank", "size": "1M"}


def raw(server):
    return socket.create_connection(("127.0.0.1", server.banner["api_port"]), PATIENCE_S)


def status_of(server, request):
    with raw(server) as connection:
        connection.sendall(request)
        return int(connection.makefile("rb").readline().split()[1])


def head(line, *more):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: x", f"Authorization: Bearer {TOKEN}", *more, "",
                        ""]).encode("latin-1")


@pytest.mark.parametrize("api, cause", [
    ({"listen": "0.0.0.0:0"}, "needs TLS"), ({"listen": "[::]:0"}, "needs TLS"),
    ({"listen": "8443"}, "ADDR:PORT"), ({"cert-file": "api.crt"}, "both"),
    ({"cert-file": "api.crt", "key-file": "other.key"}, "not a certificate and its key"),
    ({"cert-file": "tokens", "key-file": "api.key"}, "not a certificate and its key"),
    ({"token-file": "missing"}, "missing"), ({"token_file": "tokens"}, "'token-file'"),
    ({"listen": "0.0.0.0:0", "cert-file": "api.crt", "key-file": "api.key", "token-file": "short"},
     "16 characters")])
def test_an_unsafe_or_broken_setting_is_refused(api, cause):
    make_certificate(), make_certificate("other")
    Path("short").write_text("secret\n")
    assert cause in refusal("check", configure(api=api), status=1 if cause == "missing" else 2)


@pytest.mark.parametrize("text, cause", [
    (b"", "no token"), (b"# none\n", "no token"),
    (b"hidden readonly\n", "line 1: only 'read-only'"),
    (b"hidden\nhidden read-only\n", "line 2: this token is given twice"),
    (b"read-only hidden\n", "comes first"), ("hidden\n".encode("utf-16"), "UTF-16")])
def test_a_slip_in_the_tokens_is_named_and_shows_none(text, cause):
    Path("tokens").write_bytes(text)
    said = refusal("check", configure(), status=2)
    assert cause in said and "hidden" not in said


def test_tokens_are_read_as_people_save_them_and_a_reload_replaces_them(serve):
    Path("tokens").write_bytes(b"\xef\xbb\xbf# ours\r\n  first \r\n\r\nsecond\tRead-Only # a note")
    server, _ = start(serve)
    first, second = Caller(server, "first"), Caller(server, "second")
    first.create("vm")
    assert second.refusal("DELETE", "volumes/vm") == (403, "read_only_token")
    Path("tokens").write_text("second\n")
    assert server.ctl("reload")["changes"][0]["what"] == ["api"]
    assert first.refusal("GET", "volumes") == (401, "unauthorized")
    second.expect(204, "DELETE", "volumes/vm")


def test_a_reload_renews_the_certificate_and_old_tls_is_refused(serve):
    server = serve("--config", configure(api=make_certificate()), nqn=None)
    os.rename("api.crt", "old.crt")
    before = Caller(server, authority="old.crt")
    before.create("vm")
    make_certificate()
    server.ctl("reload")
    assert before.names() == Caller(server, authority="api.crt").names() == ["vm"]
    pytest.raises(ssl.SSLCertVerificationError, Caller(server, authority="old.crt").names)
    pytest.raises(Exception, Caller(server).names)
    with raw(server) as connection:  # A ClientHello of TLS 1.1 gets no ServerHello.
        hello = b"\3\2" + bytes(32) + b"\0\0\4\xc0\x09\xc0\x0a\1\0"
        connection.sendall(b"\x16\3\1\0" + bytes([len(hello) + 4, 1, 0, 0, len(hello)]) + hello)
        assert connection.recv(1) != b"\x16"


def test_without_the_right_token_nothing_is_told_or_changed(serve):
    server, api = start(serve)
    api.create("vm")
    for token in None, "wrong", TOKEN[:-1], TOKEN + "x", TOKEN.upper():
        answer = Caller(server, token).call("DELETE", "volumes/vm")
        assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert Caller(server, None).refusal("GET", "/no/such/path")[0] == 401
    reader = Caller(server, READER)
    for method, path in [("PUT", "volumes/new"), ("PATCH", "volumes/vm"), ("DELETE", "volumes/vm"),
                         ("PUT", "volumes/vm/access/any"), ("DELETE", "sessions/127.0.0.1"),
                         ("POST", "volumes/vm/snapshots/a/rollback")]:
        assert reader.refusal(method, path) == (403, "read_only_token")
    assert reader.get("volumes") == api.get("volumes") and api.names() == ["vm"]


def test_guessing_is_slowed_and_shuts_out_nobody_else(serve):
    server, known = start(serve)
    known.names()
    with ThreadPoolExecutor(40) as pool:
        guesses = pool.map(lambda n: Caller(server, f"try-{n}", checks=False).call("GET", "pools"),
                           range(120))
        assert known.names() == Caller(server, source_address=("127.0.0.2", 0)).names() == []
        statuses = [answer.status for answer in guesses]
    assert set(statuses) == {401, 429} and statuses.count(429) > 60
    await_true(lambda: Caller(server).call("GET", "pools").status == 200)
    assert server.log.count("wrong token") < 40


def test_nothing_outside_the_pools_is_seen_or_changed(serve):
    server, api = start(serve, {"source": "declared.img", "size": "1M"},
                        {"name": "inside", "source": "tank/inside.img", "size": "1M"})
    server.ctl("add", "--size", "1M", "tank/added.img")
    server.ctl("snapshot", "declared@s", "inside@s", "added@s")
    disks = [disk_of(server, name) for name in ("declared", "inside", "added")]
    before = server.listed()
    for name in before:
        for method, path, body in [
                ("GET", "", None), ("DELETE", "?force=true", None), ("PATCH", "", {"size": "2M"}),
                ("PATCH", "", {"name": "mine"}), ("PUT", "/access/any", None),
                ("DELETE", "/access", None), ("GET", "/snapshots", None),
                ("GET", "/snapshots/s", None),
                ("PUT", "/snapshots/t", None), ("DELETE", "/snapshots/s", None),
                ("POST", "/snapshots/s/rollback", None), ("GET", "/sessions", None),
                ("DELETE", "/sessions/127.0.0.1", None)]:
            assert api.refusal(method, f"volumes/{name}{path}", body) == (403, "outside_pools")
        assert api.refusal("PUT", f"volumes/{name}", NEW) == (409, "conflict")
        assert api.refusal("PUT", "volumes/copy", {"pool": "tank", "cloned_from": f"{name}@s"}) == (
            403, "outside_pools")
        api.expect(204, "DELETE", f"volumes/{name}@s")
    assert "declared" not in api.expect(404, "GET", "volumes/declare")["error"]
    api.expect(204, "DELETE", "sessions/127.0.0.1")
    assert not api.names() and not api.get("sessions")["sessions"]
    for method in "PUT", "DELETE":
        assert api.refusal(method, "pools/tank") == (403, "declared_in_file")
    assert server.listed() == before and len(server.ctl("snapshots")["snapshots"]) == 3
    for disk in disks:
        assert_served(disk)


def test_no_name_and_no_key_leads_to_a_path(serve):
    server, api = start(serve)
    for name in "..", "%2e%2e", "..%2fout", "%2fetc%2fpasswd", "a%00b", "a%0ab", "%ff", "a@b", \
            "a%5cb", "x" * 65, "-":
        assert api.refusal("PUT", f"volumes/{name}", NEW) == (400, "invalid"), name
    assert api.refusal("PUT", "volumes/a/../../out", NEW)[0] == 404
    for key in "source", "path", "subsystem", "nqn", "adopt-identity", "uuid", "chap-secret-file":
        assert api.refusal("PUT", "volumes/vm", {**NEW, key: "/etc/passwd"}) == (400, "invalid")
    for pool in "../tank", "/tank", os.path.abspath("tank"):
        assert api.refusal("PUT", "volumes/vm", {**NEW, "pool": pool}) == (400, "invalid")
    secret = [{"host": "any", "chap-user": "a", "chap-secret-file": os.path.abspath("tokens")}]
    assert api.refusal("PUT", "volumes/vm", {**NEW, "allow": secret}) == (400, "invalid")
    assert not leftovers()
    api.create("vm")
    assert api.refusal("PUT", "volumes/vm/access", {"hosts": secret}) == (400, "invalid")
    for command in "add", "apply", "upgrade", "move", "clone", "list":
        with send(command=command, within_pools=True) as client:
            assert json.loads(client.makefile().readline())["code"] == "outside_pools"


def test_a_link_in_the_pool_is_not_followed(serve):
    Path("secret").write_bytes(b"s" * 4096)
    server, api = start(serve)
    os.symlink("../secret", "tank/planted.img")
    assert api.create("planted")["size_bytes"] != 4096
    source = api.create("vm", allow=LOOPBACK)["source"]
    assert server.stop() == 0
    os.remove(source)
    os.symlink("../secret", source)
    api = Caller(serve("--config", "ferry.yaml", nqn=None))
    volume = api.get("volumes/vm")
    assert volume["state"] == "waiting" and "link" in volume["problem"] and not volume["urls"]
    assert api.refusal("DELETE", "volumes/vm") == (503, "unavailable")
    assert Path("secret").read_bytes() == b"s" * 4096


def test_a_volume_that_leaves_its_pool_is_out_of_reach(serve):
    server, api = start(serve)
    api.create("moved")
    source = api.create("taken")["source"]
    api.create("stray")
    ferry("ctl", "move", "moved", "elsewhere.img")
    configure({"name": "taken", "source": source})
    server.ctl("reload")
    assert api.names() == ["stray"]
    configure({"name": "taken", "source": source}, pools=[{"name": "tank", "path": "tnak"}])
    assert "stray" in server.ctl("reload")["warnings"][0]
    for name in "moved", "taken", "stray":
        assert api.refusal("DELETE", f"volumes/{name}") == (403, "outside_pools")


def test_input_past_a_limit_is_refused_at_once(serve):
    server, api = start(serve)
    assert status_of(server, head("PUT /v1/volumes/vm", "Content-Length: 99999999999")) == 413
    assert api.refusal("PUT", "volumes/vm", iter([b" " * 70000, b"{}"])) == (413, "too_large")
    assert status_of(server, head("GET /v1/pools", "X: " + "x" * 40000)) == 431
    assert status_of(server, head("GET /v1/\xff%zz?%")) == 404
    api.expect(201, "PUT", "volumes/vm", b"\xef\xbb\xbf" + json.dumps(NEW).encode().ljust(65533))


def test_silent_and_slow_callers_hold_up_nobody(serve):
    server, api = start(serve)
    api.create("vm", allow=LOOPBACK)
    with ExitStack() as stack:
        for n in range(400):
            stack.enter_context(raw(server)).sendall(
                [b"", b"GET /v1/po", head("PUT /v1/volumes/slow", "Content-Length: 9") + b"{"][
                    n % 2 if n > 20 else 2])
        assert_served(disk_of(server, "vm"))
        assert api.names() == Caller(server).names() == ["vm"]
        await_true(lambda: len(os.listdir(f"/proc/{server.pid}/task")) < 256 + 30)
        assert server.stop() == 0


def test_a_stuck_pool_holds_up_no_other_call(serve):
    server, api = start(serve, faults={"FAULT_FILES": "*/slow/*"},
                        pools=[{"name": name, "path": name} for name in ("tank", "slow")])
    api.create("stuck", pool="slow", allow=LOOPBACK)
    disk = disk_of(server, "stuck")
    server.stall("write")
    held = disk.start_write(0, bytes(512))
    server.await_stall()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(Caller(server).call, "PUT", "volumes/stuck/snapshots/s")
        api.create("well")
        assert api.names() == ["stuck", "well"] and not waiting.done()
        server.release()
        assert waiting.result().status == 201 and disk.wait(held).status == 0


@pytest.mark.parametrize("spoil", [
    lambda: os.remove("tokens"), lambda: os.remove("api.crt"),
    lambda: Path("api.key").write_text("")],
    ids=["no tokens", "no certificate", "empty key"])
def test_lost_secrets_shut_the_api_and_not_the_disks(serve, spoil):
    server = serve("--config", configure(api=make_certificate()), nqn=None)
    Caller(server, authority="api.crt").create("vm", allow=LOOPBACK)
    shutil.copy("api.crt", "trusted.crt")
    server.stop()
    spoil()
    server = serve("--config", "ferry.yaml", nqn=None)
    assert_served(disk_of(server, "vm"))
    assert "admits no caller" in server.log
    with pytest.raises(OSError):
        Caller(server, authority="trusted.crt").call("GET", "volumes")
    with pytest.raises((OSError, http.client.HTTPException)):
        Caller(server).call("GET", "volumes")
    configure(api=make_certificate())
    server.ctl("reload")
    assert Caller(server, authority="api.crt").names() == ["vm"]


def test_an_address_that_has_not_come_keeps_no_disk_from_being_served(serve):
    server, api = start(serve)
    api.create("vm", allow=LOOPBACK)
    server.stop()
    absent = {"listen": "192.0.2.1:8443", **make_certificate()}
    server = serve("--config", configure(api=absent, metrics="192.0.2.1:9100"), nqn=None)
    assert server.banner["api_port"] == 8443
    assert_served(disk_of(server, "vm"))
    for what in "api", "metrics":
        assert f"{what}: this machine has no address 192.0.2.1" in server.log
