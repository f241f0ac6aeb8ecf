import json
import os
from pathlib import Path

import pytest

from pdctl.bench.workloads import datasets
from pdctl.bench.workloads.datasets import read_dataset
from pdctl.errors import BadInputError

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-05-13 23:59:58.5000000,1200,10
2024-05-13 23:59:59.0000000,30,8
2024-05-14 00:00:01.7500000,110,27
"""
EXPECTED = [(0, 1200, 10), (0.5, 30, 8), (3.25, 110, 27)]
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="trace.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_dataset(tmp_path / name)

    return read


def rows(workload):
    return [(round(request.at, 3), request.input_len, request.output_len) for request in workload.requests]


def with_times(*times):
    lines = (f'"{time}",{i},{o}\n' for time, (_, i, o) in zip(times, EXPECTED, strict=True))
    return AZURE.splitlines(keepends=True)[0] + "".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n"),
        AZURE.replace(",", "\t").upper(),
        f"```csv\n{AZURE}# the end\n```\n",
        "sep=;\n" + AZURE.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        "Requests, May\n\n" + AZURE.replace("\n", "\n,,\n\n"),
        "\n".join(",".join(line.split(",")[::-1]) for line in AZURE.splitlines()),
        "\n".join([AZURE.splitlines()[0], *AZURE.splitlines()[:0:-1]]),
        AZURE.replace("1200", '"1,200"').replace(",30,", ", 30.0 ,"),
        with_times("2024-05-13T23:59:58.5Z", "2024-05-14T01:59:59+02:00", "2024-05-14T00:00:01.75Z"),
        with_times("5/13/2024 11:59:58.5 PM", "5/13/2024 11:59:59 PM", "5/14/2024 12:00:01.75 AM"),
        with_times("30.06.2024 23:59:58,5", "30.06.2024 23:59:59", "01.07.2024 00:00:01,75"),
        with_times("13 May 2024 23:59:58.5", "13 May 2024 23:59:59", "14 May 2024 00:00:01.75"),
        with_times(1715644798.5, 1715644799, 1715644801.75),
        with_times(1715644798500, 1715644799000, 1715644801750),
        with_times(*(45425 + seconds / 86400 for seconds in (1, 1.5, 4.25))),
    ],
)
def test_azure_as_people_save_it(read, text):
    assert rows(read(text)) == EXPECTED


def test_utf_16(read):
    assert rows(read(AZURE, encoding="utf-16")) == EXPECTED


def test_burstgpt_leaves_out_failed_requests(read):
    trace = read(
        BURSTGPT + "5,ChatGPT,472,18,490,API log\n45,GPT-4,9,0,9,API log\n118.5,GPT-4,7,2,9,API log\n"
    )
    assert rows(trace) == [(0, 472, 18), (113.5, 7, 2)]
    assert "left out 1" in trace.notes[0]


def test_mooncake_keeps_its_shared_blocks(read):
    lines = [
        {"timestamp": 100, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]},
        {"timestamp": 1600, "input_length": 512, "output_length": 6, "hash_ids": [0]},
    ]
    resaved = json.dumps(lines).replace("[0, 1]", '[0.0, "1"]')
    for text in ("\n\n".join(map(json.dumps, lines)), json.dumps(lines, indent=2), f"```\n{resaved}\n```"):
        trace = read(text, "trace.jsonl")
        assert rows(trace) == [(0, 600, 5), (1.5, 512, 6)]
        assert [request.prefix for request in trace.requests] == [((0, 512), (1, 88)), ((0, 512),)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + AZURE.replace(",30,", ",many,"), "line 5: contexttokens 'many' is not a number"),
        (AZURE.replace(",30,", ",-30,"), "line 3"),
        (AZURE.replace(",30,", ",30.5,"), "line 3.*whole number"),
        (AZURE.replace(",30,", ",1e30,"), "line 3.*up to"),
        (AZURE.replace(",30,8", ",30"), "line 3: generatedtokens is missing"),
        (AZURE.replace("1200", "1,200"), "line 2: more cells"),
        (AZURE.replace("2024-05-14", "soon"), "line 4.*not a date"),
        (with_times("01/02/2024 23:59:58", "01/02/2024 23:59:59", "02/02/2024 0:00:01"), "line 4.*day/month"),
        (with_times("59:58.5", "59:59.0", "00:01.7"), "line 2.*lost its date"),
        (with_times("1,500", "2,000", "4,750"), "line 2.*thousands or a fraction"),
        (with_times(1, "#VALUE!", 3), "line 3: timestamp '#VALUE!' is not a number"),
        ("a,b\n1,2\n", "no header row"),
        (AZURE.splitlines()[0], "no requests"),
        ('{"timestamp": 0, "input_length": 1, "output_length": 1}\n\n{"timestamp": ', "line 3: not JSON"),
        ('{"prompt": "a"}\n{"question": "b"}', "line 2: no prompt"),
        ('{"prompt": "a", "max_tokens": 0}', "line 1: the output length"),
        ('{"prompt": "\\ud800"}', "line 1"),
        ('{"prompt": ' + "[" * 100_000, "line 1: not JSON"),
        ("PK\x03\x04", "spreadsheet"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named(read, text, message):
    with pytest.raises(BadInputError, match=message):
        read(text, "data.txt")


def test_only_the_head_of_a_huge_trace_is_read(read, monkeypatch):
    monkeypatch.setattr(datasets, "HEAD_BYTES", len(AZURE) - 2)
    trace = read(AZURE)
    assert rows(trace) == EXPECTED[:2]
    assert "only the first 2 rows" in trace.notes[0]


def test_prompts(read):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    lines = [{"Prompt": 'Is "input_length" a key?', "output_tokens": 7}, {"messages": chat}, {"prompt": " "}]
    found = read("\r\n".join(map(json.dumps, lines)), "prompts.jsonl").requests
    expected = [('Is "input_length" a key?', 7), ("Be brief.\n\nWhy?", 128)]
    assert [(request.text, request.output_len) for request in found] == expected


def test_sharegpt_takes_the_first_exchange(read):
    turns = [("gpt", "Hello."), ("human", "Hi"), ("gpt", "a" * 80), ("human", "More")]
    talks = [{"conversations": [{"from": who, "value": text} for who, text in turns]}, {"conversations": []}]
    (request,) = read(json.dumps(talks, indent=1), "sharegpt.json").requests
    assert (request.text, request.output_len) == ("Hi", 20)


def test_the_published_traces(shared):
    found = {path.name: read_dataset(path) for path in (shared / "traces").glob("*.head300.*")}
    assert [len(trace.requests) for trace in found.values()] == [300] * 4
    assert rows(found["AzureLLMInferenceTrace_conv.head300.csv"])[1] == (4.315, 396, 109)
    for request in found["mooncake_synthetic_trace.head300.jsonl"].requests:
        assert sum(tokens for _, tokens in request.prefix) == request.input_len


def test_prompts_that_state_their_length_are_no_trace(read):
    (request,) = read('{"prompt": "Hello", "input_length": 1}', "prompts.jsonl").requests
    assert request.text == "Hello"


def through_a_pipe(text):
    reading, writing = os.pipe()
    os.write(writing, text.encode())
    os.close(writing)
    try:
        return read_dataset(Path(f"/dev/fd/{reading}"))
    finally:
        os.close(reading)


def test_a_pipe_is_read_from_its_start(monkeypatch):
    assert rows(through_a_pipe(AZURE)) == EXPECTED
    assert len(through_a_pipe('{"prompt": "a"}\n' * 3).requests) == 3
    monkeypatch.setattr(datasets, "HEAD_BYTES", 20)
    with pytest.raises(BadInputError, match="is a pipe of over"):
        through_a_pipe('{"prompt": "a"}\n' * 3)


def test_prompts_are_read_beyond_the_head(read, monkeypatch):
    monkeypatch.setattr(datasets, "HEAD_BYTES", 20)
    assert len(read('{"prompt": "a"}\n' * 3, "prompts.jsonl").requests) == 3
