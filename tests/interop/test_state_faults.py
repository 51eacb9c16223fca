"""Single faults of the control path that test_change_sequences.py has to meet by chance."""
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness import IQN, MIB
from test_change_sequences import ask, fault, faults_in, stored_files
from test_config import member, write

STATE = Path("state/ferry")


@pytest.fixture
def start(serve):
    return lambda: serve("--config", "ferry.yaml", nqn=None, faults=faults_in(STATE))


def add(name):
    return {"command": "add", "volume": member(name, source=f"{Path.cwd()}/{name}.img")}


def until_done(request, how):
    """Fails each write in turn, and yields after each refusal."""
    for nth in range(1, 100):
        with fault(STATE, how, nth) as struck:
            reply = ask(request)
        if reply["ok"]:
            return
        assert struck, reply
        yield reply
    pytest.fail("it was never accepted")


@pytest.mark.parametrize("how", ["once", "full"])
@pytest.mark.parametrize("before, after", [
    ([], [member("a"), member("b"), member("c")]), ([member("a")], [member("a", protection=1)])],
    ids=["first volumes", "protection"])
def test_no_failing_write_leaves_a_trace(start, how, before, after):
    write(*before)
    start()
    write(*after)
    traces = stored_files(STATE), sorted(Path().glob("*.img*"))
    assert {(stored_files(STATE), sorted(Path().glob("*.img*"))) == traces
            for _ in until_done({"command": "reload"}, how)} == {True}


def test_a_refusal_that_could_not_be_taken_back_does_not_outlast_the_next_change(start):
    write()
    server = start()
    request = {"command": "add", "volume": {"source": "mem:1M", "target": IQN}}
    assert any("may make the refused" in reply["error"] for reply in until_done(request, "dead"))
    assert ask(add("b"))["ok"]
    server.stop(signal.SIGKILL)
    assert [volume["name"] for volume in start().volumes] == ["b"]


def test_a_volume_that_was_closed_in_vain_returns_though_nothing_can_be_stored(start):
    write(member("a"))
    server = start()
    for nth in range(1, 100):
        write(member("a", **{"read-only": True}))
        with fault(STATE, "dead", nth):
            reply = ask({"command": "reload"})
        assert not reply["ok"] and server.listed()["a"]["state"] == "serving"
        if "may make the refused" in reply["error"]:
            break


def accept_but_leave_unfinished():
    for nth in range(1, 100):
        with fault(STATE, "once", nth):
            if ask({"command": "reload"})["ok"]:
                break
    assert (STATE / "change/loaded.json").exists()


def test_the_last_good_file_may_be_in_an_unfinished_change(start):
    write(member("a"))
    server = start()
    write(member("a"), allow=[IQN])
    accept_but_leave_unfinished()
    server.stop()
    Path("ferry.yaml").write_text("volumes:")
    assert start().volumes[0]["allow"] == [IQN]


def test_a_return_to_the_former_file_outlasts_an_unfinished_change(start):
    write(member("a"), allow=[IQN])
    server = start()
    write(member("a"))
    accept_but_leave_unfinished()
    write(member("a"), allow=[IQN])
    server.ctl("reload")
    server.stop()
    Path("ferry.yaml").write_text("volumes:")
    assert start().volumes[0]["allow"] == [IQN]


def test_a_deletion_is_done_once_the_file_is_gone(start):
    write()
    server = start()
    for nth in range(1, 100):
        assert ask(add("a"))["ok"]
        with fault(STATE, "once", nth) as struck:
            done = ask({"command": "remove", "name": "a", "delete": True})["ok"]
        assert os.path.exists("a.img") == ("a" in server.listed()) != done
        if not struck:
            break


def test_a_file_that_has_missed_its_mark_gets_it_when_it_is_opened(start):
    write(member("a"), member("b"))
    start().stop()
    os.removexattr("b.img", "user.ferry")
    start().stop()
    shutil.rmtree(STATE)
    write(member("b"))
    assert start().volumes[0]["lun"] == 1


@pytest.mark.parametrize("volumes, cause", [
    ([member("a"), {**member("a"), "name": "b"}], "named twice"),
    ([member("a", size="2M", **{"read-only": True})], "grow that first"),
    ([member("a"), member("r", size="2M", **{"read-only": True})], "grow that first")])
def test_a_dry_run_foresees_what_only_the_storage_would_refuse(start, volumes, cause):
    Path("r.img").write_bytes(bytes(MIB))
    write(member("a"), member("r", **{"read-only": True}))
    start()
    request = {"command": "apply", "path": f"{Path.cwd()}/other.yaml",
               "text": json.dumps({"volumes": volumes})}
    assert cause in ask(request, dry_run=True)["error"] and cause in ask(request)["error"]


@pytest.mark.parametrize("keys", [{"target": IQN}, {"visible-to": ["nqn.2026-01.test:host"]}])
def test_a_volumes_secret_guards_it_even_where_its_list_does_not_apply(start, keys):
    Path("secret").write_text("a-secret-of-16-b")
    Path("secret").chmod(0o600)
    write({"source": "mem:1M", "allow": ["any"], "chap-user": "user", "chap-secret-file": "secret",
           **keys}, targets=[{"iqn": IQN, "allow": ["any"]}])
    volume, = start().volumes
    assert (volume["nqn"], volume["iqn"]) == (None, None)
