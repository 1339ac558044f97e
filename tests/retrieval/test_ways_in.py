"""The commands, the server and batch rows give the very numbers that Python does."""

import json
import runpy
import sys

import numpy as np
import openai
import pytest
from support.batch_files import read, write
from support.cli import run_cli
from support.encoders import LENGTH, letters
from support.manual import ROOT
from support.serving import serve

TEXTS = ["a b c", "", letters(70), "Z"]
LONG = letters(LENGTH)


def same(got, wanted):
    assert np.array_equal(np.float32(got), wanted)


def test_embed_command(capsys, embedder, embedder_folder, tmp_path):
    wanted, command = embedder.embed(TEXTS), ("embed", "-m", embedder_folder)
    same(run_cli(capsys, *command, *TEXTS, "--json").json["embeddings"], wanted)
    lines = "\ufeff" + "\r\n".join(TEXTS) + "\r\n"
    same(np.loadtxt(run_cli(capsys, *command, stdin=lines.encode()).out.splitlines()), wanted)
    assert run_cli(capsys, *command, LONG, "--truncate", "--save", tmp_path / "v.npy").out == ""
    refused = run_cli(capsys, *command, "a", LONG, "--save", tmp_path / "v.npy")
    assert (refused.status, f"text at index 1 has {LENGTH + 2} tokens" in refused.err) == (1, True)
    same(np.load(tmp_path / "v.npy"), embedder.embed([LONG], truncate=True))


def test_rerank_command(capsys, reranker, reranker_folder):
    scores, command = reranker.rerank("q", TEXTS), ("rerank", "-m", reranker_folder, "q", *TEXTS)
    same(run_cli(capsys, *command, "--json").json["scores"], scores)
    rows = [line.split() for line in run_cli(capsys, *command).out.splitlines() if line.strip()[:2] == "0."]
    assert [int(row[1]) for row in rows] == list(np.argsort(-scores))


@pytest.fixture(scope="module")
def server(embedder_folder, reranker_folder):
    models = {"toy": "toy", "vectors": embedder_folder, "scores": reranker_folder}
    with serve(*(word for name, source in models.items() for word in ("-m", source, "--name", name))) as server:
        yield server


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 60, "user": "someone"}])
def test_the_openai_client(server, embedder, options):
    with openai.OpenAI(base_url=server.url, api_key="unused") as client:
        response = client.embeddings.create(model="vectors", input=TEXTS, **options)  # base64, unless told otherwise
        for given in (TEXTS[0], ids := embedder.encode(TEXTS[0]), [ids]):
            assert client.embeddings.create(model="vectors", input=given, **options).data == response.data[:1]
    same([entry.embedding for entry in response.data], embedder.embed(TEXTS))
    assert [entry.index for entry in response.data] == [0, 1, 2, 3]
    assert (response.model, response.usage.prompt_tokens, response.usage.total_tokens) == ("vectors", 82, 82)


def test_the_rerank_route(server, reranker):
    scores, documents = reranker.rerank("q", TEXTS), [*TEXTS[:3], {"text": TEXTS[3]}]
    response = server.json("/v1/rerank", {"query": "q", "documents": documents, "top_n": 3, "return_documents": True})
    assert response["model"] == "scores"
    assert response["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": TEXTS[index]}}
        for index in np.argsort(-scores)[:3]
    ]
    assert server.json("/v1/rerank", {"query": "q", "documents": []})["results"] == []


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("embeddings", {"input": ["a", LONG]}, f"text at index 1 has {LENGTH + 2} tokens"),
        ("embeddings", {"input": []}, "1 to 2048"),
        ("embeddings", {"input": ["a"] * 2049}, "1 to 2048"),
        ("embeddings", {"input": ["a", {}]}, "text at index 1 must be text"),
        ("embeddings", {"input": "a", "dimensions": 8}, "dimensions is 60"),
        ("embeddings", {"input": "a", "model": "toy"}, "cannot embed"),
        ("rerank", {"query": "a", "documents": ["b"], "model": "toy"}, "cannot rerank"),
        ("rerank", {"query": "a", "documents": [{"title": "b"}]}, "document at index 0 must be text"),
        ("rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "rank_fields is not supported"),
        ("completions", {"prompt": "a", "model": "vectors"}, "cannot predict a next token"),
    ],
)
def test_refusals(server, route, body, cause):
    response = server.call(f"/v1/{route}", body)
    assert response.status == 400
    assert cause in json.loads(response.text)["error"]["message"]


def test_batch_rows_that_embed(capsys, embedder, embedder_folder, tmp_path):
    lines = [{"input": text, "prompt": None} for text in (*TEXTS, LONG)]
    lines += [{"url": "/v1/embeddings", "body": {"input": TEXTS}}, {"prompt": "a"}, {"input": "a", "top_k": 3}]
    command = "batch", write(tmp_path / "in", lines), tmp_path / "out", "-m", embedder_folder
    assert run_cli(capsys, *command).status == 0
    *short, long, routed, generated, unknown = read(tmp_path / "out")
    same([row["embedding"] for row in short], embedder.embed(TEXTS))
    assert [entry["embedding"] for entry in routed["response"]["body"]["data"]] == [row["embedding"] for row in short]
    assert long["error"]["code"] == "context_length_exceeded"
    assert "cannot predict" in generated["error"]["message"]
    assert "top_k is not supported" in unknown["error"]["message"]
    assert "(5 were there already)" in run_cli(capsys, *command).err
    assert "not this job's output" in run_cli(capsys, *command, "--truncate").err


def test_batch_rows_that_rerank(capsys, reranker, reranker_folder, tmp_path):
    asked = {"query": "q", "documents": [*TEXTS, LONG]}
    source = write(tmp_path / "in", [asked, {"url": "/v1/rerank", "body": asked | {"truncate": True, "top_n": 1}}])
    assert run_cli(capsys, "batch", source, tmp_path / "out", "-m", reranker_folder, "--truncate").status == 0
    short, routed = read(tmp_path / "out")
    same(short["scores"], reranker.rerank(**asked, truncate=True))
    assert routed["response"]["body"]["results"][0]["relevance_score"] == max(short["scores"])


def test_the_example_answers_from_the_right_note(capsys, tmp_path, monkeypatch):
    (tmp_path / "pets").mkdir()
    (tmp_path / "pets" / "Rex.TXT").write_bytes(b"\xef\xbb\xbf\r\n\r\nRex is a dog. His vet is Doctor Okafor.\r\n")
    (tmp_path / "house.md").write_text("The boiler is serviced every October.\n\n" * 40 + "屋" * 400, "utf-8")
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.setattr(sys, "argv", ["rag.py", str(tmp_path), "Who is Rex's vet?", "--model", model])
    runpy.run_path(str(ROOT / "examples" / "rag.py"), run_name="__main__")
    answer, sources = capsys.readouterr().out.split("Sources:")
    assert "Okafor" in answer
    assert sources == "\n  pets/Rex.TXT, line 3\n"
