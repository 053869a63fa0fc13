"""Headers and quotes that could be read in two ways."""

import pytest

from MaxText.errors import Refusal
from tests.data import samples


def read(folder, content, name="a.csv", **keys):
    (folder / name).write_text(content)
    return samples.texts(folder, grain_train_files=str(folder / name), token_cache=True, **keys)


@pytest.mark.parametrize(
    "content",
    [
        "id,type,body\n1,text,hello\n",
        "id,type,body\n1,code,x\n2,text,hello\n",
        'id,type,body\n1,code,"two\n\nlines"\n2,text,hello\n',
        "id, type, body\n1, text, hello\n",
        "type;body\ntext;hello\n",
        ",body\n0,text\n",
        'id,body\n1,"a;text;b"\n',
        'id,body\n1,"a\ntext\nb"\n',
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(tmp_path, content):
    with pytest.raises(Refusal, match="has no column text in line 1. Its columns: .*body.\nSet train_data_columns, or"):
        read(tmp_path, content)


def test_the_keys_that_settle_the_header(tmp_path, capsys):
    content = "id,type,body\n1,text,hello\n2,code,bye\n"
    assert read(tmp_path, content, train_data_columns=["body"]) == ["hello", "bye"]
    assert read(tmp_path, content, csv_header_line=2) == ["code"]
    assert read(tmp_path, "text\nfirst,text\n", csv_header_line=1) == ["first,text"]
    assert not capsys.readouterr().err
    with pytest.raises(Refusal, match="ends before csv_header_line=9"):
        read(tmp_path, content, csv_header_line=9)


def test_a_guessed_header_is_told(tmp_path, capsys):
    assert read(tmp_path, "Exported,2025-01-31\nid,text\n1,one\n") == ["one"]
    assert "line 2 is taken as the header, and the lines above it are not read" in capsys.readouterr().err
    assert read(tmp_path, "1,text,hello\n2,code,bye\n") == ["code"]
    assert "line 1 is taken as the header, though it has a number" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (['"Open', "plain", 'closed"'], 'line 2 has a cell that begins with ", and the next 2 line'),
        (['"Hello," she said', "plain"], "line 2 is not CSV"),
        (["plain", '"Never closed', "last"], "line 3 is not CSV"),
    ],
)
def test_quotes_in_an_unquoted_tsv_swallow_no_rows(tmp_path, texts, message):
    content = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    with pytest.raises(Refusal, match=f"{message}.* Set csv_quoting=false if quotes are text"):
        read(tmp_path, content, "a.tsv")
    assert read(tmp_path, content, "a.tsv", csv_quoting=False) == texts


@pytest.mark.parametrize("header", ["text,id", '"text","id"'])
def test_rows_that_end_in_cr_with_lf_in_a_cell(tmp_path, header):
    assert read(tmp_path, f'{header}\rone,1\r"two\nlines",2\rthree,3\r') == ["one", "two\nlines", "three"]


def test_a_cr_in_the_middle_of_each_row_ends_none(tmp_path):
    with pytest.raises(Refusal, match="line 2 has a lone CR"):
        read(tmp_path, "id,text\r,label\n1,one\r,good\n")  # As `paste` joins a file from Windows to another.


def test_a_quoted_cell_whose_lines_look_like_rows(tmp_path):
    assert read(tmp_path, 'id\ttext\n1\t"a\nb\tc"\n', "a.tsv", csv_quoting=True) == ["a\nb\tc"]
