"""Other targets' configurations. The lab has hosts that carry on after a takeover."""
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

from harness import MIB, ROOT, await_true, ferry, ferry_json, needs_root, refusal, run
from peer import Host, TcpQueue
from test_config import namespaces

SAMPLES = ROOT / "tests/samples"


def imported(path, *options):
    done = ferry("import", *options, path)
    Path("ferry.yaml").write_text(done.stdout)
    return done.stderr


def make_disks():
    run("truncate", "-s", MIB, "a.img", "b.img", "c.img")


def test_nvmet(serve):
    make_disks()
    losses = imported(SAMPLES / "import-nvmet.json")
    assert all(words in losses for words in ("'loop'", "disabled namespace c.img", "test:local"))
    server = serve("--config", "ferry.yaml", nqn=None)
    host = Host(server)
    assert namespaces(host) == [3, 9] and \
        host.identify(1)[4:64].split() == [b"5c3d9f2a1b7e8c40", b"Linux"]
    assert host.identify(3, 3)[:24].hex() == "0310000091fdba0df87b4c25b80fdb7be1418b9e00000000"
    assert host.identify(0, 9)[104:120].hex() == "ef90689c6c46d44c89c14067801309a8"
    assert host.identify(0, 3)[130] == 12 and server.banner["iscsi_port"] is None
    assert TcpQueue(server.port).connect(host_nqn="nqn.2026-01.test:other").status == 0x184


def test_lio(serve):
    """targetcli-fb 2.1.53 saved the sample."""
    make_disks()
    Path("saved.json").write_text((SAMPLES / "import-lio.json").read_text().replace(
        "/dev/shm/scratch/", "").replace("192.0.2.2", "127.0.0.1"))
    assert "--secrets-dir" in imported("saved.json") and \
        "secret-of" not in Path("ferry.yaml").read_text()
    assert "iqn.2026-01.test.lab:partial" in imported("saved.json", "--secrets-dir", "secrets")
    assert {path.stat().st_mode & 0o777 for path in Path("secrets").iterdir()} == {0o600}
    url = serve("--config", "ferry.yaml", nqn=None).url("iscsi")
    known = ["--initiator-iqn", "iqn.2026-01.test.lab:host"]
    info = ferry_json("info", *known, url.replace("//", "//alice%secret-of-alice@"))
    wwn = json.loads(Path("saved.json").read_text())["storage_objects"][0]["wwn"]
    assert url.endswith("/2") and info["nguid"] == "6001405" + wwn.replace("-", "")[:25]
    ferry("info", *known, url, status=1)


@needs_root
def test_hosts_see_what_tgt_itself_shows_for_the_same_file(serve):
    make_disks()
    Path("in.conf").write_text((SAMPLES / "import-tgt.conf").read_text().replace("/srv",
                                                                                 os.getcwd()))
    Path("targets.conf").write_text(f"include {os.getcwd()}/i*.conf\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    control = ["-C", port % 32768]

    def facts(port):
        return [{key: info[key] for key in ("nguid", "serial", "model", "block_size", "read_only")}
                for info in (ferry_json("info", f"iscsi://{account}127.0.0.1:{port}/"
                                        f"iqn.2026-01.test:{path}")
                             for account, path in [("", "first/1"), ("", "first/2"),
                                                   ("alice%secret-of-alice@", "second/1")])]

    with subprocess.Popen(["tgtd", "-f", *map(str, control), "--iscsi",
                           f"portal=127.0.0.1:{port}"]) as tgt:
        try:
            await_true(lambda: run("tgtadm", *control, "-m", "sys", "-o", "show",
                                   status=None).returncode == 0)
            run("tgt-admin", *control, "--execute", "--force", "--conf", "targets.conf")
            theirs = facts(port)
        finally:
            tgt.kill()
    assert "write-cache" in imported("targets.conf", "--secrets-dir", "secrets")
    Path("ferry.yaml").write_text(Path("ferry.yaml").read_text().replace("'*'", "127.0.0.1"))
    assert facts(serve("--config", "ferry.yaml", nqn=None).iscsi_port) == theirs


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("import-*")), ids=lambda path: path.stem)
def test_a_file_from_windows_gives_the_same(sample):
    Path("saved").write_bytes(b"\xef\xbb\xbf" + sample.read_bytes().replace(b"\n", b" \r\n"))
    assert ferry("import", "saved").stdout == ferry("import", sample).stdout
    assert yaml.load(ferry("import", "saved").stdout, yaml.BaseLoader)["volumes"][0]["name"] == \
        ferry_json("import", "saved")["config"]["volumes"][0]["name"]


@pytest.mark.parametrize("text, cause", [
    ("{\n,", "saved:2: this is not valid JSON"), ("{}", "not what nvmetcli"), ("", "no <target>"),
    ("<target a>\n", "ends inside"), ("\n<disk a>", "saved:2: <disk>"), ("\0", "UTF-8"),
    ("include saved", "nested more than 4"), ("include none", "cannot read")])
def test_what_cannot_be_read_is_named(text, cause):
    Path("saved").write_text(text)
    assert cause in refusal("import", "saved", status=1)
