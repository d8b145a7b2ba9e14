import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvferry.errors import KVFerryError
from kvferry.replay import records
from kvferry.replay.trace import Trace

RECORDS = [
    {"timestamp": 500, "input_length": 1030, "output_length": 7, "hash_ids": [40, 41, 42]},
    {"timestamp": 2000, "input_length": 1024, "output_length": 9, "hash_ids": [40, 50]},
]
MOONCAKE = "".join(f"{json.dumps(record)}\n" for record in RECORDS)
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2023-11-16 18:17:03.2500000,1030,7\n"
    "2023-11-16 18:17:04.7500000,1024,9\n"
)
BURSTGPT = (
    "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "3,ChatGPT,1030,7,1037,Conversation log\n"
    "4.5,GPT-4,1024,9,1033,API log\n"
)
BAILIAN = "".join(
    json.dumps(record | {"chat_id": 0, "timestamp": time, "hash_ids": list(ids)}) + "\n"
    for record, time, ids in [
        (RECORDS[0], 61, range(65)),
        (RECORDS[1], 62.5, [0, 1, 2, 99, *range(4, 64)]),
    ]
)
CONVERSATION = {
    "block_size": 64,
    "requests": [
        {"t": 0, "in": 1030, "out": 7, "hash_ids": [*range(16)]},
        {"t": 1, "requests": [{"t": 0.5, "in": 1024, "out": 9, "hash_ids": [0, *range(21, 36)]}]},
    ],
}
WEKA = json.dumps(CONVERSATION)
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.strip().encode(),
    "upper case": lambda text: text.upper().encode(),
    "comment": lambda text: f"# exported today\n{text}".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def requests_of(path, **options):
    with Trace(path, **options) as trace:
        return list(trace)


def shared_tokens(first, second):
    pairs = zip(first.prompt(), second.prompt(), strict=False)
    return next((at for at, (a, b) in enumerate(pairs) if a != b), None)


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        path = tmp_path / "trace"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return requests_of(path, **options)

    return read


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_each_format_reads_alike_however_it_was_saved(read, save):
    for text, shared in [(MOONCAKE, 512), (BAILIAN, 48), (WEKA, 64), (AZURE, 0), (BURSTGPT, 0)]:
        first, second = read(save(text))
        assert (first.arrival_s, len(first.prompt()), first.output_tokens) == (0, 1030, 7)
        assert (second.input_tokens, second.output_tokens) == (1024, 9)
        assert (second.arrival_s, shared_tokens(first, second)) == (pytest.approx(1.5), shared)


def test_a_chat_id_does_not_make_mooncakes_format_bailians(read):
    assert read(MOONCAKE.replace('{"', '{"chat_id": 3, "')) == read(MOONCAKE)


def test_ids_are_equal_however_they_are_spelled(read):
    assert read(MOONCAKE.replace("[40, 50]", '["40", 50.0]')) == read(MOONCAKE)
    assert shared_tokens(*read(MOONCAKE.replace("40", '"a9f"'))) == 512


def test_rows_are_sorted_by_time_only_if_times_are_read(read):
    text = "".join(reversed(MOONCAKE.splitlines(keepends=True)))
    assert [each.input_tokens for each in read(text)] == [1030, 1024]
    assert [each.input_tokens for each in read(text, timed=False)] == [1024, 1030]


@pytest.mark.parametrize(("scope", "shared"), [("local", 0), ("global", 64)])
def test_the_conversations_of_a_folder_are_interleaved(tmp_path, scope, shared):
    for name, length in (("a.json", 100), ("b.JSON", 101)):
        turns = [{"t": t, "in": length, "hash_ids": [1]} for t in (0, 7200)]
        (tmp_path / name).write_text(json.dumps({"hash_id_scope": scope, "requests": turns}))
    (tmp_path / "README.md").write_text("Two conversations.")
    (tmp_path / "._a.json").write_bytes(b"\0\5\26\7")
    first, second, third, _ = requests_of(tmp_path, timed=False)
    assert first.input_tokens == third.input_tokens != second.input_tokens
    assert (shared_tokens(first, second), shared_tokens(first, third)) == (shared, 64)


def test_a_folder_names_its_broken_file_or_that_it_has_none(tmp_path):
    with pytest.raises(KVFerryError, match="no WEKA conversations"):
        Trace(tmp_path)
    (tmp_path / "a.json").write_text(WEKA[:-5])
    with pytest.raises(KVFerryError, match=r"a\.json, line 1: not valid JSON"):
        Trace(tmp_path)


def test_a_pipe_can_be_played_twice():
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as pipe:
        pipe.write(MOONCAKE)
        pipe.close()
        with Trace(Path(f"/dev/fd/{reader}")) as trace:
            assert len(list(trace)) == len(list(trace)) == 2


def test_objects_and_line_numbers_carry_over_from_one_read_to_the_next(read):
    many = RECORDS * 1000
    assert read(json.dumps(many, indent=2)) == read(MOONCAKE * 1000)
    conversation = CONVERSATION | {"requests": CONVERSATION["requests"] * 500}
    assert read(json.dumps(conversation, indent=2)) == read(json.dumps(conversation))
    with pytest.raises(KVFerryError, match="line 2001: "):
        read(MOONCAKE * 1000 + "{}")
    with pytest.raises(KVFerryError, match="line 106001: "):
        read("\n" * 100_000 + AZURE * 2000 + "1,2")


@pytest.mark.parametrize(
    ("start", "filler", "message"),
    [
        (MOONCAKE + '{"note": "', "x", "line 3: this line is longer than the limit"),
        (AZURE, "7", "line 4: this line is longer than the limit"),
        (MOONCAKE + '{"hash_ids": [', "1,\n", "line 3: the object that starts here is longer"),
        (AZURE, ",\n", "empty rows and comments go on past the limit"),
    ],
    ids=["json", "csv", "object", "blank"],
)
def test_a_gzip_bomb_is_refused_at_the_limit(read, monkeypatch, start, filler, message):
    monkeypatch.setattr(records, "MAX_LINE_CHARS", 1 << 18)
    bomb = gzip.compress(start.encode()) + gzip.compress(filler.encode() * 2**20) * 4096
    with pytest.raises(KVFerryError, match=message):
        read(bomb)


def test_memory_does_not_grow_with_the_rows(tmp_path):
    # The peak in /proc starts anew at exec, which that of getrusage does not.
    script = """
import re, sys
from pathlib import Path
from kvferry.replay.trace import Trace
for path in sys.argv[1:]:
    with Trace(Path(path)) as trace:
        sum(1 for _ in trace)
    print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""
    paths = {count: tmp_path / f"{count}.jsonl" for count in (1000, 9000)}
    for count, path in paths.items():
        ids = ([*range(row * 128, (row + 1) * 128)] for row in range(count))
        path.write_text("\n".join(json.dumps({"input_length": 2**16, "hash_ids": i}) for i in ids))
    output = subprocess.check_output([sys.executable, "-c", script, *paths.values()], timeout=120)
    few_kib, many_kib = map(int, output.split())
    assert many_kib - few_kib < 2000, "the ids of the further rows alone take 8,000 KiB"


def test_distinct_tokens_are_estimated_closely(tmp_path):
    rows = ({"input_length": 2**16, "hash_ids": [row % 500, *range(127)]} for row in range(1000))
    (path := tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    with Trace(path) as trace:
        assert trace.distinct_tokens == pytest.approx(500 * 2**16, rel=0.06)


@pytest.mark.parametrize(
    "text",
    [
        AZURE.replace(",", ";"),
        AZURE.replace(",", "\t"),
        AZURE.replace(",", " | "),
        "My export\n" + AZURE + ",,\n",
        AZURE.replace("ContextTokens", "context tokens").replace("1030", '"1,030"'),
        AZURE.replace("1030", "1030.0").replace("1024", "1.024e3"),
    ],
)
def test_other_spellings_of_a_table(read, text):
    assert read(text) == read(AZURE)


def test_a_decimal_comma_is_read_unless_it_could_mark_thousands(read):
    text = BURSTGPT.replace(",", ";")
    assert read(text.replace("4.5", "4,5")) == read(BURSTGPT)
    with pytest.raises(KVFerryError, match=r"line 3: the timestamp must be seconds.*'4,500'"):
        read(text.replace("4.5", "4,500"))


def test_an_indented_array_is_read(read):
    assert read(json.dumps(RECORDS, indent=2)) == read(MOONCAKE)


def test_an_ambiguous_date_matters_only_if_times_do(read):
    text = AZURE.replace("2023-11-16", "01/02/2024")
    assert [each.input_tokens for each in read(text, timed=False)] == [1030, 1024]
    with pytest.raises(KVFerryError, match=r"line 2: the timestamp.*01/02/2024"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MOONCAKE + '\n{"input_length": 5', "line 4: not valid JSON"),
        (MOONCAKE + "[" * 100_000, "line 3: not valid JSON"),
        ('\n{"requests": [\n{"in": 1},\n{"in" 2}\n]}', "line 2: not valid JSON.*on line 4"),
        ('{"requests": [\n{"in": 1},\n', "line 1: not valid JSON.*at the end of the file"),
        (MOONCAKE + "7", "line 3: expected an object"),
        (MOONCAKE + '{"hash_ids": []}', "line 3: input_length is missing"),
        (MOONCAKE.replace("1024", "-3"), "line 2: the input length.*-3"),
        (MOONCAKE.replace("1024", "true"), "line 2: the input length"),
        (MOONCAKE.replace("1024", "99999999999"), "line 2: the input length"),
        (MOONCAKE.replace("1024", "9000"), "line 2: 9000 tokens need 18 hash_ids"),
        (MOONCAKE.replace("[40, 50]", "[[40], 50]"), "line 2: hash_ids must be"),
        (AZURE.replace("1024", "1.024"), "line 3: the input length.*1.024"),
        (AZURE.replace("1024", "1,024"), "line 3: expected 3 columns, not 4"),
        (AZURE + "Total,2054,16", "line 4: the timestamp.*Total"),
        (BAILIAN.replace("1024", "9000"), "line 2: 9000 tokens need 563 hash_ids of 16"),
        (WEKA.replace("1024", "9000"), "line 1: request 2: request 1: 9000 tokens need 141"),
        (WEKA.replace('"in": 1030, ', ""), 'request 1: it has neither "in"'),
        (WEKA.replace(": 64", ": 0"), "block_size must be from 1"),
        ('{"requests": 3}', "requests must be a list"),
        ('{"requests": []}', "holds no requests"),
        (json.dumps(RECORDS)[:-1], "ends before its array is closed"),
        (BURSTGPT.replace("4.5", "#N/A"), "line 3: the timestamp.*#N/A"),
        ("", "holds no requests"),
        ("a,b\n1,2", "holds no requests"),
        (gzip.compress(AZURE.encode())[:-9], "cannot read"),
    ],
    ids=lambda value: repr(value)[-30:] if isinstance(value, str) else "cut short",
)
def test_what_is_broken_is_named(read, text, message):
    with pytest.raises(KVFerryError, match=message):
        read(text, timed=False)


@pytest.mark.parametrize("vocab_size", [1000, 2**32])
def test_prompts_share_what_the_ids_share(read, vocab_size):
    first, second = (request.prompt(vocab_size) for request in read(MOONCAKE))
    assert (len(first), len(second)) == (1030, 1024)
    assert first.max() < vocab_size
    assert (first[:512] == second[:512]).all()
    assert first[512] != second[512]
