"""Hub ids, through the real client, against a small local stand-in for the hub."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from support.gguf_files import write_gguf
from support.tiny import edit_json, write_tiny

from nextoken import CheckpointError
from nextoken.checkpoint import gguf_names, open_checkpoint

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves the folders in `server.root` as the repositories of the owner `own`."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        _, name, action, revision, *file = [*path.removeprefix("/api/models").strip("/").split("/"), "", ""]
        folder = self.server.root / name
        if name == "gated":
            self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        elif not folder.is_dir():
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif revision not in ("", "main", "step1", COMMIT):
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif action == "resolve":
            data = folder.joinpath(*file).read_bytes()
            self.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()})
        else:
            files = [describe(path) for path in folder.iterdir()]
            info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file["path"]} for file in files]}
            self.reply(200, json.dumps(files if action == "tree" else info).encode())

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def describe(path):
    data = path.read_bytes()
    return {"type": "file", "path": path.name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.requests = tmp_path, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetched(hub):
    return {path.rsplit("/", 1)[1] for path in hub.requests if "/resolve/" in path}


def test_only_the_needed_files_are_fetched_and_only_once(hub, llama, capsys):
    needed = {path.name for path in llama.iterdir()}
    for spare in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (llama / spare).write_text("spare")
    assert open_checkpoint("own/llama").name == "own/llama"
    assert fetched(hub) == needed
    assert capsys.readouterr().out == ""
    hub.requests.clear()
    open_checkpoint("own/llama")
    assert not hub.requests


def test_a_cached_model_opens_without_the_http_libraries(hub, llama, tmp_path, monkeypatch):
    open_checkpoint("own/llama")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)
    script = "import sys, nextoken.checkpoint as c; c.open_checkpoint('own/llama'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "nextoken.checkpoint.hub" in modules
    assert not [name for name in modules if name.startswith(("httpx", "requests", "ssl", "tqdm", "gguf"))]


@pytest.mark.parametrize("lost", ["generation_config.json", "model-00002-*"])
def test_a_partial_download_is_completed(hub, tmp_path, lost):
    write_tiny(tmp_path / "sharded", "llama", shard_size="100KB")
    open_checkpoint("own/sharded@step1")
    (link,) = (tmp_path / "cache").glob(f"*/snapshots/*/{lost}")
    link.resolve().unlink()
    link.unlink(missing_ok=True)
    hub.requests.clear()
    open_checkpoint("own/sharded@step1")
    assert fetched(hub) == {link.name}


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, llama):
    edit_json(llama / "config.json", model_type="mamba")
    with pytest.raises(CheckpointError, match="mamba"):
        open_checkpoint("own/llama")
    assert "model.safetensors" not in fetched(hub)


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("own/gated", "gated. Accept its terms at https://huggingface.co/own/gated.*hf auth login"),
        ("own/lama", "own/lama.*spelling"),
        ("own/llama@step2", "no revision step2"),
        ("own/llama:Q8_0", "no GGUF files"),
    ],
)
def test_refusals_say_what_to_do(hub, llama, source, advice):
    with pytest.raises(CheckpointError, match=advice):
        open_checkpoint(source)


def test_offline_mode_is_named(hub, llama, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        open_checkpoint("own/llama")


def test_a_gguf_file_by_its_quantisation(hub, llama, tmp_path):
    (tmp_path / "quants").mkdir()
    write_gguf(tmp_path / "quants/tiny-f32.gguf", llama)
    (tmp_path / "quants/tiny-Q8_0.gguf").write_text("not wanted")
    assert open_checkpoint("own/quants:F32").architecture.width == 60
    assert fetched(hub) == {"tiny-f32.gguf"}
    hub.requests.clear()
    open_checkpoint("own/quants:F32")
    assert not hub.requests
    for source in ("own/quants", "own/quants:Q4_0"):
        with pytest.raises(CheckpointError, match="Q8_0, f32: choose one"):
            open_checkpoint(source)


def test_choosing_among_gguf_names():
    parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    names = ["m-BF16.gguf", "mmproj-F16.gguf", "m-UD-Q4_K_M.gguf", "m.Q4_K_M.gguf", "README.md", *parts]
    assert gguf_names.choose(names, "q4_k_m") == ["m.Q4_K_M.gguf"]
    assert gguf_names.choose(names, "UD-Q4_K_M") == gguf_names.choose(names, "m-UD-Q4_K_M.gguf") == names[2:3]
    assert gguf_names.choose(names, "Q8_0") == parts
    assert gguf_names.choose(names, "F16") == gguf_names.choose(names, "Q4_K") == []


def test_a_hub_that_cannot_be_reached(hub, llama):
    open_checkpoint("own/llama")
    hub.shutdown()
    hub.server_close()
    assert open_checkpoint("own/llama").architecture.width == 60
    with pytest.raises(CheckpointError, match=r"Cannot download own/other.*Check the network"):
        open_checkpoint("own/other")
