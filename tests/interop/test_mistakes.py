"""No ordinary mistake opens a disk, or puts another disk under a number that hosts know."""
import json
import os
import shutil
from pathlib import Path

import pytest

from harness import FERRY, IQN, NQN, ROOT, ferry, needs_root, refusal, run
from test_config import member, write

CHAP = {"chap-user": "alice", "chap-secret-file": "secret"}


@pytest.fixture(autouse=True)
def secret(private_folder):
    Path("secret").write_text("sixteen-letters!")


def schemes(server, name):
    return {url.split(":")[0] for url in server.listed()[name]["urls"]}


def numbers(server):
    return {name: (volume["lun"], volume["nsid"]) for name, volume in server.listed().items()}


@pytest.mark.parametrize("volume, top", [
    ({}, CHAP), ({"allow": "any", **CHAP}, {}),
    ({}, {"allow": [{"host": "127.0.0.1", **CHAP}]}),
    ({"allow": "any"}, {"allow": [{"host": "127.0.0.1", **CHAP}]}),
    ({"target": IQN, "subsystem": NQN}, {"targets": [{"iqn": IQN, "allow": "any", **CHAP}]})])
def test_a_secret_closes_the_protocols_that_cannot_check_it(serve, volume, top):
    disk = {"name": "disk", "source": "mem:1M"}
    server = serve("--config", write({**disk, "nqn": NQN}), nqn=None)
    open_urls = [server.url(way) for way in ("tcp", "rdma", "rnbd")]
    for url in open_urls:
        ferry("info", url)
    server.ctl("apply", write({**disk, **({} if "subsystem" in volume else {"nqn": NQN}), **volume},
                              **top))
    assert schemes(server, "disk") == {"iser", "iscsi"}
    for url in open_urls:
        ferry("info", url, status=1)
    assert "disk is not offered over nvme-tcp, nvme-rdma" in server.log


def test_a_misspelt_target_is_refused(serve):
    targets = [{"iqn": IQN, "allow": "any", **CHAP}, {"iqn": "iqn.2026-01.test:far-away"}]
    server = serve("--config", write(targets=targets), nqn=None)
    wrong = write({"source": "mem:1M", "target": IQN[:-1] + "c"}, targets=targets)
    for command in (["ctl", "apply", wrong], ["serve", "--config", wrong],
                    ["ctl", "add", "--target", IQN[:-1] + "c", "mem:1M"]):
        assert refusal(*command, status=2).endswith(f"{IQN}\n")
    assert not server.listed()


def test_a_file_cut_after_volumes_is_refused(serve):
    server = serve("--config", write(member("a")), nqn=None)
    Path("ferry.yaml").write_text("volumes:\n")
    assert "'volumes: []'" in refusal("ctl", "apply", "ferry.yaml", status=2)
    assert list(server.listed()) == ["a"]


def test_a_stored_file_with_a_bare_list_still_opens(serve):
    Path("kept").mkdir()
    Path("kept/applied.json").write_text(
        json.dumps({"version": 1, "path": "/ferry.yaml", "text": "volumes:\n"}))
    assert serve("--state-dir", "kept", nqn=None).volumes == []


def test_a_freed_number_is_not_given_to_another_disk(serve):
    def add(server, name):
        server.ctl("add", "--target", IQN, "--subsystem", NQN, f"{name}=mem:1M")

    server = serve("--config", write(member("a"), member("b", lun=1, nsid=2)), nqn=None)
    server.ctl("apply", write(member("a")))
    add(server, "c")
    server.ctl("remove", "c")
    add(server, "d")
    assert numbers(server) == {"a": (0, 1), "d": (3, 4)}
    server.ctl("remove", "d")
    assert server.stop() == 0
    server = serve("--config", write(member("e")), nqn=None)
    add(server, "c")
    assert numbers(server) == {"e": (4, 5), "c": (5, 6)}


def test_a_retired_export_of_version_1_keeps_its_numbers_out_of_use(serve):
    Path("state/ferry/exports").mkdir(parents=True)
    shutil.copy(ROOT / "tests/samples/retired-v1.json", "state/ferry/exports/any.retired")
    assert numbers(serve("--config", write(member("a")), nqn=None)) == {"a": (1, 2)}


def test_a_renamed_volume_keeps_its_numbers(serve):
    server = serve("--config", write(member("a"), member("b"), member("c")), nqn=None)
    server.ctl("apply", write(member("c"), {**member("b"), "name": "renamed"}))
    assert numbers(server) == {"renamed": (1, 2), "c": (2, 3)}


def test_removing_a_misspelt_volume_names_the_nearest(serve):
    serve("backup=mem:1M", "scratch=mem:1M", nqn=None)
    assert "the nearest is 'scratch'" in ferry("ctl", "remove", "scrach").stderr


def test_a_repeated_add_with_another_identity_is_refused(serve):
    serve("mem:1M", nqn=None).ctl("add", "--size", "1M", "a.img")
    assert "another volume" in refusal("ctl", "add", "--size", "1M", "--adopt-identity",
                                       "12345678-1234-4234-8234-123456789012", "a.img", status=1)


def test_a_misspelt_source_makes_no_blank_disk(serve):
    disk = {"name": "vm", "size": "1M"}
    server = serve("--config", write({**disk, "source": "vm.img"}), nqn=None)
    wrong = write({**disk, "source": "vn.img"})
    for dry_run in (["--dry-run"], []):
        assert "vm.img" in refusal("ctl", "apply", *dry_run, wrong, status=2)
    assert server.stop() == 0
    assert "vm.img" in serve("--config", wrong, nqn=None).listed()["vm"]["problem"]
    assert not os.path.exists("vn.img")


def test_a_served_disk_s_identity_cannot_be_adopted(serve):
    server = serve("--size", "1M", "disk.img", nqn=None)
    assert "'disk' is being served" in refusal("ctl", "add", "--size", "1M", "--adopt-identity",
                                               server.uuid, "copy.img", status=2)
    assert not os.path.exists("copy.img")


def test_aliases_are_read_and_their_expansion_is_bounded(serve):
    Path("ferry.yaml").write_text("""volumes:
- {name: a, source: &small mem:1M, allow: &hosts [&me 127.0.0.1, *me]}
- {name: b, source: *small, allow: *hosts}
- {name: c, source: *small, allow: [192.0.2.1]}
""")
    server = serve("--config", "ferry.yaml", nqn=None)
    ferry("info", server.url(index=1))
    ferry("info", server.url(index=2), status=1)
    Path("large.yaml").write_text(f"listen: [&a '{' ' * 100000}::1'{', *a' * 200}]")
    assert "16 MiB" in refusal("ctl", "apply", "large.yaml", status=2)


def test_drafts_of_a_crash_are_cleared(serve):
    drafts = [Path("state/ferry", name + ".json.new-a1B2c3")
              for name in ("applied", "exports/a", "volumes/0123/a", "notes/mine")]
    for draft in drafts:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
    serve("mem:1M")
    assert [draft.exists() for draft in drafts] == [False, False, False, True]


@needs_root
def test_it_does_not_start_without_the_state_that_it_has_stored(serve):
    assert serve("--config", write(member("a")), nqn=None).stop() == 0
    script = 'mount --bind -o ro state state && exec "$@"'
    done = run("unshare", "-m", "sh", "-c", script, "-", FERRY, "serve", "--config", "ferry.yaml",
               "--protocols", "nvme-tcp", "--nvme-port", 0, "--discovery-port", "none", status=1)
    assert "numbers are stored there" in done.stderr


@needs_root
def test_a_full_state_directory_refuses_a_change_and_leaves_no_trace(serve):
    os.mkdir("state")
    script = 'mount -t tmpfs -o size=256K none state && exec "$@"'
    server = serve("--config", write(member("a")), nqn=None,
                   prefix=["unshare", "-m", "sh", "-c", script, "-"])
    inside = ["nsenter", "-t", server.process.pid, "-m", "-w"]
    run(*inside, "dd", "if=/dev/zero", "of=state/ballast", status=1)
    moved = write({**member("a"), "target": IQN + "2"}, member("b"))
    for change in (["apply", moved], ["add", "--size", "1M", "b.img"]):
        assert "No space" in run(*inside, FERRY, "ctl", *change, status=1).stderr
    assert not os.path.exists("b.img")
    ferry("info", server.url("iscsi"))


def test_turning_the_write_cache_off_is_a_change(serve):
    server = serve("--config", write(member("a")), nqn=None)
    changes = server.ctl("apply", write(member("a", **{"write-cache": "off"})))["changes"]
    assert changes == [{"action": "replace", "name": "a", "what": ["write-cache"], "hosts": [],
                        "values": {"write-cache": {"old": "on", "new": "off"}}}]


def test_what_was_stored_under_looser_rules_keeps_its_meaning(serve):
    Path("kept/exports").mkdir(parents=True)
    added = {"name": "a" * 300, "source": "mem:1M", "allow": ["127.0.0.5/8"]}
    Path(f"kept/exports/{'a' * 64}.json").write_text(
        json.dumps({"version": 1, "source": "mem:1M", "added": added}))
    text = "allow: [{host: 127.0.0.9/24}]\nvolumes: [{name: b, source: 'mem:1M'}]"
    Path("kept/applied.json").write_text(json.dumps({"version": 1, "path": "/f", "text": text}))
    server = serve("--state-dir", "kept", nqn=None)
    assert [volume["name"] for volume in server.volumes] == ["b", "a" * 64]
    for index in (0, 1):
        ferry("info", server.url(index=index))


def test_a_long_name_on_the_command_line_is_refused():
    assert "shorten it" in refusal("serve", "a" * 300 + "=mem:1M", status=2)


def test_check_needs_no_server_and_touches_nothing():
    assert "2 volumes" in ferry("check", write(member("a"), member("b"))).stdout
    clash = write(member("a", lun=1), member("b", lun=1))
    assert "ferry.yaml:" in refusal("check", clash, status=2)
    assert "No such file" in refusal("check", "none.yaml", status=1)
    assert sorted(os.listdir()) == ["ferry.yaml", "secret"]
    ferry("check", ROOT / "dist/ferry.yaml")


@pytest.mark.parametrize("beside", [{}, {"nqn": NQN}, {"subsystem": NQN}])
def test_a_target_s_list_guards_every_way_to_its_disk(serve, beside):
    volume = {"name": "disk", "source": "mem:1M", "target": IQN, **beside}
    server = serve("--config", write(volume, targets=[{"iqn": IQN, "allow": "192.0.2.7"}]),
                   nqn=None)
    assert schemes(server, "disk") == {"iser", "iscsi"}
    ferry("info", f"nvme+tcp://127.0.0.1:{server.port}/{NQN}", status=1)
    assert "disk is not offered over nvme-tcp, nvme-rdma, which cannot check the list" in server.log


def test_rnbd_does_not_offer_a_disk_whose_hosts_are_known_by_name(serve):
    server = serve("--allow", "iqn.2026-01.test:host", "disk=mem:1M")
    assert "rnbd" not in schemes(server, "disk") and "not offered over rnbd" in server.log


def test_the_server_s_secret_guards_a_disk_that_a_list_keeps_from_its_protocol(serve):
    volume = {"name": "disk", "source": "mem:1M", "subsystem": NQN}
    server = serve("--config", write(volume, subsystems=[{"nqn": NQN, "allow": "any"}], **CHAP),
                   nqn=None)
    assert schemes(server, "disk") == set()
