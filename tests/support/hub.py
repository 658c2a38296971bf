"""A stand-in for the Hub on loopback, with just the routes that the real client uses to upload and download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN, READ_TOKEN, COMMIT = "hf_writeSecret", "hf_readSecret", "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def handle_any(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if path == "/api/whoami-v2":
            role = {TOKEN: "write", READ_TOKEN: "read"}.get(token)
            return self.reply({"name": "me", "auth": {"accessToken": {"role": role}}}, 200 if role else 401)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            hub.private.setdefault(name, bool(request.get("private") or request.get("visibility") == "private"))
            hub.files.setdefault(name, {})
            return self.reply({"url": f"{hub.url}/{name}"})

        name, action, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?", path).groups()
        if (files := hub.files.get(name)) is None:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        if action == "tree":
            return self.reply(
                [
                    {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for file, data in files.items()
                ]
            )
        if action == "resolve":
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            data = files[rest][int(span[1]) : int(span[2]) + 1] if span else files[rest]
            hub.bytes_served += len(data)
            return self.reply(
                data, 206 if span else 200, ETag=hashlib.sha1(files[rest]).hexdigest(), X_Repo_Commit=COMMIT
            )
        if action == "preupload":
            listed = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in listed]}
            )
        if action == "commit":
            return self.commit(name, body)
        siblings = [{"rfilename": file} for file in files]
        return self.reply({"id": name, "sha": COMMIT, "private": hub.private.get(name, False), "siblings": siblings})

    def commit(self, name, body):
        if self.server.refuses_commits:
            return self.reply({"error": "Quota exceeded"}, 403)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.server.files[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.server.files[name][line["value"]["path"]]
        return self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    do_GET = do_HEAD = do_POST = handle_any


@contextmanager
def local_hub(home):
    """The server, whose `environment` points a child process at it and at nothing else."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url, hub.files, hub.private, hub.refuses_commits = f"http://127.0.0.1:{hub.server_port}", {}, {}, False
        hub.bytes_served = 0
        hub.environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
        hub.environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
