import gzip
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Server(ThreadingHTTPServer):
    """As much of W&B's server as the client needs. It never answers the operations in `stalls`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls, self.received, self.stalls, self.closing = [], [], set(), threading.Event()

    def variables_of(self, operation):
        return [variables for name, variables in self.calls if name == operation]

    def answer(self, operation, variables):
        user = {"id": "user", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}}
        project = {"id": "project", "name": "trial", "entityName": "team", "entity": {"id": "team", "name": "team"}}
        artifact = {"id": "artifact", "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
        run = {"id": "run", "name": variables.get("name"), "displayName": "run", "project": project}
        answers = {
            "UpsertBucket": {"upsertBucket": {"bucket": run}},
            "CreateArtifact": {"createArtifact": {"artifact": artifact}},
            "ArtifactType": {"project": None},
            "CreateRunFiles": {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": []}},
            "GetProjects": {
                "models": {"pageInfo": {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}, "edges": []}
            },
            "upsertView": {"upsertView": {"view": {"id": "saved", "spec": variables.get("spec")}}},
        }
        return answers.get(operation, {"viewer": user, "serverInfo": {"features": []}})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received.append(body)
        answer = {}
        if self.path == "/graphql":
            request = json.loads(body)
            named = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])
            call = named and named[1], request.get("variables") or {}
            self.server.calls.append(call)
            if call[0] in self.server.stalls or "all" in self.server.stalls:
                self.server.closing.wait()
                return
            answer = {"data": self.server.answer(*call)}
        reply = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A W&B client with a fresh home and no key, which can reach nothing but this mock."""
    import wandb

    mock = Server()
    threading.Thread(target=mock.serve_forever, args=(0.02,), daemon=True).start()
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR", "ARTIFACT_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", mock.url)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.chdir(tmp_path)
    yield mock
    mock.closing.set()
    wandb.teardown()
    mock.shutdown()
    mock.server_close()
