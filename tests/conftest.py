"""Fixtures, and the closing count. Under CI=true a skip is a failure."""
import ctypes
import os
from contextlib import ExitStack

import pytest

from harness import Server, run
from peer import Host

CLONE_NEWNET = 0x40000000
# Workers take files in this order, so that no long one is left to run alone at the end.
LONGEST = ["test_lab.py", "test_install.py", "test_lint.py", "test_ceph.py", "test_sim.py",
           "test_programs.py"]
libc = ctypes.CDLL(None)


@pytest.fixture(scope="module", autouse=True)
def private_network(request):
    """As root, a file has its own loopback, so no other takes the port of a restarting server."""
    with open("/proc/thread-self/ns/net") as original:
        if request.path.parent.name != "interop" or libc.unshare(CLONE_NEWNET) != 0:
            yield
            return
        run("ip", "link", "set", "lo", "up")
        yield
        assert libc.setns(original.fileno(), CLONE_NEWNET) == 0


@pytest.fixture(autouse=True)
def private_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)


@pytest.fixture
def keep(private_folder):
    """Enters a context, such as a mount, that ends after the test's servers have stopped."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def serve(keep):
    """Starts servers. Any that is left must then exit 0, which means no sanitizer spoke."""
    servers = []

    def start(*arguments, **options):
        servers.append(Server(*arguments, **options))
        return servers[-1]

    yield start
    statuses = [server.stop() for server in servers if not server.stopped]
    assert not any(statuses), [server.log for server in servers]


@pytest.fixture
def server(serve):
    """Whatever a test does on its own connections, this other host notices nothing."""
    server = serve("--size", "16M", "disk.img")
    bystander = Host(server)
    yield server
    assert bystander.flush() in (0, 0x83)  # A test may leave a reservation.


@pytest.fixture
def full_server(serve):
    """Its file system is full, until small/ballast is removed from its folder. Needs root."""
    os.mkdir("small")
    mount = 'mount -t tmpfs -o size=1M none small && fallocate -l 1M small/ballast && exec "$@"'
    return serve("--size", "64M", "small/disk.img", prefix=["unshare", "-m", "sh", "-c", mount,
                                                            "-"])


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (*LONGEST, item.path.name).index(item.path.name))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"skipped under CI=true: {report.longrepr[2]}"


def pytest_unconfigure(config):
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None:
        return

    def names(*kinds):
        return {report.nodeid for kind in kinds for report in reporter.stats.get(kind, [])}

    failed, skipped = names("failed", "error"), names("skipped")
    line = f"{len(names('passed') - failed)} passed, {len(failed)} failed"
    print(line + (f", {len(skipped)} skipped" if skipped else ""))
