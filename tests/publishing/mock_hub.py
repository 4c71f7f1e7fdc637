"""The part of the Hugging Face Hub's API that ``push`` uses, for the loopback interface."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

TOKEN = "hf_mock"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.bin filter=lfs"})
    commit_count: int = 0

    @property
    def sha(self):
        return f"{self.commit_count:040x}"


def compute_blob_id(content):
    return hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest()


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves ``server.repositories``. A path that contains ``server.failing_path`` gets a 400."""

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlsplit(self.path).path
        self.server.paths.append(path)
        if self.server.failing_path and self.server.failing_path in path:
            status, content = 400, {"error": "Storage limit reached"}
        elif path.startswith("/lfs/"):
            self.server.blobs[hashlib.sha256(body).hexdigest()] = body
            status, content = 200, {}
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, content = 401, {"error": "Invalid credentials"}
        else:
            status, content = self.route_request(path, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{compute_blob_id(content)}"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def route_request(self, path, body):
        repositories, url = self.server.repositories, self.server.url
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            request = json.loads(body)
            repo_id = f"{request['organization']}/{request['name']}"
            status = 409 if repo_id in repositories else 200
            repositories.setdefault(repo_id, Repository(request.get("visibility") == "private"))
            return status, {"url": f"{url}/{repo_id}"}
        if path.endswith("/info/lfs/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{url}/lfs/upload"}}}
            return 200, {"objects": [item | actions for item in json.loads(body)["objects"]]}
        components = path.removeprefix("/api/models").strip("/").split("/", 4)
        repo_id, (action, *arguments) = "/".join(components[:2]), components[2:] or ["info"]
        if repo_id not in repositories:
            return 404, {"error": "Not found"}
        repository = repositories[repo_id]
        if action == "resolve":
            return 200, repository.files[arguments[1]]
        if action == "settings":
            repository.private = json.loads(body)["visibility"] == "private"
            return 200, {}
        if action == "preupload":
            return 200, {"files": list(map(self.select_upload_mode, json.loads(body)["files"]))}
        if action == "commit":
            self.apply_commit(repository, map(json.loads, body.splitlines()))
            commit_url = f"{url}/{repo_id}/commit/{repository.sha}"
            return 200, {"commitUrl": commit_url, "commitOid": repository.sha}
        siblings = [
            {"rfilename": name, "blobId": compute_blob_id(content)}
            for name, content in repository.files.items()
        ]
        info = {"id": repo_id, "sha": repository.sha, "private": repository.private}
        return 200, info | {"siblings": siblings}

    def select_upload_mode(self, file):
        mode = "lfs" if file["path"].endswith((".safetensors", ".bin")) else "regular"
        return {"path": file["path"], "uploadMode": mode, "shouldIgnore": False}

    def apply_commit(self, repository, operations):
        for operation in operations:
            kind, value = operation["key"], operation["value"]
            if kind == "file":
                repository.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                repository.files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del repository.files[value["path"]]
        repository.commit_count += 1

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_hub():
    """Yields a running server, to which huggingface_hub sends all requests with ``TOKEN``."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.repositories, server.blobs, server.paths, server.failing_path = {}, {}, [], None
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", TOKEN)
        patch.setenv("no_proxy", "127.0.0.1")
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "ENDPOINT", server.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
