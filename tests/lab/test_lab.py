"""Boots the lab once for each suite, and reports each of the suite's tests as a test."""
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ROOT, needs_root, run

LAB = ROOT / "tests/lab"
# Each guest's CPUs, longest first. What follows a colon is the suite's LAB_ARGUMENT.
SUITES = {"rxe": "1", "siw": "2", "cluster": "1", "operate": "1", "ceph": "1",
          "adapters_quick": "1"}
DEVICES = {"siw": "siw", "ceph": "siw", "adapters": "none", "adapters_quick": "none",
           "snapshots": "none", "upgrade": "siw"}  # Or rxe.
GUESTS_AT_ONCE = min(len(os.sched_getaffinity(0)), 2)
if os.environ.get("SOAK"):
    SUITES = {"soak": "1", "snapshots": "1", "upgrade": "1"}
if os.environ.get("ADAPTERS"):
    PROFILES = re.findall(r'\.name = "(.+?)"', (LAB / "adapter/profiles.c").read_text())
    SUITES = {f"adapters:{profile}": "1" for profile in PROFILES}


def script_of(suite):
    return LAB / f"{suite.partition(':')[0]}.sh"


def boot(suite):
    with setting_up:
        run(LAB / "setup", timeout=1800)
    name, _, argument = suite.partition(":")
    environment = dict(os.environ, LAB_RDMA=DEVICES.get(name, "rxe"), LAB_ARGUMENT=argument,
                       LAB_CPUS=SUITES[suite], LAB_SECONDS="1200", LAB_QUICK="1")
    return subprocess.run([LAB / "run", script_of(suite), LAB / "host"], cwd=ROOT,
                          env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT, text=True, errors="replace").stdout


setting_up = threading.Lock()


@pytest.fixture(scope="module")
def guests(request):
    """The future output of each suite of which a test has been chosen."""
    chosen = {item.callspec.params["suite"] for item in request.session.items
              if item.path == request.path}
    runner = ThreadPoolExecutor(GUESTS_AT_ONCE)
    yield {suite: runner.submit(boot, suite) for suite in SUITES if suite in chosen}
    runner.shutdown(cancel_futures=True)


@needs_root
@pytest.mark.parametrize("suite, name", [
    (suite, name) for suite in SUITES
    for name in re.findall(r"^test_(\w+)\(\)", script_of(suite).read_text(), re.MULTILINE)
])
def test_linux(guests, suite, name):
    # Each test's output, then its verdict, then its name; and what came after the last.
    parts = re.split(r"^(ok|not ok) test_(\w+) # .*$", guests[suite].result(),
                     flags=re.MULTILINE)
    for output, verdict, reported in zip(parts[0::3], parts[1::3], parts[2::3]):
        if reported == name:
            assert verdict == "ok", output
            return
    pytest.fail(f"the guest ended before this test did:\n{parts[-1]}")
