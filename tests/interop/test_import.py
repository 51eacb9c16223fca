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
                           f"portal=127.0.0.1:{port}"]) as tgtd:
        try:
            await_true(lambda: run("tgtadm", *control, "-m", "sys", "-o", "show",
                                   status=None).returncode == 0)
            run("tgt-admin", *control, "--execute", "--force", "--conf", "targets.conf")
            theirs = facts(port)
        finally:
            tgtd.kill()
    assert "write-cache" not in imported("targets.conf", "--secrets-dir", "secrets")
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


IQN, NQN = "iqn.2026-01.test:disk", "nqn.2026-01.test:disk"


def tgt(*lines, name=IQN):
    return "\n".join([f"<target {name}>", *lines, "</target>", ""])


def acl(name, *luns, **more):
    """Each LUN is the host's number, the group's, and whether it is protected."""
    return {"node_wwn": f"iqn.2026-01.test:{name}", **more, "mapped_luns": [
        dict(zip(("index", "tpg_lun", "write_protect"), lun)) for lun in luns]}


def group(*acls, address="127.0.0.1", port=3260, stores="a", **attributes):
    return {"enable": True, "node_acls": acls,
            "portals": [{"ip_address": address, "port": port}] if address else [],
            "attributes": {"authentication": 0, "generate_node_acls": int(not acls),
                           "demo_mode_write_protect": 0, **attributes},
            "luns": [{"index": index, "storage_object": f"/backstores/fileio/{name}"}
                     for index, name in enumerate(stores)]}


def lio(*targets):
    """Each target is a list of portal groups. Only the store b has a write cache."""
    return json.dumps({
        "storage_objects": [{"name": name, "plugin": "fileio", "dev": f"{name}.img",
                             "write_back": name == "b"} for name in "ab"],
        "targets": [{"fabric": "iscsi", "wwn": f"{IQN}{index}", "tpgs": groups}
                    for index, groups in enumerate(targets)]})


def nvmet(*ports, name=NQN, host="nqn.2026-01.test:host", **keys):
    return json.dumps({
        "hosts": [{"nqn": host, **keys}],
        "ports": [{"addr": {"trtype": kind, "traddr": address, "trsvcid": "4420"},
                   "subsystems": [name]} for kind, address in ports or [("tcp", "127.0.0.1")]],
        "subsystems": [{"nqn": name, "allowed_hosts": [host], "namespaces": [
            {"nsid": 1, "enable": 1, "device": {"path": "a.img"}}]}]})


def config_of(text):
    Path("saved").write_text(text)
    return ferry_json("import", "--secrets-dir", "secrets", "saved")["config"]


def luns(config):
    return {volume["lun"]: volume["name"] for volume in config["volumes"]}


def secret(owner, key="chap-secret-file"):
    return Path(owner[key]).read_text().removesuffix("\n")


@pytest.mark.parametrize("lines, names", [
    (["direct-store a.img", "backing-store b.img", "backing-store c.img"], "bca"),
    (["backing-store a.img", "/* old:", "backing-store b.img", "*/", "backing-store c.img"], "ac"),
    (["/* one */ backing-store \\", "  b.img"], "b"),
    (["Backing-Store a.img", "backing-store b.img"], "b"),
    (["include more", "IncludeOptional none"], "c")])
def test_tgt_numbers_the_stores_that_tgt_admin_reads(lines, names):
    Path("more").mkdir()
    Path("more/one").write_text("backing-store c.img\n")
    assert luns(config_of(tgt(*lines))) == dict(enumerate(names, 1))


@pytest.mark.parametrize("written, read", [
    ('"in-quotes"', "in-quotes"), ("'a$b;c'", "a$b;c"), ("one two", "one"), (r"a\#b # c", "a#b"),
    ('"two words secret"', '"two')])
def test_tgt_secrets_are_read_as_by_tgt_admin_and_the_first_holds(written, read):
    config = config_of(tgt(f"incominguser me {written}") +
                       tgt("incominguser me other", name=IQN + "2"))
    assert [secret(target) for target in config["targets"]] == [read, read]


def test_tgt_names_bind_although_all_addresses_are_admitted():
    config = config_of(tgt("initiator-address ALL", f"initiator-name {IQN}"))
    assert config["targets"][0]["allow"] == [IQN]


@pytest.mark.parametrize("line, key, value", [
    ("write-cache off", "write-cache", "off"), ("bsoflags sync", "write-cache", "off"),
    ("params removable=1,readonly=1", "read-only", True), ("block-size 4096", "block-size", 512)])
def test_tgt_options_of_a_target_mean_the_same(line, key, value):
    assert config_of(tgt("backing-store a.img", line))["volumes"][0][key] == value


def test_lio_takes_the_groups_that_serve_a_disk():
    config = config_of(lio([group(address=None, stores=""), group(address="127.0.0.3", stores=""),
                            group(), group(address="127.0.0.2")]))
    assert luns(config) == {0: "a"} and config["listen"] == ["127.0.0.1", "127.0.0.2"]


def test_lio_keeps_write_through_and_ipv4():
    config = config_of(lio([group(address="[::0]", stores="ab")]))
    assert [volume.get("write-cache") for volume in config["volumes"]] == ["off", None]
    assert config["listen"] == ["0.0.0.0", "::"]


@pytest.mark.parametrize("attributes", [{}, {"authentication": 1}])
def test_lio_hosts_keep_their_accounts(serve, attributes):
    make_disks()
    Path("saved").write_text(lio([group(*(
        acl(name, (0, 0, False), chap_userid=name, chap_password=f"secret-of-{name}",
            attributes=attributes) for name in ("one", "two")))]))
    imported("saved", "--secrets-dir", "secrets")
    url = serve("--config", "ferry.yaml", nqn=None).url("iscsi")
    for host, user, status in ("one", "one", 0), ("two", "two", 0), ("two", "one", 1):
        ferry("info", "--initiator-iqn", f"iqn.2026-01.test:{host}",
              url.replace("//", f"//{user}%secret-of-{user}@"), status=status)
    ferry("info", "--initiator-iqn", "iqn.2026-01.test:one", url, status=1)


def test_nvmetcli_keys_are_kept():
    entry, = config_of(nvmet(dhchap={"key": "its", "ctrl_key": "ours"}))["subsystems"][0]["allow"]
    assert secret(entry, "dhchap-key-file") == "its" and \
        secret(entry, "mutual-dhchap-key-file") == "ours"


def test_an_nvmet_file_on_zfs_has_small_blocks(monkeypatch):
    make_disks()
    Path("zfs.c").write_text("""
        #include <sys/statfs.h>
        int statfs(const char *path, struct statfs *out)
        {
            *out = (struct statfs){ .f_type = 0x2fc12fc1, .f_bsize = 131072 };
            return 0;
        }""")
    run("cc", "-shared", "-fPIC", "-D_FILE_OFFSET_BITS=64", "-o", "zfs.so", "zfs.c")
    monkeypatch.setenv("LD_PRELOAD", os.path.abspath("zfs.so"))
    monkeypatch.setenv("ASAN_OPTIONS", "verify_asan_link_order=0")
    assert config_of(nvmet())["volumes"][0]["block-size"] == 512


REFUSED = {
    "both initiator-name and": tgt(f"initiator-name {IQN}", "initiator-address 127.0.0.1"),
    "'any', whose name is no IQN": tgt("initiator-name any"),
    "'any', which is no address": tgt("initiator-address any"),
    "does not take": tgt("initiator-address 127.0.0.0/99"),
    "shell changes": tgt("incominguser me a$b"),
    "has no secret": tgt("incominguser me"),
    "disk is offline": tgt("state offline"),
    "a.img is offline": tgt("backing-store a.img", "online 0"),
    "takes the place of a.img": tgt("backing-store a.img", "path b.img"),
    "iSNS": "iSNSAccessControl On\n" + tgt(),
    "whether tgt found a": tgt("backing-store a", "backing-store saved"),
    "disk0 is not offered over iscsi on 0.0.0.0":
        lio([group()], [group(address="0.0.0.0", stores="b")]),
    "port 3261": lio([group()], [group(port=3261, stores="b")]),
    "differ in their LUNs": lio([group(acl("one", (0, 0, False)), acl("two", (1, 0, False)))]),
    "or write protection": lio([group(acl("one", (0, 0, False)), acl("two", (0, 0, True)))]),
    "differ from another's": lio([group(), group(address="127.0.0.2", stores="b")]),
    "keeps out": lio([group(acl("one"), generate_node_acls=1)]),
    "LUN 300": lio([group(acl("one", (300, 0, False)))]),
    "'plain', whose name is no NQN": nvmet(name="plain"),
    "'any', whose name is no NQN": nvmet(host="any"),
    "over nvme-tcp on 127.0.0.2": nvmet(("tcp", "127.0.0.1"), ("rdma", "127.0.0.2")),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_change_its_meaning_is_refused(cause):
    Path("saved").write_text(REFUSED[cause])
    done = ferry("import", "--secrets-dir", "secrets", "saved", status=1)
    assert cause in done.stderr and not done.stdout and not Path("secrets").exists()
