"""Random changes, slips and restarts, while the writes to the state directory fail in turn.

After each, no name or number that a host has seen leads to another disk, no host can do more than
has been asked for, and a refusal has left no trace. A seed replays with SEEDS=N, or SEEDS=N-M.
"""
import fcntl
import json
import os
import shutil
import signal
from contextlib import contextmanager, suppress
from itertools import count, permutations
from pathlib import Path
from random import Random

import pytest

from change_hosts import Hosts
from change_model import ISCSI, NVME, Administrator, Wanted, disk_of
from harness import SOAK, Server, await_true
from test_control import send

FIRST, _, LAST = os.environ.get("SEEDS", "0-499" if SOAK else "0-5").partition("-")
STEPS = 25
WRITES_MAX = 40  # About as many as a large change makes.
UNSTEADY = ("urls", "commands", "used_bytes")


def reply_on(client):
    """None if the server has died."""
    with client, suppress(ConnectionError):
        return json.loads(client.makefile("rb").readline() or "null")


def ask(request, **more):
    return reply_on(send(**request, **more))


def faults_in(state):
    return dict.fromkeys(["FAULT_STATE", "STATE_DIRECTORY"], str(state.absolute()))


@contextmanager
def fault(state, how, nth):
    """Yields a list, which afterwards holds the calls that have met the fault."""
    order, log, struck = Path(f"{state}.fault"), Path(f"{state}.struck"), []
    log.write_text("")
    order.unlink(missing_ok=True)
    order.symlink_to(f"{how} {nth}")
    yield struck
    order.unlink(missing_ok=True)
    order.symlink_to("off 0")
    struck += log.read_text().splitlines()
    print(f"  fault {how} {nth}: {struck[0]}\n" if struck else "", end="")


def differences(old, new):
    return "".join(f"{key}: {old.get(key)!r:.700} became {new.get(key)!r:.700}\n"
                   for key in {*old, *new} if old.get(key) != new.get(key))


def is_placed(volume, shown, protocol):
    name, number = shown[protocol.name], shown[protocol.number]
    group = name if name and ".ferry:" not in name else None
    return not name or (group, number) == (volume.get(protocol.group),
                                           volume.get(protocol.number, number))


def stored_files(state):
    """As the next start finds them. Drafts come second."""
    files = {str(path.relative_to(state)): os.readlink(path) if path.is_symlink()
             else path.is_file() and path.read_bytes() for path in state.rglob("*")}
    for name in [name for name in files if name.startswith("change/")]:
        text, name = files.pop(name), name.removeprefix("change/").replace("+", "/")
        files[name] = text
        if not text:
            del files[name]
    files.pop("change", None)
    return ({name: text for name, text in files.items() if ".new-" not in name},
            {name for name in files if ".new-" in name and not name.endswith(".new-undo")})


class Scene(Administrator):
    def __init__(self, seed):
        super().__init__(Random(seed), Path.cwd(), has_config=seed % 2)
        self.state = self.folder / "state/ferry"
        self.state.parent.mkdir()
        self.disk_at, self.place_of = {}, {}
        self.server = None

    def begin(self):
        file = self.edited()
        self.write_own(json.dumps(self.wanted.file))
        self.wanted.own_text = self.own_text
        self.start()
        assert ask({"command": "apply", "path": "/first.yaml", "text": self.own_text})["ok"]
        self.attempt(self.whole(json.dumps(file), file))

    def write_own(self, text):
        self.own_text = text
        Path("ferry.yaml").write_text(text)

    def start(self):
        self.server = Server(*["--config", "ferry.yaml"] * self.has_config, nqn=None,
                             faults=faults_in(self.state))
        self.hosts = Hosts(self.server)

    def stop(self, how):
        self.hosts.close()
        status = self.server.stop(how)
        assert status == (0 if how == signal.SIGTERM else -how), self.server.log
        assert "Sanitizer" not in self.server.log, self.server.log

    def listed(self):
        return {volume["name"]: {key: volume[key] for key in volume if key not in UNSTEADY}
                for volume in ask({"command": "list"})["volumes"]}

    def disk_files(self):
        return {path.name: (path.stat().st_size, path.suffix == ".tags" and hash(path.read_bytes()),
                            [os.getxattr(path, name) for name in os.listxattr(path)])
                for path in self.disks.iterdir() if path.suffix != ".new-undo"}

    def traces(self):
        return self.listed(), self.disk_files(), *stored_files(self.state)

    def check_no_trace(self, before):
        *now, drafts = self.traces()
        for old, new in zip(before, now):
            assert not (found := differences(old, new)), f"a trace is left: {found}"
        assert drafts <= before[-1], "a draft is left"

    # The checks.

    def misfit(self, wanted, listed, sights, over_rnbd):
        """How what is served differs from `wanted`, or None."""
        volumes = wanted.volumes
        sources = [{name: each["source"] for name, each in side.items()}
                   for side in (volumes, listed)]
        if sources[0] != sources[1]:
            return f"wanted {sources[0]}, but it serves {sources[1]}"
        for name, volume in volumes.items():
            shown, disk = listed[name], disk_of(volume)
            if not Path(volume["source"]).exists():
                continue
            if (shown["state"] != "serving" or shown["size_bytes"] < wanted.sizes.get(disk, 0)
                    or shown["read_only"] != volume.get("read-only", False)
                    or shown["protection"] < volume.get("protection", 0)
                    or set(shown["paths"]) != set(wanted.file["listen"])
                    or any(wanted.paths.get((disk, address), state) != state
                           for address, state in shown["paths"].items())
                    or not all(is_placed(volume, shown, each) for each in (ISCSI, NVME))):
                return f"wanted {volume}, but it serves {shown}"
            if name in over_rnbd and not wanted.rights(disk, None, None, False):
                return f"access has widened: {name} is open over RNBD"
            rights = wanted.rights(disk, ISCSI, "one", True)
            if shown["iqn"] and rights and not any(
                    (sight.protocol, sight.host, sight.disk, sight.rights)
                    == (ISCSI, "one", disk, rights) for sight in sights):
                return f"host one lacks '{rights}' on {name}"
        for sight in sights:
            if sight.rights not in wanted.rights(sight.disk, sight.protocol, sight.host,
                                                 sight.has_secret):
                return f"access has widened: {sight}"
        return None

    def check_lasts(self, place, owner, disk):
        assert self.disk_at.setdefault(place, disk) == disk, f"{place} names another disk"
        if owner:
            assert self.place_of.setdefault((disk, *owner), place) == place, f"{disk} has moved"

    def check_numbers(self, listed, sights):
        by_disk = {disk_of(volume): volume for volume in self.wanted.volumes.values()}
        for sight in sights:
            protocol, volume = sight.protocol, by_disk[sight.disk]
            group = volume.get(protocol.group)
            if sight.number >= 100:  # It has been asked for, and then the disk may move.
                self.place_of.pop((sight.disk, protocol, group), None)
            self.check_lasts((sight.export, sight.number), sight.number < 100 and (protocol, group),
                             sight.disk)
        for shown in listed.values():
            for protocol in ISCSI, NVME:
                if (shown[protocol.number] or 0) >= 100:
                    self.place_of.pop((disk_of(shown), protocol, shown[protocol.name]), None)
            if shown["uuid"]:
                self.check_lasts(shown["uuid"], ["uuid"], disk_of(shown))
        sight = next((each for each in sights if (each.protocol, each.host) == (ISCSI, "one")),
                     None)
        for address, port in self.hosts.ports(sight, self.wanted.file["listen"]) if sight else []:
            self.check_lasts(f"port {port}", ["port"], address)

    def stamp_new_disks(self):
        for path in self.disks.glob("*.img"):
            with path.open("r+b") as disk:
                if not any(disk.read(512)) and path.stat().st_size:
                    assert path.stem not in self.disk_at.values(), f"{path} has been made anew"
                    os.pwrite(disk.fileno(), path.stem.encode().ljust(512), 0)

    def check(self, *candidates):
        """What is served has to be wholly one of the candidates, which is then what is wanted."""
        self.stamp_new_disks()
        listed = self.listed()
        sights = self.hosts.look(listed.values())
        over_rnbd = self.hosts.open_over_rnbd(listed)
        misfits = [self.misfit(wanted, listed, sights, over_rnbd) for wanted in candidates]
        assert None in misfits, misfits
        self.wanted = candidates[misfits.index(None)]
        self.check_numbers(listed, sights)
        return [wanted for wanted, misfit in zip(candidates, misfits) if not misfit]

    def settle(self, *candidates):
        """Candidates that look alike now may differ later, so the first is applied once more."""
        fitting = self.check(*candidates)
        if all(wanted == fitting[0] for wanted in fitting):
            return
        for name, volume in self.wanted.added.items():
            if any(wanted.added.get(name) != volume for wanted in fitting):
                assert ask({"command": "remove", "name": name})["ok"]
                self.wanted = self.wanted.after(lambda wanted: wanted.added.pop(name))
        self.wanted.paths, self.wanted.sizes = {}, {}
        for name in self.wanted.removed & set(self.wanted.added):
            assert ask({"command": "remove", "name": name})["ok"]
            del self.wanted.added[name]
        assert self.attempt(self.whole(json.dumps(self.wanted.file), self.wanted.file))

    # The steps.

    @contextmanager
    def file_of(self, change):
        """The server's own file gets the change's text, and keeps it only if that is accepted."""
        former = self.own_text
        if change.text is not None:
            self.write_own(change.text)
        yield
        if change.text is not None and self.wanted.own_text != change.text:
            self.write_own(former)

    def attempt(self, change, how=None, first=1):
        """Fails each write from the `first` on in turn, until the change is accepted.

        Returns whether it has been, or with a fault whether the last attempt has met that.
        """
        print(change.request, change.text or "")
        before = self.traces()
        with self.file_of(change):
            foreseen = ask(change.request, dry_run=True)
            self.check_no_trace(before)
            if foreseen["ok"] and change.effect and how in ("kill", "dead"):
                return self.break_off(change, how, first)
            for nth in count(first):
                with fault(self.state, how if how and foreseen["ok"] else "off", nth) as struck:
                    reply = ask(change.request)
                print("  ", reply.get("error", "done"))
                assert struck or reply["ok"] == foreseen["ok"], (foreseen, reply)
                if reply["ok"]:
                    assert change.effect, "a slip has been accepted"
                    self.check(self.wanted.after(change.effect))
                    break
                self.check_no_trace(before)
                if not struck or nth == first:
                    self.check(self.wanted)
                if not struck:
                    break
        if struck and self.chance(0.5):
            self.restart(signal.SIGKILL)
        return bool(struck) if how else reply["ok"]

    def break_off(self, change, how, nth):
        """Nothing can be taken back after these faults, so a restart finds the old or the new."""
        old, new, own_text = self.wanted, self.wanted.after(change.effect), self.own_text
        before = self.listed()
        with fault(self.state, how, nth) as struck:
            reply = ask(change.request)
        print("  ", reply and reply.get("error", "done"))
        if reply and not reply["ok"]:  # A record that says that there are tags stays.
            now = {name: {**shown, "protection": before[name]["protection"]}
                   for name, shown in self.listed().items()}
            assert not (found := differences(before, now)), found
        self.stop(signal.SIGKILL)
        if self.has_config and self.chance(0.3):
            self.write_own("volumes:")  # The last good file is then the old or the new one.
        self.start()
        self.write_own(own_text)
        self.settle(new, *[] if reply and reply["ok"] else [old])
        return bool(struck)

    def restart(self, how):
        print("restart", how)
        before = self.listed()
        self.stop(how)
        self.start()
        assert not (found := differences(before, self.listed())), found
        assert not stored_files(self.state)[1]
        self.check(self.wanted)

    def some(self, kinds):
        while not (change := getattr(self, self.pick(kinds))()):
            pass
        return change

    def some_change(self):
        return self.some([*self.CHANGES, "add", "edit", "edit", "edit", "guard", "guard"])

    def step_change(self):
        how = self.pick([None, "once", "once", "full", "full", "dead", "kill"])
        sweeps = how in ("once", "full") and self.chance(0.5)
        self.attempt(self.some_change(), how, 1 if sweeps else self.some_write())

    def some_write(self):
        return self.random.randint(1, self.pick([WRITES_MAX // 4, WRITES_MAX]))

    def step_slip(self):
        assert not self.attempt(self.some(self.SLIPS))

    def step_locked_file(self):
        change = self.add()
        if change and os.path.exists(change.request["volume"]["source"]):
            with open(change.request["volume"]["source"], "r+b") as disk:
                fcntl.lockf(disk, fcntl.LOCK_EX)
                before = self.listed(), stored_files(self.state)
                assert not ask(change.request)["ok"]
            assert (self.listed(), stored_files(self.state)) == before

    def step_pair(self):
        pair = [self.some_change(), self.some(self.CHANGES[:-1])]
        print("together", *pair, sep="\n  ")
        with self.file_of(pair[0]):
            replies = [reply_on(client) for client in [send(**each.request) for each in pair]]
            print("  ", [reply.get("error", "done") for reply in replies])
            effects = [each.effect for each, reply in zip(pair, replies) if reply["ok"]]
            self.settle(*(self.wanted.after(*order) for order in permutations(effects)))

    def step_restart(self):
        self.restart(self.pick([signal.SIGTERM, signal.SIGKILL]))

    def start_badly(self):
        """A start that meets a fault may fail or serve less, but must not mislead the next."""
        with fault(self.state, self.pick(["once", "full", "dead", "kill"]), self.some_write()):
            try:
                self.start()
            except AssertionError as failure:
                assert "Sanitizer" not in str(failure)
                return
        self.stop(signal.SIGKILL)

    def step_edit_while_stopped(self):
        if not self.has_config:
            return
        file, former = self.edited(), self.own_text
        slip = self.chance(0.3) and self.some(self.FILE_SLIPS)
        if not slip and not ask({"command": "apply", "path": "/edited.yaml",
                                 "text": json.dumps(file)}, dry_run=True)["ok"]:
            return  # A start would let the volume that is at fault wait.
        self.stop(signal.SIGTERM)
        self.write_own((slip.text or slip.request["text"]) if slip else json.dumps(file) + "\n")
        print("edited while stopped", self.own_text)
        if self.chance(0.3):
            self.start_badly()
        self.start()
        if problem := self.server.banner["config_problem"]:
            print("  ", problem)
            self.check(self.wanted)
            self.write_own(former)
            return
        assert not slip, "a slip has been accepted"
        new = self.wanted.after(lambda wanted: wanted.load(file, self.own_text))
        self.check(self.wanted if self.own_text == self.wanted.own_text else new)

    def step_disk_absent(self):
        volume = self.pick(self.wanted.volumes.values())
        if not volume:
            return
        print("absent", volume)
        self.stop(signal.SIGTERM)
        os.rename(volume["source"], "away")
        self.start()
        self.check(self.wanted)
        self.attempt(self.some(["add", "edit", "rename"]))
        assert not os.path.exists(volume["source"])
        os.rename("away", volume["source"])
        await_true(lambda: all(each["state"] == "serving" for each in self.listed().values()))
        self.check(self.wanted)

    def step_state_lost(self):
        """Only the writable files that the server starts with can tell it their numbers."""
        if not self.has_config:
            return
        print("state lost")
        self.stop(signal.SIGTERM)
        shutil.rmtree(self.state)
        volumes = [volume for volume in self.wanted.volumes.values()
                   if volume["name"] not in self.wanted.added and not volume.get("read-only")]
        file = {**self.wanted.file, "volumes": self.random.sample(volumes, len(volumes))}
        groups = {(disk_of(volume), each, volume.get(each.group))
                  for volume in volumes for each in (ISCSI, NVME)}
        self.place_of = {key: place for key, place in self.place_of.items() if key in groups}
        self.disk_at = {place: key[0] for key, place in self.place_of.items()}
        self.write_own(json.dumps(file))
        self.start()
        self.check(Wanted(file, self.own_text))

    def step(self):
        self.pick([*[self.step_change] * 12, *[self.step_slip] * 4, *[self.step_pair] * 3,
                   self.step_locked_file, self.step_restart, self.step_edit_while_stopped,
                   self.step_edit_while_stopped, self.step_disk_absent, self.step_state_lost])()


@contextmanager
def scene_of(seed):
    print("seed", seed)
    scene = Scene(seed)
    try:
        scene.begin()
        yield scene
        scene.restart(signal.SIGKILL)
        scene.stop(signal.SIGTERM)
    finally:
        if scene.server and not scene.server.stopped:
            scene.server.stop(signal.SIGKILL)
            print(*(line for line in scene.server.log.splitlines() if "refused" not in line),
                  sep="\n")


@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1))
def test_soak_of_changes_slips_and_restarts(seed):
    with scene_of(seed) as scene:
        for _ in range(STEPS):
            scene.step()
