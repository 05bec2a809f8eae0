"""A hub on the loopback interface that lays files out as huggingface.co does, with large files behind Xet.

The real client talks to it unpatched: `hf_xet` asks for a token, then for a file's terms, and then for their chunks.
"""

import hashlib
import json
import os
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import hf_xet

COMMIT = "a" * 40
LARGE_SUFFIXES = (".gguf", ".onnx", ".safetensors")
CHUNK_BYTES, CHUNK_HEADER_BYTES = 64 << 10, 8
TERM_BYTES = 256 * CHUNK_BYTES


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # The commit and the files' entries, by repository.
        self.requests = []
        self.transfers = []  # The name of a large file, each time that its bytes are asked for.
        self.in_transit = lambda name, data: data  # Tests replace this to damage or delay what is sent.
        self.cuts = 0  # This many more responses with chunks break off half-way.
        self.refusals = {}  # The HTTP status for each path that has this text.
        self.outdated_commit = None  # A mirror may give this where no revision is asked for.

    def handle_error(self, *args):
        if not isinstance(sys.exception(), ConnectionError):  # Tests stop clients in the middle of a response.
            super().handle_error(*args)

    def publish(self, repo, folder, commit=COMMIT):
        files = [path for path in sorted(Path(folder).rglob("*")) if path.is_file()]
        entries = [_entry(path, path.relative_to(folder).as_posix()) for path in files]
        self.repositories[repo] = commit, {entry["path"]: entry for entry in entries}

    def environment(self, home):
        """That of a new user whose only setting is the hub's address."""
        kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "SYSTEMROOT") if name in os.environ}
        homes = dict.fromkeys(("HOME", "USERPROFILE"), str(home))
        return kept | homes | {"HF_ENDPOINT": self.url, "VLM_HOME": str(Path(home, "vlm"))}

    def large_file(self, xet_hash):
        entries = (entry for _, files in self.repositories.values() for entry in files.values())
        return next(entry for entry in entries if entry.get("xetHash") == xet_hash)


@contextmanager
def serving_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _entry(path, name):
    size = path.stat().st_size
    entry = {"type": "file", "path": name, "size": size, "file": str(path)}
    if not name.endswith(LARGE_SUFFIXES):
        return entry | {"oid": _git_id(path.read_bytes())}
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n".encode()
    lfs = {"oid": sha256, "size": size, "pointerSize": len(pointer)}
    return entry | {"oid": _git_id(pointer), "lfs": lfs, "xetHash": hf_xet.hash_files([str(path)])[0].hash}


def _git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlparse(self.path).path), self.server
        hub.requests.append(path)
        for text, status in hub.refusals.items():
            if text in path:
                return self._send(b"", status=status)
        if "/xet-read-token/" in path:
            access = {"X-Xet-Cas-Url": hub.url, "X-Xet-Access-Token": "token", "X-Xet-Token-Expiration": 2**32}
            return self._send(b"{}", access)
        if found := re.fullmatch(r"/v1/reconstructions/(\w+)", path):
            return self._send_terms(hub.large_file(found[1]))
        if found := re.fullmatch(r"/xorbs/(\w+)/(\d+)", path):
            return self._send_chunks(hub.large_file(found[1]), int(found[2]))
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(tree|resolve|revision)/[^/]+/?(.*))?", path)
        if not found or found[1] not in hub.repositories:
            return self._send(b"", {"X-Error-Code": "RepoNotFound"}, 404)
        (repo, kind, name), (commit, files) = found.groups(), hub.repositories[found[1]]
        if kind == "tree":
            return self._send(json.dumps(list(files.values())).encode())
        if kind != "resolve":
            siblings = [{"rfilename": name} for name in files]
            sha = commit if kind else hub.outdated_commit or commit
            return self._send(json.dumps({"id": repo, "sha": sha, "siblings": siblings}).encode())
        if name not in files:
            return self._send(b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, 404)
        return self._send_file(repo, commit, files[name])

    do_HEAD = do_GET

    def _send_file(self, repo, commit, entry):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{entry.get("xetHash", entry["oid"])}"'}
        if "lfs" in entry:
            headers |= {
                "X-Linked-Etag": f'"{entry["lfs"]["oid"]}"',
                "X-Linked-Size": entry["size"],
                "X-Xet-Hash": entry["xetHash"],
                "X-Xet-Refresh-Route": f"{self.server.url}/api/models/{repo}/xet-read-token/{commit}",
            }
        if self.command == "HEAD":
            return self._send(b"", headers | {"Content-Length": entry["size"]})
        if "lfs" in entry:
            self.server.transfers.append(entry["path"])
        return self._send(self.server.in_transit(entry["path"], Path(entry["file"]).read_bytes()), headers)

    def _send_terms(self, entry):
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
        first, end = int(first), min(int(last or entry["size"]) + 1, entry["size"])
        if first >= entry["size"]:
            return self._send(b"", status=416)
        if first == 0:
            self.server.transfers.append(entry["path"])
        terms, sources = [], {}
        for start in range(first - first % TERM_BYTES, end, TERM_BYTES):
            size = min(TERM_BYTES, entry["size"] - start)
            chunks = {"start": 0, "end": -(-size // CHUNK_BYTES)}
            xorb = hashlib.sha256(f"{entry['xetHash']} {start}".encode()).hexdigest()
            terms.append({"hash": xorb, "unpacked_length": size, "range": chunks})
            stored = {"start": 0, "end": size + CHUNK_HEADER_BYTES * chunks["end"] - 1}
            url = f"{self.server.url}/xorbs/{entry['xetHash']}/{start}"
            sources[xorb] = [{"range": chunks, "url": url, "url_range": stored}]
        plan = {"offset_into_first_range": first % TERM_BYTES, "terms": terms, "fetch_info": sources}
        return self._send(json.dumps(plan).encode())

    def _send_chunks(self, entry, start):
        with Path(entry["file"]).open("rb") as file:
            file.seek(start)
            data = self.server.in_transit(entry["path"], file.read(TERM_BYTES))
        chunks = (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
        # A header holds the version and stored size, and then the compression, which is none, and the full size.
        body = b"".join(2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks)
        headers = {"Content-Length": len(body)}
        if self.server.cuts:
            self.server.cuts -= 1
            body = body[: len(body) // 2]
        self._send(body, headers, 206)

    def _send(self, body, headers=None, status=200):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
