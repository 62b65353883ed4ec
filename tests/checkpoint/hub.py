"""A stand-in for the Hugging Face Hub, on the loopback address."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

from huggingface_hub import constants

NAME = "someone/model"


class Hub(http.server.ThreadingHTTPServer):
    """It has one model, with a folder for each revision. With a `token`, that is gated."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.revisions, self.token, self.downloads = {}, None, []


def sha1(data):
    return hashlib.sha1(data).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        match = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not match:
            return self.refuse(401, "RepoNotFound", "Invalid username or password.")
        kind, revision, file = match[1], match[2] or "main", match[3]
        name = next((each for each in self.server.revisions if revision in (each, sha1(each.encode()))), None)
        if name is None:
            return self.refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        folder, commit = self.server.revisions[name], sha1(name.encode())
        files = {each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
        if kind == "tree":
            tree = [{"type": "file", "path": key, "size": len(data), "oid": sha1(data)} for key, data in files.items()]
            return self.answer(200, json.dumps(tree).encode())
        if kind != "resolve":
            siblings = [{"rfilename": each} for each in files]
            return self.answer(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self.refuse(401, "GatedRepo", "You must accept the licence first.")
        if file not in files:
            return self.refuse(404, "EntryNotFound", "Entry not found")
        if self.command == "GET":
            self.server.downloads.append(file)
        return self.answer(200, files[file], {"ETag": f'"{sha1(files[file])}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def refuse(self, status, code, message):
        self.answer(status, b"", {"X-Error-Code": code, "X-Error-Message": message})

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(monkeypatch, home):
    """The library talks to it alone, with an empty cache and none of the user's tokens."""
    with Hub() as hub:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "cache"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
