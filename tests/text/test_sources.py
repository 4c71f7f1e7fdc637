import bz2
import gzip
import json
import lzma
import os
import zipfile
from dataclasses import replace

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omniquant.errors import OmniQuantError
from omniquant.text import get_public_source_name, normalize_sources, sources, streams
from omniquant.text.sources import open_source

TEXTS = ["First line\nsecond line", "Grüße, 世界 \u2028 \x85 end"]
RECORDS = [{"id": 1, "text": text} for text in TEXTS]
CHAT = [{"role": "user", "content": "Hi there"}, {"role": "assistant", "content": "Hello"}]
JSON_LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def read_bodies(source, purpose="calibration"):
    return [document.body for document in open_source(str(source), purpose).iter_documents()]


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("my notes.TXT", TEXTS[0] + TEXTS[1], [TEXTS[0] + TEXTS[1]]),
        ("a.JSONL", "\n" + JSON_LINES.replace("}\n", "}\n \n\n") + "\n\n", TEXTS),
        ("notepad.jsonl.txt", JSON_LINES, TEXTS),
        ("lines.json", JSON_LINES, TEXTS),
        ("records.json", json.dumps(RECORDS, indent=2), TEXTS),
        ("records.jsonl", json.dumps(RECORDS), TEXTS),
        ("strings.json", json.dumps(TEXTS) + "\n", TEXTS),
        ("one.json", json.dumps(RECORDS[0], indent=2), TEXTS[:1]),
        ("wrapped.json", json.dumps({"version": 1, "data": RECORDS}), TEXTS),
        ("chat.json", json.dumps(CHAT), [CHAT]),
        ("joined.jsonl", '"a"\n\ufeff"b"', ["a", "b"]),
        ("a.csv", f'id,text\n1,"{TEXTS[0]}"\n\n,\n2,"{TEXTS[1]}"\n', TEXTS),
        ("semicolons.csv", f'sep=;\n Text ;id;\n"{TEXTS[0]}";1;\n{TEXTS[1]};2;', TEXTS),
        ("spaces.csv", f'id, text\n1, "{TEXTS[0]}"\n2, "{TEXTS[1]}"', TEXTS),
        ("a.tsv", f'id\ttext\n1\t"{TEXTS[0]}"\n2\t{TEXTS[1]}', TEXTS),
        ("column.csv", 'text\nNA\n007\n a, b\n"say ""c"""', ["NA", "007", " a, b", 'say "c"']),
        ("pairs.csv", "prompt,completion\nHi there,Hello", [CHAT]),
        ("chat.csv", 'messages\n"' + json.dumps(CHAT).replace('"', '""') + '"', [CHAT]),
    ],
    ids=lambda value: value if "." in value else "",
)
def test_source_accepts_file_format_variants(tmp_path, name, content, expected, newline, encoding):
    (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
    assert read_bodies(tmp_path / name) == expected


CONTENT_PARTS = [
    {"type": "text", "text": "Hi "},
    {"type": "image"},
    {"type": "text", "text": "there"},
]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "text": "a summary"},
        {"Messages": [message | {"tool_calls": None} for message in CHAT]},
        {"instruction": "Hi there", "input": "", "output": "Hello"},
        {"instruction": "Hi there", "context": None, "response": "Hello"},
        {"prompt": "Hi there", "completion": "Hello"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"question": "Hi there", "answer": "Hello"},
        {"input": "Hi there", "output": "Hello"},
        {"messages": [{"role": "User", "content": CONTENT_PARTS}, CHAT[1]]},
        {
            "conversations": [
                {"from": "human", "value": "Hi there"},
                {"from": "gpt", "value": "Hello"},
            ]
        },
    ],
)
def test_source_accepts_conversation_formats(tmp_path, record):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert read_bodies(tmp_path / "a.jsonl") == [CHAT]


def test_source_accepts_mixed_parquet(tmp_path):
    rows = [{"text": "plain", "messages": None}, {"text": None, "messages": CHAT}]
    write_parquet(tmp_path / "a.parquet", rows)
    assert read_bodies(tmp_path / "a.parquet") == ["plain", CHAT]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b}\n', "line 3 is not valid JSON"),
        ("a.json", b'\n[\n{"text": "a"},\n{"text" "b"}]', "line 4 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', r"line 2 requires .*\['body'\]"),
        ("a.jsonl", b'{"text": 7}', "line 1 requires a string"),
        ("a.jsonl", b"7", "line 1 is neither"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1 has a message without"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1 contains an unpaired"),
        ("a.jsonl", b"[" * 100_000, "too deeply nested"),
        ("a.jsonl", b'{"text": "a", "b": %s}' % (b"[" * 64 + b"]" * 64), "limit is 64 levels"),
        ("a.txt", "a\nGrüße".encode("latin-1"), "line 2 is not UTF-8"),
        ("a.txt", "Hello".encode("utf-16-le"), "line 1 contains a NUL"),
        ("a.jsonl", gzip.compress(JSON_LINES.encode(), mtime=0), r"extension such as \.gz"),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode(), mtime=0)[:-12], "complete"),
        ("a.jsonl.zst", pyarrow.compress(JSON_LINES.encode(), "zstd", True)[:-5], "complete"),
        ("a.txt.xz", b"text", "extension matches"),
        ("a.jsonl.gz", gzip.compress(b'"a"\n"b', mtime=0), "line 2 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}', "line 1 requires"),
        ("a.jsonl", b'[{"role": "user", "content": [{"type": "tool_use"}]}]', "type 'tool_use'"),
        (
            "a.jsonl",
            b'[{"role": "assistant", "content": "", "tool_calls": [1]}]',
            "function `name`",
        ),
        ("a.csv", b"", "is empty"),
        ("a.csv", b"Report\n\nid,text\n1,a\n", r"line 1 \('Report'\) is not a header"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c, d\n', "line 4 has 3 cells, but the header has 2"),
        ("a.csv", b"text,id\nfirst\nsecond,1\n", "line 2 has 1 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2 is not valid CSV"),
        ("a.csv", b"text,Text\na,b\n", "several columns named text"),
        ("a.csv", b"messages\n[{'role': 'user'}]\n", "line 2 has a string in `messages`"),
        ("a.xlsx", b"PK", "save it as CSV"),
        ("a.pdf", b"%PDF-1.4", "save it as UTF-8 text"),
        ("a.tar.gz", gzip.compress(b"a", mtime=0), "extract it"),
        ("a.zip", b"text", "intact"),
        ("a.parquet", b"text", "not a Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_source_rejects_invalid_file_in_one_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OmniQuantError, match=message) as exc_info:
        read_bodies(tmp_path / name)
    assert name in str(exc_info.value)
    assert "\n" not in str(exc_info.value)


def test_source_enforces_nesting_and_line_limits(tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_text('{"text": "a", "b": ' + "[" * 63 + "]" * 63 + "}")
    assert read_bodies(file) == ["a"]
    file.write_text('"a"\n"' + "a" * streams.MAX_RECORD_CHARACTERS + '"')
    with pytest.raises(OmniQuantError, match="line 2 is longer than the limit of 16,777,216"):
        read_bodies(file)


@pytest.mark.parametrize("source", ["data/train.jsonl", "./data/x", "wikitext", "", "~nobody9/x"])
def test_source_rejects_mistyped_path_without_hub_request(source):
    with pytest.raises(OmniQuantError, match="There is no file"):
        read_bodies(source)


@pytest.fixture
def dataset_directory(tmp_path):
    for split in ("train", "validation"):
        rows = [{"text": f"{split} {row}"} for row in range(3)]
        write_parquet(tmp_path / "data" / f"{split}.parquet", rows)
    return tmp_path


def test_dataset_split_depends_on_purpose(dataset_directory):
    assert read_bodies(dataset_directory) == ["train 0", "train 1", "train 2"]
    assert read_bodies(dataset_directory, "evaluation")[0] == "validation 0"
    assert read_bodies(f"{dataset_directory}::train", "evaluation")[0] == "train 0"
    with pytest.raises(OmniQuantError, match=r"no split test; .* train, validation"):
        read_bodies(f"{dataset_directory}::test")
    with pytest.raises(OmniQuantError, match="Cannot read the dataset"):
        read_bodies(f"{dataset_directory}:french")


def redirect_corpus(monkeypatch, corpus, directory):
    local_specs = {
        purpose: replace(spec, path=str(directory))
        for purpose, spec in sources.CORPORA[corpus].items()
    }
    monkeypatch.setitem(sources.CORPORA, corpus, local_specs)


def test_wikitext2_joins_rows_including_blank_ones(tmp_path, monkeypatch):
    write_parquet(tmp_path / "train.parquet", [{"text": "other"}])
    write_parquet(
        tmp_path / "test.parquet", [{"text": text} for text in ["", " = A = \n", "", "b"]]
    )
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: wikitext-2-raw-v1\n  data_files:\n"
        "  - {split: train, path: train.parquet}\n  - {split: test, path: test.parquet}\n---\n"
    )
    redirect_corpus(monkeypatch, "wikitext2", tmp_path)
    assert read_bodies("WikiText2", "evaluation") == ["\n\n = A = \n\n\n\n\nb"]
    assert read_bodies("wikitext2") == ["other"]


def test_c4_reads_first_rows_of_one_shard(tmp_path, monkeypatch):
    (tmp_path / "en").mkdir()
    rows = "\n".join(json.dumps({"text": f"page {row}"}) for row in range(1200))
    (tmp_path / "en/c4-validation.00000-of-00008.json.gz").write_bytes(gzip.compress(rows.encode()))
    redirect_corpus(monkeypatch, "c4", tmp_path)
    assert read_bodies("c4", "evaluation") == [f"page {row}" for row in range(1100)]


def test_ptb_joins_sentences(tmp_path, monkeypatch):
    rows = [{"sentence": "a b"}, {"sentence": "c"}]
    write_parquet(tmp_path / "penn_treebank/validation/0000.parquet", rows)
    redirect_corpus(monkeypatch, "ptb", tmp_path)
    assert read_bodies("ptb", "evaluation") == ["a b\n\nc"]


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".gz", gzip.compress),
        (".GZ", gzip.compress),
        (".bz2", bz2.compress),
        (".xz", lzma.compress),
        (".zst", lambda content: pyarrow.compress(content, "zstd", asbytes=True)),
    ],
)
def test_source_reads_every_frame_of_compressed_file(tmp_path, suffix, compress):
    path = tmp_path / f"a [1]::b.jsonl{suffix}"
    content = JSON_LINES.encode()
    path.write_bytes(compress(content[:10]) + compress(content[10:]))
    assert read_bodies(path) == TEXTS


def test_source_reads_pipe_repeatedly():
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(write_descriptor, "w") as pipe:
        pipe.write("piped")
    with os.fdopen(read_descriptor):
        source = open_source(f"/dev/fd/{read_descriptor}", "calibration")
        assert [next(source.iter_documents()).body for _ in range(2)] == ["piped", "piped"]


def test_source_reads_alpaca_input_system_prompt_and_history(tmp_path):
    record = {"instruction": "Add", "input": "1 + 1", "output": 2, "system": "Be brief"}
    (tmp_path / "a.json").write_text(json.dumps(record | {"history": [["Hi there", "Hello"]]}))
    expected = [
        {"role": "system", "content": "Be brief"},
        *CHAT,
        {"role": "user", "content": "Add\n\n1 + 1"},
        {"role": "assistant", "content": "2"},
    ]
    assert read_bodies(tmp_path / "a.json") == [expected]


def test_source_logs_null_records_and_ignored_fields_once(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(
        '{"text": "a", "title": "t", "id": 1}\n{"text": null}\nnull\n{"text": NaN}\n'
        '{"prompt": null, "completion": null}\n{"text": "b", "title": "u"}'
    )
    source = open_source(str(tmp_path / "a.jsonl"), "calibration")
    for _ in range(2):
        assert [document.body for document in source.iter_documents()] == ["a", "b"]
    assert capsys.readouterr().err.splitlines() == [
        f"Ignoring 'title', first seen in {tmp_path}/a.jsonl, line 1.",
        f"Skipped records without text: 4, from {tmp_path}/a.jsonl, line 2.",
    ]


TIDE_FUNCTION = {"name": "get_tide", "arguments": {"port": "Dover"}}
TIDE_CALL = {"type": "function", "function": TIDE_FUNCTION}
TOOL_CHAT = [
    {"role": "assistant", "content": "", "tool_calls": [TIDE_CALL]},
    {"role": "tool", "content": '{"hour": 9}'},
]


@pytest.mark.parametrize(
    "messages",
    [
        TOOL_CHAT,
        [
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"function": TIDE_FUNCTION | {"arguments": '{"port": "Dover"}'}}],
            },
            {"role": "tool", "content": {"hour": 9}},
        ],
        [
            {"role": "assistant", "function_call": TIDE_FUNCTION},
            {"role": "function", "content": '{"hour": 9}'},
        ],
        [
            {"from": "function_call", "value": json.dumps(TIDE_FUNCTION)},
            {"from": "observation", "value": '{"hour": 9}'},
        ],
    ],
)
def test_source_normalizes_tool_calls(tmp_path, messages):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    assert read_bodies(tmp_path / "a.jsonl") == [TOOL_CHAT]


def test_source_removes_null_keys_that_parquet_adds(tmp_path):
    call = {"type": "function", "function": {"name": "get_time", "arguments": {"zone": "UTC"}}}
    chats = [TOOL_CHAT, [{"role": "assistant", "content": "", "tool_calls": [call]}], CHAT]
    write_parquet(tmp_path / "a.parquet", [{"messages": messages} for messages in chats])
    assert read_bodies(tmp_path / "a.parquet") == chats


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(streams, "MAX_RECORD_CHARACTERS", 300)
    monkeypatch.setattr(streams, "_CHUNK_CHARACTERS", 7)


@pytest.mark.usefixtures("small_buffers")
def test_source_streams_json_list_like_json_loads(tmp_path):
    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(
        texts=st.lists(st.text('a"\\],\né', min_size=1, max_size=12), min_size=20, max_size=30),
        indent=st.none() | st.just(1),
        version=st.none() | st.floats(allow_nan=False),
    )
    def check_texts(texts, indent, version):
        records = [{"text": text, "score": 1.5e-7} for text in texts]
        content = records if version is None else {"v": version, "data": records, "w": version}
        (tmp_path / "a.json").write_text(json.dumps(content, indent=indent))
        assert read_bodies(tmp_path / "a.json") == texts

    check_texts()


@pytest.mark.usefixtures("small_buffers")
@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ('{"text":\n oops}]', "line 53 is not valid JSON"),
        ('{"text":\n oops},' + '"a",\n' * 100 + '"a"]', "line 53 is not valid JSON"),
        ('"a" "b"]', "line 52 is not valid JSON"),
        ('"a"', "line 52 is not valid JSON"),
        ('"a"]\n[]', r"line 53 is not valid JSON \(Extra data"),
        ('"' + "a" * 400 + '"]', "the record in line 52 is longer than the limit"),
    ],
    ids=range(6),
)
def test_source_reports_line_in_streamed_json_list(tmp_path, ending, message):
    (tmp_path / "a.json").write_text("[\n" + '{"text": "a"},\n' * 50 + ending)
    with pytest.raises(OmniQuantError, match=message):
        read_bodies(tmp_path / "a.json")


MIXED_FILES = {
    "chapter-one.txt": b"one\ntwo",
    "logo.png": b"\x89PNG",
    "more/b.csv": b"text\nthree",
    "more/c.jsonl.gz": gzip.compress(b'"four"'),
    "README.md": b"About this directory",
    "training-plan.txt": b"five",
    ".hidden/d.txt": b"hidden",
}


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


@pytest.mark.parametrize("purpose", ["calibration", "evaluation"])
@pytest.mark.parametrize("name", ["notes [1]", "notes.zip"])
def test_directory_reads_all_data_files_and_lists_others(tmp_path, capsys, name, purpose):
    if name.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for member, content in MIXED_FILES.items():
                archive.writestr(member, content)
    else:
        write_files(tmp_path / name, MIXED_FILES)
        (tmp_path / name / "more/cycle").symlink_to(tmp_path / name)
    assert read_bodies(tmp_path / name, purpose) == ["one\ntwo", "three", "four", "five"]
    assert "not a data file: README.md, logo.png." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [
        ("train.jsonl", "test.jsonl"),
        ("chats_train_v2.jsonl", "chats_eval_v2.jsonl"),
        ("Train/a.txt", "val/a.txt"),
        ("wiki.train.txt", "wiki.valid.txt"),
        ("training_data.txt", "test-00001-of-00002.txt"),
        ("eval/train.jsonl", "eval/test.jsonl"),
    ],
)
def test_directory_keeps_train_and_test_files_apart(tmp_path, capsys, train_name, test_name):
    write_files(tmp_path, {train_name: b'"A"', test_name: b'"B"', "zoo.txt": b"C"})

    def read_letters(source, purpose):
        return {body.strip('"') for body in read_bodies(source, purpose)}

    assert read_letters(tmp_path, "calibration") == {"A", "C"}
    assert f"other splits: {test_name}." in capsys.readouterr().err
    assert read_letters(tmp_path, "evaluation") == {"B", "C"}
    assert read_letters(f"{tmp_path}::train", "evaluation") == {"A"}
    assert read_letters(f"{tmp_path}::all", "evaluation") == {"A", "B", "C"}


@pytest.mark.parametrize("has_card", [False, True])
def test_evaluation_uses_train_split_only_on_request(tmp_path, has_card):
    write_parquet(tmp_path / "train.parquet", [{"text": "a"}])
    if has_card:
        (tmp_path / "README.md").write_text(
            "---\nconfigs:\n- config_name: default\n  data_files: train.parquet\n---\n"
        )
    with pytest.raises(OmniQuantError, match=r"no split test or validation; .*::SPLIT .* train"):
        read_bodies(tmp_path, "evaluation")
    assert read_bodies(f"{tmp_path}::train", "evaluation") == ["a"]


def test_directory_reads_saved_dataset(tmp_path):
    splits = {"train": {"messages": [CHAT]}, "test": {"text": ["b"]}}
    datasets.DatasetDict(
        {split: datasets.Dataset.from_dict(columns) for split, columns in splits.items()}
    ).save_to_disk(tmp_path)
    assert read_bodies(tmp_path) == [CHAT]
    assert read_bodies(tmp_path, "evaluation") == ["b"]


def test_hub_dataset_logs_row_limit(monkeypatch, capsys):
    rows = [{"text": "a"}] * 20_001
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **options: {"train": rows})
    assert len(read_bodies("owner/name")) == 20_000
    assert "owner/name: read the first 20,000 rows" in capsys.readouterr().err


def test_public_source_name_omits_parent_directories(dataset_directory):
    (dataset_directory / "self").touch()
    expected_names = {
        f"{dataset_directory}/data::validation": "data::validation",
        f"{dataset_directory}/data:french:test": "data:french:test",
        f"{dataset_directory}/data/train.parquet": "train.parquet",
        f"{dataset_directory}/self": "./self",
        "self": "self",
        "owner/name::test": "owner/name::test",
    }
    assert {name: get_public_source_name(name) for name in expected_names} == expected_names


def test_normalize_sources_removes_duplicates_and_rejects_self_among_others(tmp_path):
    assert normalize_sources(tmp_path) == (str(tmp_path),)
    assert normalize_sources(["c4", tmp_path, "c4"]) == ("c4", str(tmp_path))
    for data, message in (([], "is empty"), (["self", "c4"], "cannot be combined")):
        with pytest.raises(OmniQuantError, match=message):
            normalize_sources(data)
