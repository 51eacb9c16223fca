"""What ctl, the metrics and doctor say about the file under a volume."""
import json
import os
from pathlib import Path

import pytest

from harness import MIB, await_true, ferry, run
from peer import Host
from test_control import ask
from test_watching import scrape


def faults_in_metrics(server):
    text = scrape(server)
    run("promtool", "check", "metrics", input=text)
    return [line.removeprefix("ferry_volume_backing_store_fault") for line in text.split("\n")
            if line.startswith("ferry_volume_backing_store_fault")]


def test_a_sound_volume_is_ok_and_a_waiting_one_has_no_backing_store(serve):
    Path("ferry.yaml").write_text(json.dumps({"volumes": [
        {"source": "disk.img", "size": "1M"}, {"source": "missing.img"}]}))
    server = serve("--config", "ferry.yaml", "--metrics", "127.0.0.1:0", nqn=None)
    for reply in (server.banner, server.ctl("list"), *ask(b'{"command": "usage"}')):
        assert [volume["backing_store"] for volume in reply["volumes"]] == ["ok", None]
    assert server.volumes[0]["problem"] is None
    assert faults_in_metrics(server) == ['{volume="disk",cause="ok"} 0']
    sound, waiting = ferry("ctl", "list").stdout.splitlines()[1:]
    assert sound.endswith(" -") and waiting.endswith(server.volumes[1]["problem"])


def await_cause(server, cause):
    """A flush makes the server look at the file."""
    host = Host(server, nqn=server.volumes[0]["nqn"])
    host.write(0, bytes(512))
    host.flush()
    await_true(lambda: server.listed()["disk"]["backing_store"] == cause)


def replace(path):
    Path("new.img").write_bytes(bytes(MIB))
    os.rename(path, "old.img")
    os.rename("new.img", path)


@pytest.mark.parametrize("cause, happen, words, verdict", [
    ("renamed", lambda path: os.rename(path, "other.img"), "renamed or moved", "warning"),
    ("replaced", replace, "replaced by another", "failed"),
    ("deleted", os.unlink, "deleted or moved to another file system", "failed"),
    ("cut", lambda path: os.truncate(path, 4096), "cut short", "failed")])
def test_each_report_names_what_has_happened_to_the_file(serve, cause, happen, words, verdict):
    server = serve("--metrics", "127.0.0.1:0", "--size", "1M", "disk.img", "sound.img", nqn=None)
    happen("disk.img")
    await_cause(server, cause)
    disk, sound = server.volumes
    assert disk["state"] == "serving" and words in disk["problem"] and sound["problem"] is None
    assert [volume["backing_store"] for volume in ask(b'{"command": "usage"}')[0]["volumes"]] == [
        cause, "ok"]
    assert ferry("ctl", "list").stdout.splitlines()[1].endswith(disk["problem"])
    assert faults_in_metrics(server) == [f'{{volume="disk",cause="{cause}"}} 1',
                                         '{volume="sound",cause="ok"} 0']
    doctor = ferry("doctor", status=int(verdict == "failed"))
    assert f"{verdict:9}volume: disk: {disk['problem']}\n" in doctor.stdout
    assert server.stop() in (0, int(verdict == "failed"))  # The last flush may fail.


def test_a_file_that_is_moved_back_is_sound_again(serve):
    server = serve("--size", "1M", "disk.img")
    os.rename("disk.img", "other.img")
    await_cause(server, "renamed")
    os.rename("other.img", "disk.img")
    await_cause(server, "ok")
    assert "volume:" not in ferry("doctor").stdout
