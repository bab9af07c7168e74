"""A small stand-in for the Hugging Face Hub on loopback, for the real client to talk to."""

import base64
import hashlib
import json
import re
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

TOKEN = "hf_" + "secret" * 5


class Hub(ThreadingHTTPServer):
    request_queue_size = 64  # A connection that finds the queue full waits for a second.

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.commits, self.blobs = {}, {}, [], {}
        self.access = {"role": "write"}
        self.faults = []
        """Pairs of a part of a path, and what its next request gets: a status, "stall", "cut" or "cut after"."""
        self.outages = {}
        """A part of a path, and the status that every request for it gets."""
        self.ahead = {}
        """As a mirror: the names that a repository lists, for a commit of which it has no files yet."""
        self.has_xet = False
        """Weights are then in Xet's storage, under /xet/, which only ever gives its outage."""
        self.requests = []

    def head(self, ahead=0):
        return f"{len(self.commits) + ahead:040x}"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _serve(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(path)
        if status := next((status for part, status in hub.outages.items() if part in path), None):
            # An answer to HEAD has no body, so the Hub also gives its reason in a header.
            return self._send(status, {"error": "Out of order"}, {"X-Error-Message": "Out of order"})
        fault = next((fault for fault in hub.faults if fault[0] in path), None)
        if fault:
            hub.faults.remove(fault)
            if isinstance(fault[1], int):
                return self._send(fault[1], {"error": "Out of order"})
            if fault[1] == "stall":
                self.rfile.read(1)  # Until the client gives up.
            if fault[1] in ("cut", "stall"):
                return None
        is_open = self.command == "PUT" or "/resolve/" in path or "validate-yaml" in path or "/datasets/" in path
        if not is_open and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._send(401, {"error": "Invalid credentials in Authorization header"})
        answer = self._answer(hub, path, body)
        return None if fault else self._send(*answer)

    do_GET = do_HEAD = do_POST = do_PUT = _serve

    def _answer(self, hub, path, body):
        if path == "/api/whoami-v2":
            orgs = [{"name": "team", "roleInOrg": "write"}, {"name": "watched", "roleInOrg": "read"}]
            return 200, {"name": "tester", "orgs": orgs, "auth": {"accessToken": hub.access}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            hub.files[repo], hub.private[repo] = {}, request.get("private", request.get("visibility") == "private")
            return 200, {"url": f"{hub.url}/{repo}"}
        if re.search(r"/xet-\w+-token/", path):
            access = {"casUrl": f"{hub.url}/xet", "accessToken": "xet", "exp": 2**32}
            names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
            return 200, access, dict(zip(names, access.values(), strict=True))
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            for item in objects:
                if item["oid"] not in hub.blobs:
                    item["actions"] = {"upload": {"href": f"{hub.url}/blobs/{item['oid']}"}}
            return 200, {"objects": objects}
        if path.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if found := re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", path):
            return self._file(hub, *found.groups())
        repo, action = re.match(r"/api/(?:models/|(?=datasets/))((?:datasets/)?[^/]+/[^/]+)/?(\w*)", path).groups()
        if repo not in hub.files:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        if repo in hub.ahead:
            return self._mirrored_listing(hub, repo, path)
        return self._in_repository(hub, repo, action, body)

    def _file(self, hub, repo, revision, name):
        content = hub.files.get(repo, {}).get(name)
        if repo in hub.ahead and (content is None or revision == hub.head(1)):
            return 404, {}  # A mirror does not say why.
        if content is None:
            return 404, {}, {"X-Error-Code": "EntryNotFound"}
        headers = {"X-Repo-Commit": hub.head(), "ETag": _object_id(name, content)}
        if hub.has_xet and name.endswith(".safetensors"):
            route = f"{hub.url}/api/models/{repo}/xet-read-token/{revision}"
            headers |= {"X-Xet-Hash": headers["ETag"], "X-Xet-Refresh-Route": route}
        return 200, content, headers

    def _mirrored_listing(self, hub, repo, path):
        if path.endswith(hub.head()):
            return 404, {}
        if "/tree/" in path:
            return 200, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.ahead[repo]]
        return 200, {"id": repo, "sha": hub.head(1), "siblings": [{"rfilename": name} for name in hub.ahead[repo]]}

    def _in_repository(self, hub, repo, action, body):
        files = hub.files[repo]
        if action == "tree":
            return 200, [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
        if action == "preupload":
            names = [file["path"] for file in json.loads(body)["files"]]
            known = {name: _object_id(name, content) for name, content in files.items()}
            modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
            return 200, {
                "files": [
                    {"path": n, "uploadMode": modes[n], "shouldIgnore": False, "oid": known.get(n)} for n in names
                ]
            }
        if action == "commit":
            for line in map(json.loads, body.splitlines()):
                kind, value = line["key"], line["value"]
                if kind == "deletedFile":
                    del files[value["path"]]
                elif kind != "header":
                    files[value["path"]] = (
                        hub.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                    )
            hub.commits.append(repo)
            return 200, {"commitOid": hub.head(), "commitUrl": f"{hub.url}/{repo}/commit/{hub.head()}"}
        return 200, {
            "id": repo,
            "sha": hub.head(),
            "private": hub.private.get(repo),
            "siblings": [{"rfilename": name} for name in files],
        }

    def _send(self, status, content, headers=()):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {
            "Content-Length": len(content),
            "Content-Type": "application/json",
            **dict(headers),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


def _object_id(name, content):
    if name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@contextmanager
def running_hub(monkeypatch):
    with Hub() as hub, tempfile.TemporaryDirectory() as home:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        hub.env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": home, "HF_HUB_DISABLE_XET": "1"}
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": home}
        for name, value in (settings | {"HF_TOKEN_PATH": f"{home}/token", "HF_HUB_DISABLE_XET": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        try:
            yield hub
        finally:
            hub.shutdown()
