"""The package and `make install`, each from a clone that is then deleted."""
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import FERRY, ROOT, Server, needs_root, run

# Not this run's own make, nor its sanitizers' options.
CLEAN = {name: value for name, value in os.environ.items()
         if not name.startswith(("MAKE", "MFLAGS"))}


def build_in_a_clone(folder, *command):
    """It is a clone of the working tree, whatever has been committed."""
    clone = folder / ("a clone" if command[0] == "install" else "clone")
    git = ["git", f"--git-dir={folder}/origin", "-c", "user.name=test", "-c", "user.email="]
    run(*git, "init", "--bare", cwd=folder)
    for step in (["add", "--all"], ["commit", "--message=all"]):
        run(*git, "--work-tree=.", *step, cwd=ROOT)
    run("git", "clone", f"file://{folder}/origin", clone, cwd=folder)
    run("nice", "make", "-C", clone, *command, env=CLEAN, cwd=folder, timeout=1500)
    for package in clone.glob("build/*.deb"):
        shutil.move(package, folder)
    shutil.rmtree(clone)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    build_in_a_clone(folder, "deb")
    return sorted(folder.glob("*.deb"))


def serves_and_runs(program, prefix=()):
    server = Server("--size", "1M", "disk.img", program=program, prefix=prefix)
    try:
        assert "1 MiB" in run(FERRY, "info", server.url("rdma")).stdout
    finally:
        assert server.stop() == 0
    talk = ("import socket; listener = socket.create_server(('127.0.0.1', 0)); "
            "a, b = socket.create_connection(listener.getsockname()), listener.accept()[0]; "
            "assert all(a.send(b'x') and b.recv(1) == b'x' for _ in range(5000))")
    assert ": shm" in run(*prefix, program, "run", "--verbose", "/usr/bin/python3", "-c",
                          talk).stderr


def test_an_install_serves_runs_and_links(tmp_path):
    """The package has the optimised build. This one is about paths, and takes half the time."""
    prefix = tmp_path / "pre fix"
    build_in_a_clone(tmp_path, "install", f"PREFIX={prefix}", "CFLAGS=-O0 -g0")
    serves_and_runs(prefix / "bin/ferry")
    assert len(list(prefix.glob("share/man/man*/*"))) == 4
    found = next(prefix.rglob("libferry.pc")).parent
    flags = run("pkgconf", "--cflags", "--libs", "libferry",
                env=dict(CLEAN, PKG_CONFIG_PATH=found)).stdout.strip()
    run("sh", "-c", f'cc "$0" -o example {flags}', ROOT / "examples/first_block.c")


def test_lintian_finds_no_error(packages):
    run("lintian", "--fail-on", "error", *packages, timeout=300)


def test_dpkg_never_offers_to_replace_the_configuration(packages):
    (package,) = (each for each in packages if each.name.startswith("ferry_"))
    members = run("sh", "-c", 'dpkg-deb --ctrl-tarfile "$0" | tar -t', package).stdout.split()
    assert "./postinst" in members and "./conffiles" not in members


def test_the_unit_keeps_disks_out_of_folders_that_are_emptied():
    lines = (ROOT / "dist/ferry.service.in").read_text().splitlines()
    assert "InaccessiblePaths=/tmp /var/tmp" in lines
    assert [line for line in lines if line.startswith(
        ("PrivateTmp=", "DynamicUser=", "RemoveIPC=", "TemporaryFileSystem="))] == []


@needs_root
def test_the_installed_package_serves_runs_and_has_a_sound_unit(packages):
    """dpkg installs it on layers over the system, which only this test's namespace has."""
    script = """set -e; mkdir layers; mount -t tmpfs none layers
        for top in usr etc var; do
            mkdir layers/$top layers/$top.work
            mount -t overlay none -o lowerdir=/$top,upperdir=layers/$top,workdir=layers/$top.work \\
                /$top
        done
        mount -t tmpfs none /run; dpkg -i "$@" >&2; echo installed; read -r _ || true"""
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script, "-", *packages], text=True,
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == "installed\n"
        inside = ["nsenter", "-m", "-t", holder.pid, f"--wdns={Path.cwd()}"]
        serves_and_runs("/usr/bin/ferry", inside)
        assert int(run(*inside, "id", "-u", "ferry").stdout) > 0
        assert run(*inside, "systemd-analyze", "verify", "--man=no", "ferry.service").stderr == ""
        server = Server("--config", "/etc/ferry/ferry.yaml", program="/usr/bin/ferry",
                        prefix=inside)
        assert server.stop() == 0 and server.volumes == []


@pytest.mark.parametrize("typed, offered", [
    ("ferry d", "doctor"), ("ferry serve --read", "--read-only"),
    ("ferry ctl cle", "clear-reservations"),
    ("ferry serve --fabric i", "iwarp"), ("ferry ctl resize d", "disk")])
def test_completion(serve, typed, offered):
    serve("disk=mem:1M")
    script = (
        'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _ferry; echo "${COMPREPLY[@]}"')
    assert run("bash", "-c", script, ROOT / "dist/completion.sh", FERRY,
               *typed.split()[1:]).stdout.split() == [offered]
