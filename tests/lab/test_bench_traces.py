import json

import pytest

from kvtide.lab.bench.workloads.arrivals import Arrivals, poisson_arrivals
from kvtide.lab.bench.workloads.prompts import Prompts
from kvtide.lab.bench.workloads.traces import TraceRequest, read_trace
from kvtide.support.errors import KvtideError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 18:15:46.2500000,374,44\n2023-11-16 18:15:50.7500000,1396,109\n"
MOONCAKE = '{"timestamp": 500, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n'


def read(tmp_path, content, name="trace"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n"),
        AZURE.replace(",", ";").replace(".", ",").replace("1396", "1.396"),
        AZURE.replace(",", "\t").encode("utf-16"),
        AZURE.lower(),
        AZURE.replace("374,44", "3.74E+02,4.40E+01").replace("1396", "1.396e3"),
        AZURE.replace(",", ";").replace("374", "3,74E+02").replace("1396", "1,39600E+03"),
        AZURE.replace("ContextTokens", '"Context Tokens"').replace("1396", '"1,396"'),
        "sep=;\nNovember\n\n" + AZURE.replace(",", ";") + ";;\n",
        AZURE.replace("2023-11-16 18:", "11/16/2023 6:").replace("00000,", " PM,"),
        "GeneratedTokens,Note,TIMESTAMP,ContextTokens\n109,,2023-11-16T18:15:50.5Z,1396\n44,x,2023-11-16T18:15:46Z,374",
    ],
)
def test_an_azure_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == [TraceRequest(0, 374, 44), TraceRequest(4.5, 1396, 109)]


def test_a_mooncake_trace_counts_in_milliseconds(tmp_path):
    content = "\ufeff" + MOONCAKE.replace("500", "2000").replace("600", "600.0") + "\r\n" + MOONCAKE
    assert read(tmp_path, content) == [TraceRequest(0, 600, 5, (0, 1)), TraceRequest(1.5, 600, 5, (0, 1))]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", ", line 1: found no header"),
        (HEADER, " holds no requests"),
        (AZURE + "2023-11-16 18:15:51,12\n", ", line 4: 2 cells"),
        (AZURE + "2023-11-16 18:15:51,1,200,7\n", ", line 4: 4 cells"),
        (AZURE + "\n2023-11-16 18:15:51,-12,7\n", ", line 5: cannot read '-12'"),
        (AZURE + "2023-11-16 18:15:51,99999999999,7\n", ", line 4: 99,999,999,999 tokens is over"),
        (AZURE + "2023-11-16 18:15:51,1.31E+03,7\n", ", line 4: '1.31E+03' has lost its last digits"),
        (AZURE + "2023-11-16 18:15:51,3.745E+02,7\n", ", line 4: cannot read '3.745E+02'"),
        (AZURE + "15:51.2,12,7\n", ", line 4: '15:51.2' is not a date"),
        (AZURE + "01/02/2023 18:15:51,12,7\n", ", line 4: '01/02/2023 18:15:51' could be day first"),
        (MOONCAKE + MOONCAKE[:30], ", line 2: not a complete JSON object"),
        (MOONCAKE + MOONCAKE.replace("output_", "out_"), ", line 2: output_length: Field required"),
        (MOONCAKE + MOONCAKE.replace("[0, 1]", "[0]"), ", line 2: 1 hash_ids for an input_length of 600"),
    ],
)
def test_a_malformed_trace_names_its_file_and_line(tmp_path, content, words):
    with pytest.raises(KvtideError) as error:
        read(tmp_path, content)
    assert str(error.value).startswith(f"{tmp_path / 'trace'}{words}")


def test_scaled_prompts_share_exactly_the_blocks_that_the_trace_shares():
    load = Arrivals([TraceRequest(0, 1280, 160, (0, 1, 2)), TraceRequest(1, 1536, 1, (0, 1, 3))]).scaled(1 / 16)
    prompts = Prompts(0, "run", 20_000)
    first, second = (prompts.for_request(request, load.block_tokens).tolist() for request in load.requests)
    assert (len(first), len(second)) == (80, 96)
    assert [request.output_length for request in load.requests] == [10, 1]
    assert first[:64] == second[:64]
    assert first[64] != second[64]


def test_a_limit_takes_whole_conversations(tmp_path):
    lines = [
        {"timestamp": 100 * turn + chat, "input_length": 512 * (2 + turn), "output_length": 1, "hash_ids": ids}
        for turn in range(3)
        for chat in range(20)
        for ids in [[0, *range(10 * chat + 1, 10 * chat + turn + 2)]]
    ]
    chosen = Arrivals(read(tmp_path, "\n".join(map(json.dumps, lines)))).limited(7).requests
    assert [len(request.hash_ids) for request in chosen] == [2, 2, 3, 3, 4, 4]
    assert len({request.hash_ids[1] for request in chosen}) == 2


def test_clipping_cuts_the_prompt_before_the_output():
    load = Arrivals([TraceRequest(0, *lengths) for lengths in ((60, 40), (500, 20), (10, 500), (500, 500))]).clipped(
        100
    )
    assert [(r.input_length, r.output_length) for r in load.requests] == [(60, 40), (80, 20), (10, 90), (50, 50)]


def test_poisson_arrivals_are_repeatable_and_stretch_to_the_rate():
    load = poisson_arrivals(50, 8, 8, seed=1)
    assert load == poisson_arrivals(50, 8, 8, seed=1) != poisson_arrivals(50, 8, 8, seed=2)
    assert load.duration_s * load.time_scale_for(7) == pytest.approx(7)
