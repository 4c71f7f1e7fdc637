"""A stand-in for the Hugging Face Hub's download API, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API_ROUTE = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
_FILE_ROUTE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.snapshots = {}
        """Maps (repository, revision) to (commit, contents by file name)."""
        self.downloaded_names = []

    def add_revision(self, repository, directory, revision="main"):
        """Publishes the files in ``directory``, and returns the commit."""
        paths = sorted(path for path in directory.rglob("*") if path.is_file())
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.snapshots[repository, revision] = self.snapshots[repository, commit] = commit, files
        return commit


@contextmanager
def run_hub_server():
    with HubServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if not (match := _API_ROUTE.fullmatch(path) or _FILE_ROUTE.fullmatch(path)):
            return self._respond(b"", 404)
        repository, operation, revision = match.groups()[:3]
        snapshot = self.server.snapshots.get((repository, unquote(revision or "main")))
        if snapshot is None:
            exists = any(name == repository for name, _ in self.server.snapshots)
            code = "RevisionNotFound" if exists else "RepoNotFound"
            return self._respond(b"", 404, {"X-Error-Code": code})
        commit, files = snapshot
        if operation == "resolve":
            name = unquote(match[4])
            if self.command == "GET":
                self.server.downloaded_names.append(name)
            etag = hashlib.sha1(files[name]).hexdigest()
            return self._respond(files[name], 200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        body = entries if operation == "tree" else {"id": repository, "sha": commit}
        return self._respond(json.dumps(body).encode(), 200)

    def do_HEAD(self):
        self.do_GET()

    def _respond(self, body, status, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
