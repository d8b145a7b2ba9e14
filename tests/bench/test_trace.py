import gzip
import json

import pytest

from kvferry.bench.trace import TraceRequest, read_trace
from kvferry.errors import KVFerryError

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


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        path = tmp_path / "trace"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_trace(path, **options)

    return read


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_read_alike_however_they_were_saved(read, save):
    mooncake, azure = read(save(MOONCAKE)), read(save(AZURE))
    first = TraceRequest(0.0, 1030, 7, (0, 1, 2))
    assert mooncake.requests == [first, TraceRequest(1.5, 1024, 9, (0, 3))]
    assert azure.requests == [first, TraceRequest(1.5, 1024, 9, (3, 4))]
    assert (mooncake.has_prefixes, azure.has_prefixes) == (True, False)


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


def test_an_indented_array_is_read(read):
    assert read(json.dumps(RECORDS, indent=2)) == read(MOONCAKE)


def test_an_ambiguous_date_matters_only_if_times_do(read):
    text = AZURE.replace("2023-11-16", "01/02/2024")
    assert [each.input_tokens for each in read(text, timed=False).requests] == [1030, 1024]
    with pytest.raises(KVFerryError, match=r"line 2: the timestamp.*01/02/2024"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MOONCAKE + '\n{"input_length": 5', "line 4: not valid JSON"),
        (MOONCAKE + "[" * 100_000, "line 3: not valid JSON"),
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
    first, second = (request.prompt(vocab_size) for request in read(MOONCAKE).requests)
    assert (len(first), len(second)) == (1030, 1024)
    assert first.max() < vocab_size
    assert (first[:512] == second[:512]).all()
    assert first[512] != second[512]
