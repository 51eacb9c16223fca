"""Addresses that come late, go and return, and changes of `listen`, in a network of our own."""
import json
import errno
import os
import subprocess
from pathlib import Path

import pytest
from harness import FERRY, await_true, ferry, needs_root, run

pytestmark = needs_root
EARLY, LATE, LATE6 = "192.0.2.1", "198.51.100.1", "2001:db8::1"


class Network:
    """A namespace with a pair of links, `near` and `far`. At first only EARLY exists."""

    def __init__(self, holder):
        assert holder.stdout.readline() == b"\n"
        self.inside = ["nsenter", "--net", "--target", holder.pid]
        for line in ("link set lo up", "link add near type veth peer name far", "link set near up",
                     f"address add {EARLY}/24 dev near"):
            self.ip(line)

    def ip(self, line):
        return run(*self.inside, "ip", *line.split()).stdout

    def serves(self, server, address, transport="tcp"):
        host = f"[{address}]" if ":" in address else address
        url = server.url(transport).replace("127.0.0.1", host)
        return run(*self.inside, FERRY, "info", url, status=None).returncode == 0

    def sockets(self):
        """Each listening socket's address and inode."""
        lines = run(*self.inside, "ss", "-Hltne").stdout.splitlines()
        return {(words[3], next(word for word in words if word.startswith("ino:")))
                for words in map(str.split, lines)}


@pytest.fixture
def network(keep):
    return Network(keep(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"],
                                         stdin=subprocess.PIPE, stdout=subprocess.PIPE)))


def describe(*addresses):
    Path("ferry.yaml").write_text(json.dumps({"listen": addresses, "allow": "any",
                                              "volumes": [{"source": "mem:1M"}]}))
    return "ferry.yaml"


def states(server):
    return {each["address"]: each["state"] for each in server.ctl("list")["listeners"]}


def test_a_late_address_is_bound_when_it_comes_and_when_it_returns(network, serve):
    server = serve("--listen", LATE, "--listen", EARLY, "--allow", "any", "mem:1M",
                   prefix=network.inside)
    assert f"{LATE}: waiting" in server.log and network.serves(server, EARLY)
    assert server.ctl("list")["listeners"] == [
        {"address": LATE, "port_group": 1, "state": "waiting"},
        {"address": EARLY, "port_group": 2, "state": "listening"}]
    assert LATE not in str(server.volumes[0]["urls"])
    assert f"warning  listener: {LATE}" in ferry("doctor").stdout
    for _ in range(2):
        network.ip(f"address add {LATE}/24 dev near")
        await_true(lambda: states(server)[LATE] == "listening")
        assert all(network.serves(server, LATE, way) for way in ("rdma", "iscsi"))
        assert LATE in str(server.listed()["mem"]["urls"])
        assert "listener" not in ferry("doctor").stdout
        network.ip(f"address del {LATE}/24 dev near")
        await_true(lambda: states(server)[LATE] == "waiting")
        assert LATE not in str(server.listed()["mem"]["urls"])


def test_a_tentative_address_is_waited_for_even_if_it_is_the_only_one(network, serve):
    run(*network.inside, "sh", "-c", "echo 10 >/proc/sys/net/ipv6/neigh/near/retrans_time_ms; "
        "echo 0 >/proc/sys/net/ipv6/conf/near/router_solicitation_delay")
    network.ip(f"address add {LATE6}/64 dev near")
    assert "tentative" in network.ip("-6 address show dev near")  # The link has no carrier.
    server = serve("--config", describe(LATE6), prefix=network.inside)
    assert states(server) == {LATE6: "waiting"}
    network.ip("link set far up")
    await_true(lambda: states(server)[LATE6] == "listening")
    server.banner = server.ctl("list")  # The kernel has chosen the ports only now.
    server.port = server.banner["nvme_port"]
    assert network.serves(server, LATE6)


def test_flags_with_no_address_of_this_machine_are_a_mistake(network):
    done = run(*network.inside, FERRY, "serve", "--listen", LATE, "--listen", LATE6, "--allow",
               "any", "mem:1M", status=1)
    assert "give an address of this machine" in done.stderr and "waiting" not in done.stderr


def test_a_change_refuses_only_an_absent_address_that_is_new(network, serve):
    server = serve("--config", describe(EARLY, LATE), prefix=network.inside)
    sockets = network.sockets()
    refused = ferry("ctl", "apply", describe("127.0.0.2", LATE, LATE6), status=1)
    assert LATE6 in refused.stderr and "give an address of this machine" in refused.stderr
    assert network.sockets() == sockets and network.serves(server, EARLY)
    server.ctl("apply", describe(LATE, "127.0.0.2"))
    assert states(server) == {LATE: "waiting", "127.0.0.2": "listening"}
    assert not network.serves(server, EARLY)


def test_reordering_rebinds_nothing(network, serve):
    server = serve("--config", describe(EARLY, "127.0.0.1", "::1"), prefix=network.inside)
    sockets = network.sockets()
    server.ctl("apply", describe("::1", EARLY, "127.0.0.1"))
    assert network.sockets() == sockets and network.serves(server, EARLY)


def test_a_wildcard_and_its_address_replace_each_other(network, serve, keep):
    server = serve("--config", describe(EARLY), prefix=network.inside)
    server.ctl("apply", describe("0.0.0.0"))
    assert network.serves(server, "127.0.0.1")
    server.ctl("apply", describe(EARLY))
    assert network.serves(server, EARLY) and not network.serves(server, "127.0.0.1")

    hold = (f"import socket; s = socket.create_server(('127.0.0.9', {server.iscsi_port})); "
            "print(flush=True); open(0).read()")
    squatter = keep(subprocess.Popen([*map(str, network.inside), "/usr/bin/python3", "-c", hold],
                                     stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    assert squatter.stdout.readline()
    refused = ferry("ctl", "apply", describe("0.0.0.0"), status=1)
    assert os.strerror(errno.EADDRINUSE) in refused.stderr
    assert states(server) == {EARLY: "listening"}
    assert network.serves(server, EARLY, "iser") and not network.serves(server, "127.0.0.1")


@pytest.mark.parametrize("name", ["plain", "диск-磁盘"])
def test_printed_commands_give_a_shell_each_name_whole(serve, name):
    volume = serve("--listen", "127.0.0.1", f"{name}=mem:1M", nqn=None).volumes[0]
    script = "\n".join(["nvme() { printf '%s\\n' \"$@\"; }; iscsiadm() { nvme \"$@\"; }",
                        *(command.split(">/sys")[0] for command in volume["commands"])])
    lines = run("sh", "-ec", script).stdout.splitlines()
    assert volume["nqn"] in lines and volume["iqn"] in lines
    assert lines[-1].startswith("sessname=") and f" device_path={name}@" in lines[-1]
