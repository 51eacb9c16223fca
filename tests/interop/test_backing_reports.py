"""What ctl, the metrics and doctor say about the file under a volume."""
import json
from pathlib import Path

from harness import ferry, run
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
