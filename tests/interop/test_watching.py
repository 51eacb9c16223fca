"""Metrics, top, doctor, and what the service manager is told."""
import json
import os
import signal
import socket
import subprocess
import urllib.error
import urllib.request

import pytest

from harness import FERRY, NQN, PATIENCE_S, each_way, ferry, ferry_json, run
from iscsi_peer import Session
from peer import WRITE, Host, blocks
from test_cluster import registered


def scrape(server, path="/metrics"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"http://127.0.0.1:{server.banner['metrics_port']}{path}"
    return opener.open(url, timeout=PATIENCE_S).read().decode()


def test_metrics_count_by_volume_protocol_and_host_and_satisfy_promtool(serve):
    server = serve("--metrics", "127.0.0.1:0", 'a "b"\n=mem:1M')
    host = Host(server, host_nqn='nqn.2026-01.test:"é"\\\n} 1')
    assert [host.write(0, bytes(1024)) for _ in range(3)] == [0] * 3 and Session(server).read(0, 1)
    server.ctl("path", "a-b", "127.0.0.1", "optimized")
    labels = r'{volume="a-b",protocol="nvme-tcp",host="nqn.2026-01.test:\"é\"\\\\x0a} 1"'
    for _ in range(2):  # They outlast the session.
        text = scrape(server)
        run("promtool", "check", "metrics", input=text)
        assert {f'ferry_requests_total{labels},op="write"}} 3', 'ferry_volume_up{volume="a-b"} 1',
                f'ferry_bytes_total{labels},op="write"}} 3072',
                f'ferry_request_duration_seconds_bucket{labels},le="+Inf"}} 3'} <= set(
                    text.split("\n"))
        assert 'protocol="iscsi",host="iqn.2026-01.test:host",op="read"} 512' in text
        server.ctl("drop", "127.0.0.1")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        scrape(server, "/")


def test_many_hosts_do_not_make_many_series(serve):
    server = serve("--metrics", "localhost:0", "mem:1M")
    for number in range(80):
        assert Host(server, host_nqn=f"nqn.2026-01.test:{number}").flush() == 0
    counts = [int(line.split()[-1]) for line in scrape(server).split("\n") if 'op="flush"' in line]
    assert (len(counts), sum(counts)) == (65, 80)


def test_top_shows_who_is_busy(server):
    host = Host(server)
    with subprocess.Popen([FERRY, "top", "--json", "--interval", "0.2", "--count", "2"],
                          stdout=subprocess.PIPE) as top:
        while top.poll() is None:
            host.io.ok(blocks(WRITE, 0, 2), bytes(1024), in_capsule=True)
        rate = json.loads(top.stdout.readlines()[-1])["rates"][0]
    assert rate["writes"] > 0 and rate["latency_us"] > 0 and rate["volume"] == "disk"
    assert ferry("top", "--interval", "0.01", "--count", 1).stdout.split()[10:12] == [
        "disk", "nvme-tcp"]


def failure(*arguments):
    report = json.loads(ferry("doctor", "--json", *arguments, status=1).stdout)
    last = report["checks"][-1]
    assert [check for check in report["checks"] if check["status"] == "failed"] == [last]
    return f"{last['name']}: {last['detail']}; {last['remedy']}"


@each_way
def test_doctor_walks_to_a_disk(server, transport):
    checks = ferry_json("doctor", server.url(transport))["checks"]
    assert [(check["name"], check["status"]) for check in checks[-3:]] == [
        ("tcp port", "ok"), ("connection", "ok"), ("read", "ok")]


def test_doctor_names_the_step_that_fails(serve):
    server = serve("--allow", "nqn.2026-01.test:host", "mem:1M")
    known = ["--host-nqn", "nqn.2026-01.test:host"]
    assert failure("disk.img").startswith("url: ") and \
        failure("nfs://127.0.0.1").startswith("url: ")
    assert "tcp port: 127.0.0.1:1: Connection refused; start" in \
        failure(f"nvme+tcp://127.0.0.1:1/{NQN}")
    assert failure(server.url()).startswith("access: ") and \
        "allow its address" in failure(server.url())
    assert failure(*known, server.url() + "x").startswith("name: ")
    assert registered(server, 1).reserve(0x11, 2 << 8, 1) == 0
    assert "another host holds a reservation" in failure(*known, server.url())
    assert "ok       discovery" in ferry("doctor", *known, server.url().rsplit("/", 1)[0]).stdout


def test_doctor_checks_the_machine(serve):
    assert {"devices", "ports", "state"} <= {check["name"]
                                             for check in ferry_json("doctor")["checks"]}
    assert failure("--state-dir", "/dev/null/state").startswith("state: ")
    serve("mem:1M")
    assert "server: it is running" in ferry("doctor").stdout


def test_systemd_hears_of_each_state_and_gets_priorities(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, open("log", "w+") as log:
        manager.bind(name := f"\0{os.getcwd()}"[:100])
        manager.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + name[1:])
        monkeypatch.setenv("JOURNAL_STREAM", f"{os.stat('log').st_dev}:{os.stat('log').st_ino}")
        with subprocess.Popen([FERRY, "serve", "--protocols", "iscsi", "--iscsi-port", "0",
                               "mem:1M"],
                              stderr=log, stdout=subprocess.DEVNULL) as server:
            try:
                assert manager.recv(99) == b"READY=1"
                server.send_signal(signal.SIGHUP)
                assert [manager.recv(99), manager.recv(99)] == [b"RELOADING=1", b"READY=1"]
            finally:
                server.terminate()
            assert manager.recv(99) == b"STOPPING=1"
        log.seek(0)
        assert server.returncode == 0 and "<6>reloaded the configuration, with 0" in log.read()
