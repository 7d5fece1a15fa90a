import fcntl
import json
import random
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from kvtide import LLM, SamplingParams
from kvtide.engine.core import Engine
from kvtide.models.config import ModelConfig

CHAT = [{"role": "user", "content": "What makes the tides\u2028of the Bay of Fundy, café?"}]


def call(custom_id, url="/v1/completions", **body):
    body = {"max_tokens": 3, "temperature": 0} | ({"prompt": "The tide"} if url == "/v1/completions" else {}) | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def write(*lines):
    Path("in.jsonl").write_bytes(
        b"".join((each if isinstance(each, bytes) else each.encode()) + b"\n" for each in lines)
    )


def rows():
    return [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines()]


def body_of(row):
    assert (row["response"]["status_code"], row["error"]) == (200, None), row
    return row["response"]["body"]


@pytest.fixture
def batch(kvtide, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kvtide.server.batch.run.calm_collector", lambda: None)  # it would outlast the test
    return partial(kvtide, "run-batch", "-i", "in.jsonl", "--output_file=out.jsonl", tiny_model, "--threads", "1")


def test_each_api_is_answered_in_the_inputs_order_as_the_library_would(batch, tiny_model):
    write(
        call("chat", "/v1/chat/completions", messages=CHAT, stream=True),
        call("text", model="gpt-4o-mini"),
        call("choice", structured_outputs={"choice": ["ebb", "flow"]}, max_tokens=20),
        call("response", "/v1/responses", input=CHAT, max_output_tokens=3),
        call("message", "/v1/messages", messages=CHAT),
    )
    status, output, errors = batch("--served-model-name", "gpt-4o-mini", "--swap-space", "4")
    assert (status, output) == (0, "") and "5 of 5 lines are answered" in errors
    assert [row["custom_id"] for row in rows()] == ["chat", "text", "choice", "response", "message"]
    chat, text, choice, response, message = map(body_of, rows())
    with LLM(str(tiny_model)) as llm:
        params = SamplingParams(max_tokens=3, temperature=0)
        said, written = llm.chat(CHAT, params)[0].outputs[0].text, llm.generate("The tide", params)[0].outputs[0].text
    assert ChatCompletion.model_validate(chat).choices[0].message.content == said
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == said
    assert Completion.model_validate(text).choices[0].text == written
    assert choice["choices"][0]["text"] in ("ebb", "flow")


def test_a_bad_line_gets_an_error_row_with_its_number_and_the_rest_run(batch):
    cases = [  # the line, its row's custom_id, and the cause
        (call("good"), "good", None),
        ('{"custom_id": "cut', None, "the line is not valid JSON: unexpected end of data: column 19"),
        ("[1]", None, "the line must be a JSON object"),
        ("[" * 200, None, "the line nests deeper"),
        (call("latin", prompt="é").encode("latin-1"), None, "the line is not text"),
        (call(7), None, "custom_id must be a valid string"),
        (call("good", prompt="Another"), None, "custom_id 'good' is also line 1's"),
        (call("route", "/v1/embeddings"), "route", "url must be one of"),
        (call("method").replace("POST", "GET"), "method", "method must be"),
        (call("model", model="other"), "model", "--served-model-name"),
        (call("long", prompt=[5] * 3000), "long", "maximum context length"),
        (call("huge", prompt="x" * 300_000), None, "--max-body-bytes"),
        (call("regex", structured_outputs={"regex": "("}), "regex", "regex"),
        (call("last"), "last", None),
    ]
    write(*(line for line, _, _ in cases))
    status, _, errors = batch("--max-body-bytes", "100KiB")
    assert status == 0 and "2 of 14 lines are answered" in errors and "The first is line 2: " in errors
    for number, (row, (_, custom_id, cause)) in enumerate(zip(rows(), cases, strict=True), 1):
        assert row["custom_id"] == custom_id
        if cause:
            assert row["error"]["line"] == number and cause in row["error"]["message"], row
            assert 400 <= row["response"]["status_code"] < 500 and cause in row["response"]["body"]["error"]["message"]
        else:
            assert body_of(row)["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", " \r")])
def test_both_files_read_as_clean_ones_however_they_were_saved(batch, encoding, ending):
    write(call("a", prompt="é\u2028😀"), call("b"))
    batch()
    clean = Path("out.jsonl").read_bytes()
    for path in map(Path, ("in.jsonl", "out.jsonl")):
        path.write_bytes(ending.join(path.read_bytes().decode().split("\n")[:-1]).encode(encoding))
    assert "2 of them by an earlier run" in batch()[2]
    assert Path("out.jsonl").read_bytes() == clean


@pytest.mark.parametrize("tail", [b"", b'{"i', b'{"id":"batch_req_v1_0a', b"\0" * 9])
def test_a_second_run_keeps_the_answers_and_takes_what_was_mended_or_added(batch, tail):
    write(call("a"), call("b", max_tokens=-1), "{")
    batch()
    answer = rows()[0]
    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes() + tail)
    Path("out.jsonl").chmod(0o600)
    write(call("new"), call("a"), call("b"), call("c"))
    assert "4 of 4 lines are answered in out.jsonl, 1 of them by an earlier run" in batch()[2]
    assert [row["custom_id"] for row in rows()] == ["new", "a", "b", "c"] and rows()[1] == answer
    assert Path("out.jsonl").stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("other", [call("a", prompt="Another"), call("other", max_tokens=-1), "the input", "a note"])
def test_an_output_that_belongs_to_something_else_is_left_as_it_is(batch, other):
    write(other)
    if other.startswith("{"):
        batch()
    else:
        Path("out.jsonl").write_text(call("a") if other == "the input" else other)
    before = Path("out.jsonl").read_bytes()
    write(call("a"))
    status, _, errors = batch()
    assert status == 1 and "line 1 of out.jsonl is no answer" in errors
    assert Path("out.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("line", "flags", "cause"),
    [
        ("", [], "in.jsonl is empty"),
        (f"[{call('a')}]", [], "in.jsonl is a JSON array"),
        (f"[\n{call('a')},\n{call('b')}\n]", [], "in.jsonl is a JSON array"),
        ("{", [], "0 of 1 lines are answered"),
        (call("a"), ["-i", "absent"], "absent: No such file"),
        (call("a"), ["-i", "https://example.com/in.jsonl"], "not URLs"),
        (call("a"), ["-o", "."], "not an ordinary file"),
        (call("a"), ["-o", "locked"], "another run-batch is writing"),
        (call("a"), ["--replicas", "2"], "--replicas is only for `kvtide serve`"),
    ],
)
def test_what_cannot_run_is_refused_with_the_cause(batch, line, flags, cause):
    write(line)
    with Path("locked").open("w") as locked:
        fcntl.flock(locked, fcntl.LOCK_EX)
        status, _, errors = batch(*flags)
    assert status == 1 and cause in errors.splitlines()[-1]


def test_an_engine_that_dies_ends_the_run_and_fails_no_line(batch, monkeypatch):
    write(call("a"), call("b"))
    monkeypatch.setattr(Engine, "step", lambda _: 1 / 0)
    status, _, errors = batch()
    assert status == 1 and "kvtide: the engine" in errors and not rows()


def questions(num_documents, each):
    dice = random.Random(0)
    documents = [dice.choices(range(3, 500), k=256) for _ in range(num_documents)]
    lines = [
        call(f"{number}-{turn}", prompt=document + dice.choices(range(3, 500), k=8))
        for number, document in enumerate(documents)
        for turn in range(each)
    ]
    return dice.sample(lines, len(lines))


def test_shuffled_questions_compute_each_document_once_in_a_pool_of_three(batch, tiny_model):
    write(*questions(12, 20))
    batch("--kv-cache-memory-bytes", 3 * 9 * ModelConfig.read(tiny_model).cache.block_bytes, "--max-num-seqs", 8)
    assert sum(body_of(row)["usage"]["prompt_tokens_details"]["cached_tokens"] for row in rows()) == 12 * 19 * 256


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda how: how.name)
def test_after_a_kill_the_same_command_answers_each_line_once(batch, tiny_model, how):
    write(*(lines := questions(20, 20)))
    command = [sys.executable, "-m", "kvtide", "run-batch", "-i", "in.jsonl", "-o", "out.jsonl", "--model", tiny_model]
    with subprocess.Popen([*command, "--max-num-seqs", "1", "--threads", "1"], stderr=subprocess.PIPE) as process:
        while process.poll() is None and not (Path("out.jsonl").exists() and Path("out.jsonl").stat().st_size):
            time.sleep(0.005)
        process.send_signal(how)
        assert b"Traceback" not in process.stderr.read()
    before = Path("out.jsonl").read_bytes().split(b"\n")[:-1]
    assert 0 < len(before) < len(lines) and batch()[0] == 0
    assert [row["custom_id"] for row in rows()] == [json.loads(line)["custom_id"] for line in lines]
    assert set(before) < set(Path("out.jsonl").read_bytes().split(b"\n"))
