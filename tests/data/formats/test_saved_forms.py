"""Files as people save them give the clean file's documents, or a message with file, line and cause."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pytest
import zstandard

from MaxText.data.build.corpora import unread_corpora
from MaxText.data.build.spec import DataSpec
from MaxText.errors import Refusal, RunFailure
from tests.data import samples

TEXTS = ["plain", "naïve café — “quoted”, 5 €", 'two\nlines; one "cell"', " spaced "]
JSONL = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))


def table(delimiter=",", header=("id", "text"), rows=None):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *(rows or enumerate(TEXTS))])
    return out.getvalue()


def read(folder, name, content, **keys):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return samples.texts(folder, grain_train_files=str(folder / name), **keys)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    prose = "\n".join(TEXTS)
    for name, content, expected in [("a.jsonl", JSONL, TEXTS), ("a.csv", table(), TEXTS), ("a.txt", prose, [prose])]:
        saved = content.replace("\n", newline).encode(encoding)
        assert read(tmp_path, name, saved) == expected
    assert read(tmp_path, "a.csv.gz", gzip.compress(table().replace("\n", newline).encode(encoding))) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("A.JSONL", "\n" + JSONL.replace("\n", "\n \n").rstrip()),
        ("a.ndjson", JSONL.replace('"text"', '"Text"') + '{"text": ""}\n{"text": null}\n{"text": NaN}\n'),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2)),
        ("a.json", "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS)),
        ("a.jsonl", JSONL.replace('"two\\nlines; one \\"cell\\""', '["two", "lines; one \\"cell\\""]')),
        ("a.jsonl", JSONL.replace('"id": 1', '"id": "\\ud83d"')),
        ("a.json", json.dumps(TEXTS, indent=2)),
        ("a.jsonl", gzip.compress(JSONL.encode())),
        ("a.jsonl.gz", JSONL),  # A browser has unpacked it.
        ("a.jsonl.bz2", bz2.compress(JSONL.encode())),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())),
        ("a.jsonl.zst", b"\x50\x2a\x4d\x18\4\0\0\0size" + zstandard.compress(JSONL.encode())),  # As pzstd writes it.
        ("a.json", "[" + "".join(json.dumps({"text": text, "score": float("nan")}) + ",\n" for text in TEXTS) + "]"),
        ("A.CSV", table(";", ("ID", " Text "))),
        ("a.tsv", table("\t")),
        ("a.csv", "sep=|\n" + table("|")),
        ("a.csv", "Corpus, May\n\n,\n" + table() + ",\n\n9,\n"),
        ("a.csv", "Text\n" + table()),
        ("a.csv", table() + table(rows=[(9, "")])),
        ("a.csv", table(header=("text",), rows=[[text] for text in TEXTS])),
        ("a.csv", table(header=("id", "text", ""), rows=[(n, text, "", "") for n, text in enumerate(TEXTS)])),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "bytes",
)
def test_layouts(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


@pytest.mark.parametrize("encoding", ["cp1251", "gb18030", "utf-16-be"])
def test_text_encoding_names_what_cannot_be_detected(tmp_path, encoding):
    text = "Много русских слов"
    contents = {"a.txt": text, "a.csv": f"id,text\n1,{text}\n", "a.jsonl": f'{{"text": "{text}"}}\n'}
    for name, content in contents.items():
        assert read(tmp_path, name, content.encode(encoding), text_encoding=encoding) == [text]


def test_text_encoding_is_held_to_and_has_its_own_cache(tmp_path):
    with pytest.raises(Refusal, match="a.txt, line 2 is not in text_encoding=utf-8"):
        read(tmp_path, "a.txt", "one\ncafé".encode("cp1252"), text_encoding="utf-8")
    with pytest.raises(Refusal, match="text_encoding=ansi-ish is not known"):
        read(tmp_path, "a.txt", "one", text_encoding="ansi-ish")
    for encoding, text in {"": "café", "cp1251": "cafй"}.items():
        assert read(tmp_path, "a.txt", b"caf\xe9", text_encoding=encoding, token_cache=True) == [text]


def test_windows_1252_may_show_late_in_a_file(tmp_path, capsys):
    content = '{"text": "plain"}\n' * 9000 + '{"text": "déjà vu, ça a été à côté"}\n'
    assert read(tmp_path, "a.jsonl", content.encode("cp1252"))[-1] == "déjà vu, ça a été à côté"
    assert "is read as Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize("texts", [["“CAFÉ”"], ["the “CAFÉ” is open"], ["déjà", "CAFÉ”"], ["«\xa0café\xa0»"]])
def test_windows_1252_that_is_partly_utf8_by_chance(tmp_path, texts):
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    assert read(tmp_path, "a.jsonl", lines.encode("cp1252")) == texts
    assert read(tmp_path, "a.csv", table(rows=list(enumerate(texts))).encode("cp1252")) == texts
    assert read(tmp_path, "a.txt", " ".join(texts).encode("cp1252")) == [" ".join(texts)]
    assert read(tmp_path, "a.txt", "CAFɔ") == ["CAFɔ"]


def test_a_file_has_one_encoding(tmp_path):
    with pytest.raises(Refusal, match="line 9002 is UTF-8, but the file begins as Windows-1252"):
        line = '{"text": "déjà vu"}\n'
        read(
            tmp_path, "a.jsonl", line.encode("cp1252") + b'{"text": "plain"}\n' * 9000 + line.encode(), token_cache=True
        )


@pytest.mark.parametrize("text", ["El niño comió mañana, ¿qué pasó?", "Não há informação", "„Das ist groß“, sagt er"])
def test_windows_1252_is_not_taken_for_a_neighbour(tmp_path, text):
    assert read(tmp_path, "a.txt", text.encode("cp1252")) == [text]


def test_the_type_and_the_columns_can_be_named(tmp_path):
    assert (
        read(tmp_path, "a.dat", table(header=("text", "body")), grain_file_type="csv", train_data_columns=["body"])
        == TEXTS
    )
    assert read(tmp_path, "a.csv", "text\nyes, text\n") == ["yes, text"]
    assert read(tmp_path, "a.csv", 'id, text\n1, "yes, no"\n2, end\0\n') == ["yes, no", "end\0"]
    keys = {"grain_train_files": str(tmp_path / "a.dat"), "grain_file_type": "csv"}
    (corpus,) = unread_corpora(
        DataSpec.of(samples.config(tmp_path, train_data_columns=["body", "text"], **keys)), "train"
    )
    records = list(corpus.records())
    assert records[1] == (f"{tmp_path}/a.dat, record 2", [TEXTS[1], "1"])


def test_evaluation_reads_its_own_column_or_else_that_of_training(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "ab", "other": "xyz", "ids": [5, 6]}')
    files = dict.fromkeys(["grain_train_files", "grain_eval_files"], str(tmp_path / "a.jsonl"))

    def targets(**keys):
        data = samples.data(
            tmp_path, tokenizer_type="bytes", eval_interval=1, train_data_columns=["body"], **files, **keys
        )
        return samples.pairs(samples.until_the_end(data.evaluation)).total()

    assert targets() == 3
    assert targets(eval_data_columns=["other"]) == 4
    assert targets(eval_data_columns=["ids"], tokenize_eval_data=False) == 1


def test_a_folders_metadata_is_named_and_left_out(tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    for name, content in {"a.jsonl": JSONL, "README.md": "about", "_SUCCESS": "", ".DS_Store": "\0"}.items():
        (folder / name).write_text(content)
    assert samples.texts(tmp_path, grain_train_files=f"{folder},{folder}/a.jsonl") == TEXTS
    assert "README.md, _SUCCESS" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"text": "cut', r"a.jsonl, line 6 is not JSON"),
        (
            "a.jsonl",
            '{"id": 1, "body": "x"}',
            r"line 1 has no column text. Its columns: id, body.\nSet train_data_columns",
        ),
        ("a.jsonl", JSONL + '{"text": 5}', "line 5 holds 5, not text. Write it as a string"),
        ("a.jsonl", '{"text": [1, 2]}', "line 1 holds 1, not text.* tokenize_train_data"),
        ("a.jsonl", JSONL + '"bare"', "line 5 holds 'bare', not an object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1 has half of a surrogate pair"),
        ("a.jsonl", JSONL.encode() + b'{"text": "\xff"}', "line 5 is neither UTF-8 nor Windows-1252"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "a.jsonl.gz cannot be read"),
        ("a.jsonl", "\n\n", "no two tokens"),
        ("a.json", '[{"text": "a"},\n {"text" "b"}]', "line 2 is not JSON"),
        ("a.txt", "one\nМного русских слов".encode("cp1251"), "a.txt, line 2 is neither"),
        ("a.txt", b"\x89PNG\0\0\0\rIHDR", "a.txt is not text"),
        ("a.csv", "id;body\n1;x\n", "a.csv has no column text. Its columns: id, body"),
        ("a.csv", "text,text\n1,x\n", "has the column text 2 times"),
        ("a.csv", "id,text\n1,x\n2,yes, no\n", "line 3 has 3 cells, but the header has 2"),
        ("a.csv", "id,text\n1,two\nlines\n", "line 3 has 1 cells"),
        ("a.csv", 'id,text\n1,x\n2,"open\n3,y\n', "line 3 is not CSV"),
        ("a.parquet", JSONL, "a.parquet is not an intact Parquet file"),
        ("a.tfrecord", JSONL, "a.tfrecord, record 1 is damaged"),
        ("a.array_record", JSONL, "a.array_record is damaged"),
        ("a_text_document.bin", b"\1\0\2\0", "a_text_document.idx is missing"),
        ("a.json", '[{"text": "a"}', "opens a JSON array that is never closed"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2 goes on after the JSON array"),
        ("a.json", '{"text": [{"body": "a"}]}', "not text. Nested objects are not read"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_what_is_malformed_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path, name, content, token_cache=True)


@pytest.mark.parametrize("kind", ["jsonl.zst", "tfrecord", "parquet", "arrayrecord", "megatron", "litdata"])
def test_a_file_that_was_cut_short_is_refused(tmp_path, kind):
    keys, _ = samples.write(tmp_path / "data", kind)
    file = min((tmp_path / "data").iterdir())
    file.write_bytes(file.read_bytes()[: min(file.stat().st_size - 6, 999)])
    with pytest.raises(Refusal, match=file.name):
        samples.data(tmp_path, **keys)


@pytest.mark.parametrize("name", ["huge.txt", "huge.jsonl", "huge.csv"])
def test_a_record_over_the_limit_is_refused_without_reading_it_all(tmp_path, name):
    with open(tmp_path / name, "wb") as file:
        file.write((b"text\n" if name.endswith("csv") else b"") + b"x" * 5000)
        file.truncate(2**40)  # Sparse, and far more than could be read.
    with pytest.raises(Refusal, match=f"{name}.* is over the limit of 128 MiB"):
        samples.texts(tmp_path, grain_train_files=str(tmp_path / name))


@pytest.mark.parametrize("workers", [0, 3])
def test_a_bad_line_in_a_stream_fails_the_run_after_the_good_batches(tmp_path, workers):
    (tmp_path / "a.jsonl").write_text('{"text": "seven.."}\n' * 41 + "oops\n")
    keys = {
        "token_cache": False,
        "enable_data_shuffling": False,
        "shuffle_buffer_size": 4,
        "grain_worker_count": workers,
    }
    steps = samples.steps(
        samples.data(tmp_path, grain_train_files=str(tmp_path / "a.jsonl"), tokenizer_type="bytes", **keys).train
    )
    assert [next(steps)[0].loss_weights.sum() for _ in range(10)] == [32] * 10
    with pytest.raises(RunFailure, match="a.jsonl, line 42 is not JSON"):
        next(steps)


def test_packed_rows_without_an_end_mark_keep_all_their_tokens(tmp_path):
    keys = {"grain_train_files": str(tmp_path / "a.jsonl"), "tokenize_train_data": False, "num_epoch": 1}
    (tmp_path / "a.jsonl").write_text('{"text": [0, 1, 2, 3, 4, 5, 6], "cu_seqlens": [0, 2, 5]}')
    assert samples.pairs(samples.until_the_end(samples.data(tmp_path, **keys).train)) == samples.pairs_of(
        [[0, 1], [2, 3, 4], [5, 6]]
    )
    (tmp_path / "a.jsonl").write_text('{"text": [0, 1], "cu_seqlens": [0, 5]}')
    with pytest.raises(Refusal, match=r"line 1 has cu_seqlens=\[0, 5\]"):
        samples.data(tmp_path, **keys)
