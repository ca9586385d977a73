"""A Hugging Face Hub on loopback, and checkpoints whose routed experts have shards of their own."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from safetensors.torch import load_file, save_file

from expertd.integrations._safetensors import is_of_routed_experts

INDEX = "model.safetensors.index.json"
OWN_SHARD, EXPERT_SHARDS = "own.safetensors", ["experts-0.safetensors", "experts-1.safetensors"]


def shard_apart(folder):
    """Saves the weights anew: the routed experts in EXPERT_SHARDS, and all else in OWN_SHARD."""
    tensors = {}
    for file in list(folder.glob("*.safetensors")):
        tensors |= load_file(file)
        file.unlink()
    shard_of = {
        name: EXPERT_SHARDS[i % 2] if is_of_routed_experts(name) else OWN_SHARD
        for i, name in enumerate(sorted(tensors))
    }
    for shard in set(shard_of.values()):
        part = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
        save_file(part, folder / shard, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return folder


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        path = unquote(urlsplit(self.path).path)
        name, rest = re.match(r"(?:/api/models)?/([^/]*/?[^/]*)(.*)", path).groups()
        folder = self.server.repositories.get(name)
        if folder is None:
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = {str(f.relative_to(folder)): f for f in sorted(folder.rglob("*")) if f.is_file()}
        digests = {file: hashlib.sha1(files[file].read_bytes()).hexdigest() for file in files}
        commit = hashlib.sha1(json.dumps(digests).encode()).hexdigest()
        headers = {"X-Repo-Commit": commit}
        if rest.startswith("/resolve/"):
            file = rest.split("/", 3)[3]
            if file not in files:
                return self._reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
            if self.command == "GET":
                self.server.downloads.append(file)
            return self._reply(200, files[file].read_bytes(), headers | {"ETag": digests[file]})
        if rest.startswith("/tree/"):
            reply = [
                {"type": "file", "path": f, "oid": digests[f], "size": files[f].stat().st_size}
                for f in files
            ]
        else:
            reply = {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
        return self._reply(200, json.dumps(reply).encode(), headers)

    do_HEAD = do_GET

    def _reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class MockHub(ThreadingHTTPServer):
    """Serves each folder of `repositories` under its name. `variables` point a process at it."""

    def __init__(self, repositories, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.downloads, self.requests = repositories, [], 0
        self.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_ETAG_TIMEOUT": "60",
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
