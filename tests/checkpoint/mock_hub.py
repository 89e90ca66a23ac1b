"""A Hub on the loopback interface, with a second origin that stands for its download network."""

import hashlib
import json
import threading
from collections import defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

REPOSITORY = "owner/model"
PAGE_ENTRIES = 4


def is_large(path):
    return path.endswith((".safetensors", ".bin", ".gguf"))


def git_sha1(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def etag(path, data):
    return hashlib.sha256(data).hexdigest() if is_large(path) else git_sha1(data)


@dataclass
class Request:
    at_hub: bool
    path: str
    authorization: str | None
    range: str | None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, sent=None):
        """`sent` cuts the connection after that many bytes of the body."""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:sent])
        self.close_connection = sent is not None

    def do_GET(self):
        self.server.hub.answer(self)

    def do_HEAD(self):
        self.server.hub.answer(self)


class Server(ThreadingHTTPServer):
    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub = hub
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class MockHub:
    def __init__(self):
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.gate_token = None
        self.stale_token = None
        self.edit_listing = lambda entries: entries
        # By path, or "api": handlers, each of which answers one request in place of the usual answer.
        self.faults = defaultdict(list)
        self.front, self.storage = Server(self), Server(self)
        self.url = self.front.url

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def push(self, files, ref="main"):
        commit = git_sha1(repr(sorted(files.items())).encode())
        self.commits[commit] = files
        self.refs[ref] = commit
        return commit

    def downloads(self):
        return [request for request in self.requests if not request.at_hub]

    def answer(self, handler):
        url = urlsplit(handler.path)
        at_hub = handler.server is self.front
        self.requests.append(Request(at_hub, url.path, handler.headers["Authorization"], handler.headers["Range"]))
        parts = [unquote(part) for part in url.path.strip("/").split("/")]
        if not at_hub:
            return self.send_file(handler, parts[0], "/".join(parts[1:]))
        if handler.headers["Authorization"] == f"Bearer {self.stale_token}":
            return handler.reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        if "old-name" in parts:
            return handler.reply(307, headers={"Location": handler.path.replace("old-name", "model")})
        if parts[0] == "api":
            if self.faults["api"]:
                return self.faults["api"].pop(0)(handler)
            parts = parts[2:]
        if "/".join(parts[:2]) != REPOSITORY:
            return handler.reply(401, headers={"X-Error-Message": "Invalid username or password."})
        action, revision, *rest = parts[2:] or ["revision", "main"]
        commit = self.refs.get(revision, revision)
        if commit not in self.commits:
            return handler.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            return handler.reply(200, json.dumps({"id": REPOSITORY, "sha": commit}).encode())
        if action == "tree":
            return self.send_listing(handler, commit, url)
        return self.resolve(handler, commit, "/".join(rest))

    def send_listing(self, handler, commit, url):
        entries = [{"type": "directory", "oid": "0" * 40, "size": 0, "path": "onnx"}]
        for path, data in self.commits[commit].items():
            entries.append({"type": "file", "oid": git_sha1(data), "size": len(data), "path": path})
            if is_large(path):
                entries[-1]["lfs"] = {"oid": etag(path, data), "size": len(data), "pointerSize": 130}
        first = int(url.query.partition("cursor=")[2] or 0)
        last = first + PAGE_ENTRIES
        link = {"Link": f'<{self.url}{url.path}?cursor={last}>; rel="next"'} if last < len(entries) else {}
        handler.reply(200, json.dumps(self.edit_listing(entries)[first:last]).encode(), link)

    def resolve(self, handler, commit, path):
        if self.gate_token and handler.headers["Authorization"] != f"Bearer {self.gate_token}":
            return handler.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if not is_large(path):
            return self.send_file(handler, commit, path)
        data = self.commits[commit][path]
        linked = {"X-Repo-Commit": commit, "X-Linked-ETag": f'"{etag(path, data)}"', "X-Linked-Size": len(data)}
        return handler.reply(302, b"Found", {"Location": f"{self.storage.url}/{commit}/{quote(path)}?signed", **linked})

    def send_file(self, handler, commit, path):
        data = self.commits[commit][path]
        if self.faults[path]:
            return self.faults[path].pop(0)(handler, data)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag(path, data)}"'}
        if not handler.headers["Range"]:
            return handler.reply(200, data, headers)
        first = int(handler.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        return handler.reply(206, data[first:], {"Content-Range": f"bytes {first}-{len(data) - 1}/{len(data)}"})
