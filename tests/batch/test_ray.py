"""Each test starts a local Ray in a process of its own."""

import ipaddress
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from support.serving import TEXT, Server, events, until

from nextoken.cli.commands.batch import _respell


@contextmanager
def running(*arguments, **options):
    process = psutil.Popen([sys.executable, *map(str, arguments)], text=True, **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


def titled(process, text):
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] if text in " ".join(child.cmdline()[:3]) else []
    return found


def assert_keeps_to_this_machine(process):
    assert not titled(process, "dashboard.py")
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for connection in child.net_connections("tcp"):
                address = ipaddress.ip_address(connection.laddr.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, (child.cmdline()[:3], connection)


def test_rows_equal_one_process_even_if_a_worker_is_killed(long_job, tiny_folder, tmp_path):
    source, expected = long_job
    target = tmp_path / "ray.jsonl"
    with running("-m", "nextoken", "batch", "--ray", source, target, "-m", tiny_folder, "--workers", 2) as process:
        until(lambda: process.poll() is not None or (target.exists() and target.stat().st_size), 240)
        workers = titled(process, "MapWorker")
        assert len(workers) == 2
        busy = until(lambda: [worker for worker in workers if ".submit" in worker.cmdline()[0]])
        busy[0].kill()
        assert target.stat().st_size < len(expected)
        assert_keeps_to_this_machine(process)
        assert process.wait(240) == 0
    assert target.read_bytes() == expected


def test_the_address_may_be_left_out():
    assert _respell(["a", "b", "--ray"]) == ["a", "b", "--ray=local"]
    assert _respell(["--ray", "a", "b"]) == ["--ray=local", "a", "b"]
    for address in ("auto", "head:6379"):
        assert _respell(["--ray", address, "a", "b"]) == ["--ray", address, "a", "b"]


def test_the_ray_serve_example():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(probe.getsockname()[1])
    example = Path(__file__).parents[2] / "examples" / "ray_serve.py"
    with running(example, "--model", "toy", "--port", server.port, stdout=subprocess.PIPE) as process:
        assert any("Serving at" in line for line in process.stdout)
        assert len(titled(process, "ServeReplica")) == 2
        body = {"prompt": "Explain RAG", "temperature": 0, "max_tokens": 2}
        assert server.json(TEXT, body)["choices"][0]["text"] == " a a"
        chunks = events(server.call(TEXT, body | {"stream": True}).text)
        assert [chunk["choices"][0]["text"] for chunk in chunks] == [" a", " a", ""]
        assert server.call("/health", None, {"Host": "example.test"}).status == 403
        assert_keeps_to_this_machine(process)
        process.send_signal(signal.SIGINT)
        process.wait(120)
