"""Clients of the control socket and of the metrics that stall hold up nobody else."""
import contextlib
import json
import resource
import select
import socket
from pathlib import Path

import pytest

from harness import MIB, PATIENCE_S, await_true
from peer import Host
from test_control import ask, connect, send
from test_watching import scrape

VOLUMES = 2000


@pytest.fixture
def held():
    """Keeps sockets open until the test ends."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def large_server(serve):
    Path("ferry.yaml").write_text(json.dumps({"volumes": [
        {"name": f"v{number}", "source": "null:1M"} for number in range(VOLUMES)]}))
    return serve("--config", "ferry.yaml", "--metrics", "127.0.0.1:0", nqn=None)


def has_event(client, event):
    poller = select.poll()
    poller.register(client, event)
    return bool(poller.poll(0))


def is_closed(client):
    return has_event(client, select.POLLRDHUP)


def scraper(server, text):
    client = socket.socket()
    client.settimeout(PATIENCE_S)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", server.banner["metrics_port"]))
    client.sendall(text)
    return client


@pytest.mark.parametrize("count, kept", [(40, 40), (1000, 100)])
def test_a_scrape_is_answered_before_half_sent_ones_time_out(serve, held, count, kept):
    server = serve("--metrics", "127.0.0.1:0", "disk=mem:1M")
    before = server.descriptors()
    stalled = [held(scraper(server, b"GET /metr")) for _ in range(count)]
    assert 'ferry_volume_up{volume="disk"} 1\n' in scrape(server)
    assert not any(is_closed(client) for client in stalled[-kept:])
    assert is_closed(stalled[0]) == (kept < count) and server.descriptors() <= before + 256


def test_a_scrape_is_made_only_as_fast_as_it_is_read(large_server, held):
    unread = [held(scraper(large_server, b"GET /metrics HTTP/1.0\r\n\r\n")) for _ in range(40)]
    await_true(lambda: all(has_event(client, select.POLLIN) for client in unread))
    assert scrape(large_server).count("\nferry_volume_flush_failed{") == VOLUMES
    large_server.ctl("remove", "v0")
    late = unread[-1].makefile().read()
    assert 'ferry_volume_up{volume="v0"}' in late
    assert late.count("\nferry_volume_flush_failed{") == VOLUMES - 1


@pytest.mark.parametrize("command", ["list", "usage"])
def test_a_long_reply_is_made_only_as_fast_as_it_is_read(large_server, held, command):
    unread = [held(send(command=command)) for _ in range(20)]
    await_true(lambda: all(has_event(client, select.POLLIN) for client in unread))
    names = [f"v{number}" for number in range(VOLUMES)]
    assert list(large_server.listed()) == names
    large_server.ctl("remove", names[-1])
    late = json.loads(unread[0].makefile().readline())
    assert late["ok"] and [volume["name"] for volume in late["volumes"]] == names[:-1]


def test_sessions_are_found_among_many_exports(large_server):
    names = ["v0", "v255", "v256", f"v{VOLUMES - 1}"]
    hosts = [Host(large_server, nqn=large_server.volumes[int(name[1:])]["nqn"]) for name in names]
    for verb in (["sessions"], ["drop", "127.0.0.1"]):
        assert [(session["volumes"], session["connections"])
                for session in large_server.ctl(*verb)["sessions"]] == [
                    ([name], 2) for name in names]
    for host in hosts:
        host.io.ending()


@pytest.mark.parametrize("text", [b"", b'{"comm', b'{"command": "list"}\n'])
def test_the_longest_silent_control_connection_makes_room(serve, held, text):
    server = serve(*[f"v{number}=null:1M" for number in range(100)], nqn=None)
    before = server.descriptors()
    clients = []
    for _ in range(700):
        clients.append(held(connect()))
        clients[-1].sendall(text)
    assert len(server.listed()) == 100
    assert server.descriptors() <= before + 520 and not is_closed(clients[-1])


def test_half_sent_requests_take_bounded_memory(serve, held):
    serve("mem:1M")
    idle, clients = held(connect()), []
    for _ in range(6):
        clients.append(held(connect()))
        clients[-1].sendall(b" " * 15 * MIB)
    assert ask(b'{"command": "sessions"}') == [{"ok": True, "sessions": []}]
    assert [is_closed(client) for client in clients] == [True] * 2 + [False] * 4
    assert not is_closed(idle)
