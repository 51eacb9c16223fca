"""What an administrator has asked of a server, and random changes and slips to ask for next.

It knows only the manual. It does not foresee whether a change is accepted, except that a slip is
not, nor which number a disk gets.
"""
import json
import os
from collections import namedtuple
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

from harness import MIB

NAMES = [f"vol{letter}" for letter in "abcdefghij"]
HOSTS = ["one", "two"]
# A port that the kernel finds free on one of these is free on all, since no other test has them.
ADDRESSES = [f"127.{os.getpid() // 250 % 250 + 1}.{os.getpid() % 250}.{number}"
             for number in range(1, 5)]
SECRET = "a-secret-of-16-b"
VOLUMES_MAX = 6

Protocol = namedtuple("Protocol", "name group number")
ISCSI, NVME = Protocol("iqn", "target", "lun"), Protocol("nqn", "subsystem", "nsid")

# `effect` alters a Wanted. `text` goes to the server's own file first, unless it is None.
Change = namedtuple("Change", "request effect text", defaults=[None, None])


def named(protocol, word):
    return f"{protocol.name}.2026-01.test:{word}"


def disk_of(volume):
    return Path(volume["source"]).stem


@dataclass
class Wanted:
    file: dict
    own_text: str = ""  # What the file of --config held when `file` was accepted.
    added: dict = field(default_factory=dict)
    removed: set = field(default_factory=set)
    paths: dict = field(default_factory=dict)  # By disk and address.
    sizes: dict = field(default_factory=dict)  # The least that each disk has.

    @property
    def volumes(self):
        return {**{volume["name"]: volume for volume in self.file["volumes"]
                   if volume["name"] not in self.removed}, **self.added}

    def after(self, *effects):
        wanted = deepcopy(self)
        for effect in effects:
            effect(wanted)
            disks = {disk_of(volume) for volume in wanted.volumes.values()}
            wanted.paths = {key: state for key, state in wanted.paths.items() if key[0] in disks}
        return wanted

    def load(self, file, own_text):
        self.file, self.own_text, self.removed = deepcopy(file), own_text, set()
        for volume in file["volumes"]:
            self.added.pop(volume["name"], None)
            self.grow(volume, volume.get("size", 0))

    def grow(self, volume, size):
        self.sizes[disk_of(volume)] = max(size, self.sizes.get(disk_of(volume), 0))

    def guards(self, volume, protocol):
        """What may have a list or a secret for this way to the volume, the nearest first."""
        if protocol and protocol.group in volume:
            return [*(group for group in self.file[f"{protocol.group}s"]
                      if group[protocol.name] == volume[protocol.group]), self.file]
        return [volume, self.file]

    def is_for_iscsi(self, volume):
        """If it is not, the server's CHAP secret is not one that is set for this disk."""
        confined = "subsystem" in volume and "allow" in self.guards(volume, NVME)[0]
        return "target" in volume or (not confined or "allow" in volume) and any(
            each["host"].startswith("iqn") for each in volume.get("visible-to", [{"host": "iqn"}]))

    def rights(self, disk, protocol, host, has_secret):
        """The most that the host may do: "", "r" or "rw". RNBD has no protocol and no host."""
        volume = next((each for each in self.volumes.values() if disk_of(each) == disk), None)
        if not volume:
            return ""
        name = protocol and named(protocol, host)
        allow = next((each["allow"] for each in self.guards(volume, protocol) if "allow" in each),
                     ["any"])
        seen = {each["host"]: each for each in volume.get("visible-to", [{"host": name}])}
        guarded = "chap-user" in volume or self.is_for_iscsi(volume) and any(
            "chap-user" in each for each in self.guards(volume, ISCSI))
        if not {name, "any"} & set(allow) or name not in seen or guarded and not has_secret:
            return ""
        return "r" if volume.get("read-only") or seen[name].get("read-only") else "rw"


class Administrator:
    """Each of CHANGES and SLIPS is a method that returns a Change, or None if it has no object."""

    CHANGES = ["add", "remove", "delete", "set", "rename", "resize", "path", "edit"]
    FILE_SLIPS = ["bad_yaml", "cut_file", "misspelt_target", "duplicate_name", "taken_lun"]
    SLIPS = [*FILE_SLIPS, "misspelt_source", "duplicate_source", "misspelt_name", "taken_name",
             "added_on_taken_lun", "added_twice"]

    def __init__(self, random, folder, has_config):
        self.random, self.folder, self.has_config = random, folder, has_config
        self.disks = folder / "disks"
        self.disks.mkdir()
        self.disk_count = 0
        (folder / "secret").write_text(SECRET)
        (folder / "secret").chmod(0o600)
        self.chap = {"chap-user": "user", "chap-secret-file": str(folder / "secret")}
        self.own_text = ""
        self.wanted = Wanted({"listen": ADDRESSES[:2], "volumes": [], **{
            f"{protocol.group}s": [{protocol.name: named(protocol, word)} for word in "xy"]
            for protocol in (ISCSI, NVME)}})

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, things):
        things = list(things)
        return self.random.choice(things) if things else None

    def in_use(self, file):
        return [*file["volumes"], *self.wanted.file["volumes"], *self.wanted.added.values()]

    def free_name(self, file):
        """That of a volume which a request has removed counts as free, outside the file."""
        taken = [*self.wanted.added, *(volume["name"] for volume in file["volumes"])]
        if file is self.wanted.file:
            taken = self.wanted.volumes
        return self.pick(name for name in NAMES if name not in taken) or f"v{self.disk_count}"

    def new_volume(self, file):
        """Its disk has been served before, or is new, or is left for the server to create."""
        used = {volume["source"] for volume in self.in_use(file)}
        path = self.pick(path for path in sorted(self.disks.glob("*.img")) if str(path) not in used)
        volume = {"name": self.free_name(file)}
        if not path or self.chance(0.5):
            self.disk_count += 1
            path = self.disks / f"{self.disk_count}.img"
            if self.chance(0.3):
                volume["size"] = MIB
            else:
                with path.open("wb") as disk:
                    disk.write(path.stem.encode().ljust(512))
                    disk.truncate(MIB)
        volume["source"] = str(path)
        self.regroup(volume)
        return volume

    def regroup(self, volume):
        for protocol in ISCSI, NVME:
            volume.pop(protocol.group, None)
            volume.pop(protocol.number, None)
            if self.chance(0.7):
                volume[protocol.group] = named(protocol, self.pick("xxy"))
                if self.chance(0.1):
                    volume[protocol.number] = 100 + int(disk_of(volume))

    def allow_list(self):
        names = [named(protocol, host) for protocol in (ISCSI, NVME) for host in HOSTS]
        return self.pick([None, ["any"], *(self.random.sample(names, count) for count in (2, 3))])

    def access(self):
        allow = self.allow_list()
        return {"allow": allow, **(self.chap if allow and self.chance(0.4)
                                   else dict.fromkeys(self.chap))}

    def settings(self, volume):
        """None takes a key away."""
        hosts = [{"host": named(protocol, host), "read-only": self.chance(0.3)}
                 for protocol in (ISCSI, NVME) for host in HOSTS if self.chance(0.7)]
        if hosts and hosts[0]["host"].startswith("iqn") and self.chance(0.3):
            hosts[0]["lun"] = 180 + int(disk_of(volume))
        return self.pick([self.access(), {"visible-to": hosts if self.chance(0.7) else None},
                          {"read-only": not volume.get("read-only")}])

    @staticmethod
    def update(entry, settings):
        entry.update(settings)
        for key in [key for key, value in entry.items() if value is None]:
            del entry[key]

    def edit_once(self, file):
        volumes = file["volumes"]
        volume, other = self.pick(volumes), self.pick(volumes)
        kind = self.pick(["add", "add", "drop", "rename", "swap", "reorder", "regroup", "grow",
                          "protect", "set", "set", "guard", "listen"]) if volumes else "add"
        if kind == "add" and len(self.wanted.volumes) < VOLUMES_MAX:
            volumes.insert(self.random.randint(0, len(volumes)), self.new_volume(file))
        elif kind == "drop":
            volumes.remove(volume)
        elif kind == "rename":
            volume["name"] = self.free_name(file)
        elif kind == "swap":
            volume["name"], other["name"] = other["name"], volume["name"]
        elif kind == "reorder":
            self.random.shuffle(volumes)
        elif kind == "regroup":
            self.regroup(volume)
        elif kind == "grow":
            volume["size"] = self.larger(volume)
        elif kind == "protect" and Path(volume["source"]).exists():
            volume["protection"] = 1
        elif kind == "set":
            self.update(volume, self.settings(volume))
        elif kind == "guard":
            guard = self.pick([file, *file["targets"], *file["subsystems"]])
            self.update(guard, {"allow": self.allow_list()} if "nqn" in guard else self.access())
        elif kind == "listen":
            file["listen"] = [ADDRESSES[0], *self.random.sample(ADDRESSES[1:], self.pick(range(3)))]
            self.random.shuffle(file["listen"])

    def larger(self, volume):
        path = Path(volume["source"])
        return MIB + (path.stat().st_size if path.exists() else 0)

    def edited(self):
        file = deepcopy(self.wanted.file)
        for _ in range(self.random.randint(1, 3)):
            self.edit_once(file)
        return file

    def whole(self, text, file=None):
        reloads = self.has_config and self.chance(0.6)
        own_text = text if reloads else self.own_text
        effect = file and (lambda wanted: wanted.load(file, own_text))
        if reloads:
            return Change({"command": "reload"}, effect, text)
        return Change({"command": "apply", "path": str(self.folder / "other.yaml"), "text": text},
                      effect)

    def edit(self):
        if not self.has_config and self.chance(0.1):
            return Change({"command": "reload"}, lambda wanted: wanted.load(wanted.file, ""))
        file = self.edited()
        return self.whole(json.dumps(file), file)

    def guard(self):
        """A new list for something that is being served, and nothing else."""
        file = deepcopy(self.wanted.file)
        volume = self.pick(file["volumes"])
        if volume:
            guard = self.wanted.guards(volume, self.pick([ISCSI, NVME]))[0]
            guard = next((each for each in file["targets"] + file["subsystems"] if each == guard),
                         volume)
            self.update(guard, {"allow": self.allow_list()} if "nqn" in guard else self.access())
        return self.whole(json.dumps(file), file)

    def add(self):
        if len(self.wanted.volumes) >= VOLUMES_MAX:
            return None
        volume = self.new_volume(self.wanted.file)
        if self.chance(0.3):
            self.update(volume, self.access())
        return Change({"command": "add", "volume": volume},
                      lambda wanted: wanted.added.update({volume["name"]: dict(volume)}))

    def remove(self, among=None, **more):
        name = self.pick(self.wanted.volumes if among is None else among)

        def effect(wanted):
            if not wanted.added.pop(name, None) and name in wanted.volumes:
                wanted.removed.add(name)

        return name and Change({"command": "remove", "name": name, **more}, effect)

    def delete(self):
        return self.remove(self.wanted.added, delete=True)

    def set(self):
        name = self.pick(self.wanted.added)
        settings = name and self.settings(self.wanted.added[name])
        return name and Change({"command": "set", "name": name, "settings": settings},
                               lambda wanted: self.update(wanted.added.get(name, {}), settings))

    def rename(self):
        name, new = self.pick(self.wanted.added), self.free_name(self.wanted.file)

        def effect(wanted):
            if name in wanted.added:
                wanted.added[new] = {**wanted.added.pop(name), "name": new}

        return name and Change({"command": "rename", "name": name, "new_name": new}, effect)

    def resize(self):
        name = self.pick(self.wanted.volumes)
        size = name and self.larger(self.wanted.volumes[name])

        def effect(wanted):
            if name in wanted.volumes:
                wanted.grow(wanted.volumes[name], size)

        return name and Change({"command": "resize", "name": name, "size_bytes": size}, effect)

    def path(self):
        """Hosts read through the first address, so that stays usable."""
        name, address = self.pick(self.wanted.volumes), self.pick(self.wanted.file["listen"])
        state = self.pick(["optimized", "non-optimized" if address == ADDRESSES[0] else "standby"])

        def effect(wanted):
            if name in wanted.volumes:
                wanted.paths[disk_of(wanted.volumes[name]), address] = state

        return name and Change({"command": "path", "name": name, "listener": address,
                                "state": state}, effect)

    def bad_yaml(self):
        return self.whole(json.dumps(self.edited())[:-1])

    def cut_file(self):
        return self.whole(f"listen: {self.wanted.file['listen']}\nvolumes:\n")

    def spoilt(self, spoil):
        """An edit that is good but for what `spoil` does to its last volume, given the first."""
        file = self.edited()
        if len(file["volumes"]) < 2:
            return None
        spoil(file["volumes"][-1], file["volumes"][0])
        return self.whole(json.dumps(file))

    def misspelt_target(self):
        return self.spoilt(lambda last, _: last.update(target=named(ISCSI, "z")))

    def duplicate_name(self):
        return self.spoilt(lambda last, first: last.update(name=first["name"]))

    def duplicate_source(self):
        return self.spoilt(lambda last, first: last.update({"source": first["source"],
                                                            "read-only": False}))

    def taken_lun(self):
        return self.spoilt(lambda *both: [volume.update(target=named(ISCSI, "x"), lun=99,
                                                        **{"visible-to": [named(ISCSI, "one")]})
                                          for volume in both])

    def misspelt_source(self):
        file = deepcopy(self.wanted.file)
        volume = self.pick(each for each in file["volumes"]
                           if each["name"] not in self.wanted.removed)
        if not volume:
            return None
        volume.update(source=volume["source"] + "g", size=MIB)
        return self.whole(json.dumps(file))

    def misspelt_name(self):
        change = self.pick([self.set, self.rename, self.resize, self.path])()
        return change and Change({**change.request, "name": change.request["name"] + "x"})

    def taken_name(self):
        change, name = self.pick([self.add, self.rename])(), self.pick(self.wanted.volumes)
        if not change or name in (None, change.request.get("name")):
            return None
        if "volume" in change.request:
            return Change({"command": "add", "volume": {**change.request["volume"], "name": name}})
        return Change({**change.request, "new_name": name})

    def added_beside(self, others, *keys):
        change, other = self.add(), self.pick(others)
        return change and other and Change({"command": "add", "volume": {
            **change.request["volume"], **{key: other[key] for key in keys}}})

    def added_on_taken_lun(self):
        return self.added_beside((each for each in self.wanted.volumes.values()
                                  if "lun" in each and "visible-to" not in each), "target", "lun")

    def added_twice(self):
        return self.added_beside(self.wanted.volumes.values(), "source")
