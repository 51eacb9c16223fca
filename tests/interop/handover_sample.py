"""Records a hand-over, and plays the old server's part of a recorded one to today's program.

A sample has the two messages of the old server, what their descriptors were open on, the files of
that moment, and what hosts and the new server said to each other afterwards.
"""
import base64
import fcntl
import os
import socket
import stat
import subprocess
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

from harness import FERRY, PATIENCE_S
from upgrades import Upgrade, frame, receive

# The messages hold paths by offset and length, so every run's folder has a name this long.
FOLDER = "/var/tmp/ferry-XXXXXXXX"


def pack(data):
    data = data.replace(os.getcwdb(), FOLDER.encode())
    return base64.b64encode(zlib.compress(data)).decode()


def unpack(text):
    return zlib.decompress(base64.b64decode(text)).replace(FOLDER.encode(), os.getcwdb())


def describe_socket(end):
    listens = end.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    if end.family == socket.AF_UNIX:
        return ["door", Path(end.getsockname()).name] if listens else ["pair", int(end.type)]
    port = end.getsockname()[1]
    return ["listener", port] if listens else ["connection", port, end.getpeername()[1]]


def describe(fd):
    link, about = Path(f"/proc/self/fd/{fd}"), os.fstat(fd)
    if stat.S_ISSOCK(about.st_mode):
        with socket.socket(fileno=os.dup(fd)) as end:
            return describe_socket(end)
    if stat.S_ISFIFO(about.st_mode):
        return ["pipe"]
    if "eventfd" in os.readlink(link):
        return ["eventfd"]
    if not about.st_nlink:
        return ["memory", pack(link.read_bytes())]
    return ["file", os.path.relpath(os.readlink(link)),
            fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE]


class Tap:
    """Stands for a host's socket, and notes what passes. What has come already is left out."""

    def __init__(self, real, talk):
        self.real, self.talk, self.early = real, talk, b""
        self.port = real.getsockname()[1]
        real.setblocking(False)
        with suppress(BlockingIOError):
            self.early = real.recv(1 << 20)
        real.settimeout(PATIENCE_S)

    def note(self, speaker, data):
        if not self.talk or self.talk[-1][:2] != [self.port, speaker]:
            self.talk.append([self.port, speaker, b""])
        self.talk[-1][2] += data
        return data

    def sendall(self, data):
        self.real.sendall(self.note("host", data))

    def recv(self, length):
        data, self.early = self.early[:length], self.early[length:]
        return data or self.note("server", self.real.recv(length))


def record(server, arguments, queues, go_on):
    """Upgrades the server, and calls `go_on`, which uses the hosts' `queues`."""
    upgrade, talk = Upgrade(server, "offer"), []
    messages = [(upgrade.document, upgrade.data, [os.dup(fd) for fd in upgrade.fds])]
    for _ in range(2):
        upgrade.deliver()
        upgrade.take()
    messages.append((upgrade.document, upgrade.data, [os.dup(fd) for fd in upgrade.fds]))
    upgrade.document["reply"]["program"] = "/usr/bin/ferry"
    sample = {
        "arguments": arguments,
        "files": {str(path): pack(path.read_bytes()) if path.is_file() else None
                  for path in sorted([*Path().glob("*.img*"), *Path("state").rglob("*")])
                  if not path.is_socket()},
        "messages": [{"document": document, "bytes": pack(data),
                      "descriptors": [describe(fd) for fd in fds]}
                     for document, data, fds in messages]}
    for fd in (fd for _, _, fds in messages for fd in fds):
        os.close(fd)
    for queue in queues:
        queue.socket = Tap(queue.socket, talk)
    upgrade.relay_from("state")
    upgrade.succeed()
    go_on()
    return {**sample, "talk": [[port, speaker, pack(data)] for port, speaker, data in talk]}


class Predecessor(ExitStack):
    """The old server of a sample, and its hosts. It has started the new server."""

    def __init__(self, sample):
        super().__init__()
        self.sample, self.listeners, self.hosts, self.pairs = sample, {}, {}, {}
        for name, content in sample["files"].items():
            if content is None:
                os.makedirs(name, 0o700, exist_ok=True)
            else:
                Path(name).write_bytes(unpack(content))
        self.socket, far = socket.socketpair()
        with far, open("log", "w") as log:
            self.process = subprocess.Popen(
                [FERRY, "serve", f"--upgrade-fd={far.fileno()}", *sample["arguments"]],
                pass_fds=[far.fileno()], stdout=log, stderr=log)
        self.callback(self.process.wait)
        self.callback(self.process.kill)
        self.enter_context(self.socket)

    def open_listener(self, port):
        self.listeners[port] = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        return os.dup(self.listeners[port].fileno())

    def open_connection(self, port, peer):
        """The new server leaves its listeners alone while it is on standby."""
        listener = self.listeners[port]
        self.hosts[peer] = self.enter_context(
            socket.create_connection(listener.getsockname(), PATIENCE_S))
        return listener.accept()[0].detach()

    def open_door(self, name):
        Path("state/ferry", name).unlink(missing_ok=True)
        return socket.create_server(f"state/ferry/{name}", family=socket.AF_UNIX).detach()

    def open_pair(self, kind):
        near, far = socket.socketpair(type=kind)
        self.pairs[kind] = self.enter_context(near)
        return far.detach()

    def open_pipe(self):
        reader, writer = os.pipe()
        self.callback(os.close, writer)
        return reader

    def open_eventfd(self):
        return os.eventfd(1, os.EFD_NONBLOCK)

    def open_memory(self, content):
        fd = os.memfd_create("sample")
        os.pwrite(fd, unpack(content), 0)
        return fd

    def open_file(self, path, flags):
        return os.open(path, flags)

    def localize(self, node, fds):
        """Gives the document this run's ports and inodes."""
        if isinstance(node, list):
            return [self.localize(each, fds) for each in node]
        if isinstance(node, str):
            return node.replace(FOLDER, os.getcwd())
        if not isinstance(node, dict):
            return node
        node = {key: self.localize(value, fds) for key, value in node.items()}
        ports = {old: listener.getsockname()[1] for old, listener in self.listeners.items()}
        if "port" in node:
            node["port"] = ports.get(node["port"], node["port"])
        if "ports" in node:
            node["ports"] = {key: ports.get(old, old) for key, old in node["ports"].items()}
        if "device_number" in node:
            about = os.fstat(fds[node["fd"]])
            node.update(inode=about.st_ino,
                        device_number=[os.major(about.st_dev), os.minor(about.st_dev)])
        return node

    def ask(self, message, change):
        fds = [getattr(self, f"open_{kind}")(*rest) for kind, *rest in message["descriptors"]]
        for fd in fds:
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                os.set_blocking(fd, False)
        document = self.localize(message["document"], fds)
        change(document)
        self.socket.sendall(frame(document, unpack(message["bytes"]), fds))
        socket.send_fds(self.socket, [b"\0"], fds)
        for fd in fds:
            os.close(fd)
        assert self.socket.recv(1, socket.MSG_PEEK), Path("log").read_text()
        return receive(self.socket)[0]

    def hand_over(self, change=lambda document: None):
        """Returns the new server's last answer."""
        answer = self.ask(self.sample["messages"][0], change)
        if answer["step"] == "ready":
            answer = self.ask(self.sample["messages"][1], change)
        self.socket.close()
        return answer

    def talk(self, listens=True):
        """Hosts say what they said then, and have to hear the same."""
        for peer, speaker, text in self.sample["talk"]:
            data, heard = unpack(text), b""
            if speaker == "host":
                self.hosts[peer].sendall(data)
            elif listens:
                while more := self.hosts[peer].recv(len(data) - len(heard)):
                    heard += more
                    if len(heard) == len(data):
                        break
                assert heard == data

    def stop(self):
        """As the keeper asks for it. Returns the exit status."""
        self.pairs[socket.SOCK_SEQPACKET].send(b"stop")
        return self.process.wait(PATIENCE_S)
