"""A caller of the API, which holds every answer to the server's own OpenAPI document."""
import http.client
import json
import os
import re
import ssl
from collections import namedtuple
from pathlib import Path

import jsonschema

from harness import PATIENCE_S, ROOT, run
from test_config import write

TOKEN, READER = "a-token-that-may-write", "a-token-that-only-reads"
DOCUMENT = json.loads((ROOT / "src/server/api/openapi.json").read_text())
RESOLVER = jsonschema.RefResolver.from_schema(DOCUMENT)

Answer = namedtuple("Answer", "status body headers")


def make_certificate(name="api"):
    run("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes",
        "-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", f"/CN={name}", "-days", 2,
        "-addext", "subjectAltName=IP:127.0.0.1")
    return {"cert-file": f"{name}.crt", "key-file": f"{name}.key"}


def configure(*volumes, api=None, pools=({"name": "tank", "path": "tank"},), **top):
    for pool in pools:
        if ":" not in pool["path"]:
            os.makedirs(pool["path"], exist_ok=True)
    if not Path("tokens").exists():
        Path("tokens").write_text(f"{TOKEN} name=builder\n{READER} read-only\n")
    return write(*volumes, pools=list(pools), **top,
                 api={"listen": "127.0.0.1:0", "token-file": "tokens", **(api or {})})


def validate(schema, value):
    jsonschema.Draft202012Validator(schema, resolver=RESOLVER).validate(value)


def operation_of(method, target):
    path = target.partition("?")[0].rstrip("/")
    for template, item in DOCUMENT["paths"].items():
        pattern = re.sub(r"{\w+}", "[^/]+", template.replace("{host}", ".+"))
        if re.fullmatch(pattern, path):
            return item.get(method.lower())


def check(method, target, sent, status, body):
    operation = operation_of(method, target)
    if status >= 400:
        validate({"$ref": "#/components/schemas/Error"}, body)
        assert operation or status in (401, 404, 405, 413, 429)
        return
    response = operation["responses"][str(status)]
    if "content" in response:
        validate(response["content"]["application/json"]["schema"], body)
    else:
        assert body is None
    if isinstance(sent, dict):
        validate(operation["requestBody"]["content"]["application/json"]["schema"], sent)


class Caller:
    """It has one connection, which it opens again if the server has closed it."""

    def __init__(self, server, token=TOKEN, authority=None, checks=True, **options):
        self.token, self.checks = token, checks
        if authority:
            options["context"] = ssl.create_default_context(cafile=authority)
        kind = http.client.HTTPSConnection if authority else http.client.HTTPConnection
        self.connection = kind("127.0.0.1", server.banner["api_port"], timeout=PATIENCE_S,
                               **options)

    def call(self, method, path, body=None):
        target = path if path.startswith("/") else f"/v1/{path}"
        self.connection.request(method, target,
                                json.dumps(body) if isinstance(body, dict) else body,
                                {"Authorization": f"Bearer {self.token}"} if self.token else {})
        response = self.connection.getresponse()
        text = response.read()
        answer = Answer(response.status, json.loads(text) if text else None, response.headers)
        if self.checks:
            check(method, target, body, answer.status, answer.body)
        return answer

    def expect(self, status, method, path, body=None):
        answer = self.call(method, path, body)
        assert answer.status == status, answer.body
        return answer.body

    def get(self, path):
        return self.expect(200, "GET", path)

    def refusal(self, method, path, body=None):
        answer = self.call(method, path, body)
        return answer.status, (answer.body or {}).get("code")

    def create(self, name, size="1M", pool="tank", **more):
        sized = {} if "cloned_from" in more else {"size": size}
        return self.expect(201, "PUT", f"volumes/{name}", {"pool": pool, **sized, **more})

    def names(self, query=""):
        return [volume["name"] for volume in self.get(f"volumes{query}")["volumes"]]


def start(serve, *volumes, faults=None, **settings):
    server = serve("--config", configure(*volumes, **settings), nqn=None, faults=faults)
    return server, Caller(server)


def leftovers(*kept):
    """What the pool and the state directory have of any volume but these."""
    files = {Path(volume["source"]).name for volume in kept}
    marks = {text for volume in kept for text in (volume["uuid"], f"{volume['name']}.json")}
    state = Path("state/ferry")
    stray = [path for path in Path("tank").iterdir()
             if path.name.removesuffix(".tags") not in files]
    for folder in "exports", "unfinished", "snapshots", "volumes":
        for path in (state / folder).glob("*"):
            inside = [Path(os.readlink(path))] if path.is_symlink() else [path, *path.glob("*")]
            if not {part for each in inside for part in (each.name, each.stem)} & marks:
                stray.append(path)
    return stray
