"""The type of service, source and advertised addresses, and the probing of quiet TCP peers."""
import json
import re
import subprocess

import pytest

from harness import FERRY, IQN, NQN, await_true, each_way, ferry, refusal, run
from peer import Host


def sockets(*condition):
    return run("ss", "-Htno", "--tos", "state", "established", *condition).stdout.splitlines()


@each_way
def test_both_ends_mark_their_connections_and_the_client_has_its_source(serve, transport):
    server = serve("--tos", "0x68", "disk=mem:1M")
    url = server.url(transport)
    port = re.search(r":(\d+)/", url)[1]
    with subprocess.Popen([FERRY, "bench", "--seconds", "60", "--depth", "1", "--tos", "184",
                           "--source-address", "127.0.0.9", url]) as client:
        try:
            await_true(lambda: server.ctl("sessions")["sessions"])
            assert server.ctl("sessions")["sessions"][0]["address"] == "127.0.0.9"
            for side, tos in (("sport", "tos:0x68"), ("dport", "tos:0xb8")):
                assert {tos in line for line in sockets(side, f":{port}")} == {True}
        finally:
            client.kill()


@pytest.mark.parametrize("option, value, cause", [
    ("--tos", 256, "255"), ("--source-address", "192.0.2.99", "does not have"),
    ("--source-address", "eth0", "not an IPv4")])
def test_a_client_s_mistake_is_named(option, value, cause):
    assert cause in refusal("info", option, value, f"nvme+tcp://127.0.0.1:1/{NQN}", status=2)


def test_a_quiet_tcp_host_is_probed_within_half_a_minute(serve):
    server = serve("mem:1M")
    server.disks.append(Host(server))
    await_true(lambda: all(re.search(r"keepalive,\d+(\.\d+)?(ms|sec)", line)
                           for line in sockets("sport", f":{server.port}")))
    assert len(sockets("sport", f":{server.port}")) == 2


def test_discovery_and_urls_give_the_advertised_address_and_ports(serve):
    first = serve("mem:1M")
    assert first.stop() == 0
    server = serve("--listen", "127.0.0.1", "--listen", "127.0.0.2", "--advertise", "203.0.113.5",
                   "--advertise", f"{first.iscsi_port}=13260", "disk=mem:1M", after=first)
    assert {re.search("//(.*?)/", url)[1] for url in server.volumes[0]["urls"]} == {
        f"203.0.113.5:{port}" for port in (server.port, 13260, server.banner["rtrs_port"])}
    listed = run("iscsi-ls", f"iscsi://127.0.0.1:{server.iscsi_port}").stdout
    assert listed.split() == [f"Target:{IQN}", "Portal:203.0.113.5:13260,1"]
    found = json.loads(ferry("ls", "--json", "--timeout", 1,
                             f"nvme+tcp://127.0.0.1:{server.port}").stdout)["urls"]
    assert found and all(f"//203.0.113.5:{server.port}/{NQN}" in url for url in found)
    assert "INNER=OUTER" in refusal("serve", "--advertise", "203.0.113.5:80", "mem:1M", status=2)
