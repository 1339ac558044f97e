"""Hub ids, through the real client, against a small local stand-in for the hub."""

import errno
import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants, file_download, hf_hub_download
from safetensors.numpy import save_file
from support.gguf_files import TEMPLATE, write_gguf
from support.tiny import edit_json, write_tiny

from nextoken import CheckpointError, OptionError
from nextoken.checkpoint import gguf_names, open_checkpoint

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves the folders in `server.root` as the repositories of the owner `own`."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        _, name, action, revision, *file = [*path.removeprefix("/api/models").strip("/").split("/"), "", ""]
        folder = self.server.root / name
        if status := next((status for part, status in self.server.faults.items() if part in path), None):
            self.reply(status)
        elif name == "gated":
            self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        elif not folder.is_dir():
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif revision not in ("", "main", "step1", COMMIT):
            self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif action == "resolve":
            data = folder.joinpath(*file).read_bytes()
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}
            if self.server.ranges and "Range" in self.headers:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                self.reply(206, data[first : last + 1], headers)
            else:
                self.reply(200, data, headers)
        else:
            files = [describe(path) for path in folder.iterdir()]
            info = {
                "id": name,
                "sha": COMMIT if revision == COMMIT else self.server.main,
                "siblings": [{"rfilename": file["path"]} for file in files],
            }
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
        server.main, server.faults, server.ranges = COMMIT, {}, True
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


def forget(tmp_path, name):
    """Take a file out of the cache."""
    (link,) = (tmp_path / "cache").glob(f"*/snapshots/*/{name}")
    link.resolve().unlink()
    link.unlink(missing_ok=True)
    return link.name


def forget_listing(tmp_path):
    """Leave the cache as older clients do, with no list of a repository's files."""
    for trees in (tmp_path / "cache").glob("*/trees"):
        shutil.rmtree(trees)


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
    name = forget(tmp_path, lost)
    hub.requests.clear()
    open_checkpoint("own/sharded@step1")
    assert fetched(hub) == {name}


def cache_as_another_program_would():
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        hf_hub_download("own/llama", name)


def test_another_programs_cache_is_completed_once_and_from_its_own_commit(hub, llama, tmp_path):
    (llama / "chat_template.jinja").write_text(TEMPLATE)
    cache_as_another_program_would()
    hub.main = "d" * 40
    hub.requests.clear()
    assert open_checkpoint("own/llama").tokenizer.chat_template == TEMPLATE
    assert fetched(hub) == {"chat_template.jinja", "generation_config.json"}
    assert all(COMMIT in path for path in hub.requests)
    forget(tmp_path, "chat_template.jinja")
    forget_listing(tmp_path)
    assert open_checkpoint("own/llama").tokenizer.chat_template == TEMPLATE
    forget_listing(tmp_path)
    hub.requests.clear()
    open_checkpoint("own/llama")
    assert not hub.requests


def test_a_cache_without_the_adapter_does_not_run_as_the_base_model(hub, llama):
    (llama / "adapter_config.json").write_text("{}")
    cache_as_another_program_would()
    with pytest.raises(CheckpointError, match="adapter"):
        open_checkpoint("own/llama")


def test_an_adapter_on_the_hub_brings_its_base(hub, llama):
    (lora := llama.with_name("lora")).mkdir()
    settings = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": "own/llama"}
    (lora / "adapter_config.json").write_text(json.dumps(settings))
    module, ones = "base_model.model.model.layers.0.self_attn.o_proj", np.ones((2, 60), np.float32)
    factors = {f"{module}.lora_A.weight": ones, f"{module}.lora_B.weight": ones.reshape(60, 2)}
    save_file(factors, lora / "adapter_model.safetensors")
    identity = open_checkpoint("own/lora").identity
    hub.requests.clear()
    assert identity == open_checkpoint("own/llama", adapter="own/lora").identity != open_checkpoint(llama).identity
    assert not hub.requests


@pytest.mark.parametrize("fault", ["offline", 429, 401])
def test_another_programs_cache_opens_when_the_hub_cannot_be_asked(hub, llama, monkeypatch, fault):
    cache_as_another_program_would()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    hub.faults["own"] = fault
    assert open_checkpoint("own/llama").architecture.width == 60


def test_offline_only_a_file_that_would_be_read_is_missed(hub, llama, tmp_path, monkeypatch):
    unused = ("special_tokens_map.json", "chat_template.json", "model.safetensors.index.json")
    for name in unused:
        (llama / name).write_text(json.dumps({"name": name}))
    (llama / "tokenizer_config.json").write_text('{"added_tokens_decoder": {}}')
    (llama / "chat_template.jinja").write_text(TEMPLATE)
    open_checkpoint("own/llama")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in unused:
        forget(tmp_path, name)
    assert open_checkpoint("own/llama").tokenizer.chat_template == TEMPLATE
    forget(tmp_path, "generation_config.json")
    with pytest.raises(CheckpointError, match=r"lacks generation_config.json.*HF_HUB_OFFLINE"):
        open_checkpoint("own/llama")


def as_shards(folder):
    (folder / "model.safetensors").rename(folder / "1.safetensors")
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: edit_json(folder / "config.json", model_type="mamba"), "mamba"),
        (lambda folder: (folder / "tokenizer.json").rename(folder / "tokenizer.model"), "no tokenizer.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer.json cannot be read"),
        (lambda folder: edit_json(folder / "generation_config.json", eos_token_id="end"), "eos_token_id"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "adapter"),
        (lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"), "adapter"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pickle"),
        (as_shards, "lacks 2.safetensors"),
    ],
)
def test_what_cannot_run_is_refused_before_its_weights_are_fetched(hub, llama, change, cause):
    change(llama)
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint("own/llama")
    assert all(name.endswith(".json") for name in fetched(hub))


@pytest.mark.parametrize("quant", ["", ":F32"])
def test_an_oversized_context_is_refused_before_weights_are_fetched(hub, llama, tmp_path, quant):
    write_gguf(llama / "tiny-F32.gguf", llama)
    with pytest.raises(OptionError, match="can only be lowered"):
        open_checkpoint(f"own/llama{quant}", context=10**6)
    assert {path.suffix for path in tmp_path.glob("cache/*/snapshots/*/*")} <= {".json"}


@pytest.mark.parametrize("ranges", [True, False])
def test_a_gguf_file_is_checked_before_it_is_fetched(hub, llama, tmp_path, ranges):
    hub.ranges = ranges
    write_gguf(llama / "tiny-A.gguf", llama, metadata={"tokenizer.ggml.pre": "novel"})
    write_gguf(llama / "tiny-B.gguf", llama, tensors={"rope_freqs.weight": np.zeros(5, np.float32)})
    write_gguf(llama / "tiny-C-00001-of-00002.gguf", llama)
    write_gguf(llama / "tiny-D.gguf", llama, tensors={"rope_freqs.weight": np.ones(5, np.float32)})
    for quant, cause in (("A", "novel"), ("B", "rope_freqs"), ("C", "lacks the part tiny-C-00002")):
        with pytest.raises(CheckpointError, match=cause):
            open_checkpoint(f"own/llama:{quant}")
    assert not list(tmp_path.glob("cache/*/blobs/*"))
    assert open_checkpoint("own/llama:D").architecture.width == 60


@pytest.mark.parametrize(("status", "advice"), [(429, "limiting requests.*HF_TOKEN"), (503, "fault of its own")])
@pytest.mark.parametrize("step", ["/revision/", "/tree/", "/resolve/"])
@pytest.mark.parametrize("quant", ["", ":F32"])
def test_the_hubs_own_trouble_is_named(hub, llama, monkeypatch, quant, step, status, advice):
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client waits between its tries
    write_gguf(llama / "tiny-F32.gguf", llama)
    hub.faults[step] = status
    with pytest.raises(CheckpointError, match=advice):
        open_checkpoint(f"own/llama{quant}")


def test_a_full_disk_is_named(hub, llama, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", full)
    with pytest.raises(CheckpointError, match=r"Cannot write own/llama to .*cache: No space left"):
        open_checkpoint("own/llama")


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


def test_a_gguf_file_by_its_quantization(hub, llama, tmp_path):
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
