"""As much of the Hugging Face hub as an upload needs, on the loopback interface."""

import base64
import json
import os
import threading

import flask
import huggingface_hub
from werkzeug.serving import make_server

from tests.support.ranks import run_ranks

TOKEN, READERS_TOKEN = "hf_" + "w" * 34, "hf_" + "r" * 34


class Hub:
    """`files` and `is_private` are by repository. It refuses the step that `fails_at` names."""

    def __init__(self):
        self.files, self.is_private, self.fails_at, self.large_files = {}, {}, None, {}
        app = flask.Flask(__name__)
        app.before_request(self._check_request)
        app.get("/api/whoami-v2", endpoint="whoami")(lambda: {"name": "owner"})
        app.post("/api/validate-yaml", endpoint="validate")(lambda: {"errors": [], "warnings": []})
        app.post("/api/repos/create")(self.create)
        app.get("/api/models/owner/<name>")(self.describe)
        app.get("/api/models/owner/<name>/auth-check/write", endpoint="may_write")(lambda name: {})
        app.get("/api/models/owner/<name>/tree/main")(self.tree)
        app.post("/api/models/owner/<name>/preupload/main")(self.preupload)
        app.post("/owner/<name>.git/info/lfs/objects/batch")(self.batch)
        app.put("/large/<oid>")(self.upload)
        app.post("/api/models/owner/<name>/commit/main")(self.commit)
        self._server = make_server("127.0.0.1", 0, app, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()

    def run(self, function, *arguments, token=TOKEN, ranks=1):
        return run_ranks(ranks, _with_hub, self.url, token, function, *arguments)[0]

    def _check_request(self):
        step, token = flask.request.endpoint, flask.request.headers.get("Authorization", "").removeprefix("Bearer ")
        if step == self.fails_at:
            return {"error": "the disk is full"}, 400
        if step != "upload" and token not in (TOKEN, READERS_TOKEN):
            return {"error": "invalid token"}, 401
        if token == READERS_TOKEN and step in ("create", "may_write", "commit"):
            return {"error": "this token may only read"}, 403

    def create(self):
        asked = flask.request.json
        name, is_new = asked["name"], asked["name"] not in self.files
        self.files.setdefault(name, {})
        self.is_private.setdefault(name, asked.get("private") or asked.get("visibility") == "private")
        return {"url": f"{self.url}/owner/{name}"}, 200 if is_new else 409

    def describe(self, name):
        return {"id": f"owner/{name}", "private": self.is_private[name]}

    def tree(self, name):
        return [{"type": "file", "path": path, "size": 1, "oid": "0" * 40} for path in self.files[name]]

    def preupload(self, name):
        modes = {file["path"]: "lfs" if file["size"] > 30_000 else "regular" for file in flask.request.json["files"]}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def batch(self, name):
        files = flask.request.json["objects"]
        return {"objects": [f | {"actions": {"upload": {"href": f"{self.url}/large/{f['oid']}"}}} for f in files]}

    def upload(self, oid):
        self.large_files[oid] = flask.request.get_data()
        return {}

    def commit(self, name):
        for line in map(json.loads, flask.request.get_data().splitlines()):
            kind, file = line["key"], line["value"]
            if kind == "deletedFile":
                del self.files[name][file["path"]]
            elif kind != "header":
                content = self.large_files[file["oid"]] if kind == "lfsFile" else base64.b64decode(file["content"])
                self.files[name][file["path"]] = content
        return {"commitUrl": f"{self.url}/owner/{name}/commit/{'1' * 40}", "commitOid": "1" * 40}


def _with_hub(url, token, function, *arguments):
    os.environ.update(HF_TOKEN=token, HF_ENDPOINT=url, HF_HUB_DISABLE_XET="1")
    vars(huggingface_hub.constants).update(
        ENDPOINT=url, HF_HUB_DISABLE_XET=True, HF_HUB_OFFLINE=False, HF_TOKEN_PATH=os.devnull
    )
    return function(*arguments)
