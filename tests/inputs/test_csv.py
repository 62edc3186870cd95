import csv
import io
import tracemalloc

import pytest
from helpers import texts_of
from hypothesis import given
from hypothesis import strategies as st
from reading import read, saved

import tokenloom as tl
from tokenloom.hazards import Allowed
from tokenloom.inputs import blocks
from tokenloom.inputs.formats import cells
from tokenloom.inputs.formats.cells import Dialect, Hazards, Lines, rows_of

ROWS = st.lists(st.lists(st.text('a,;" \n\\é', max_size=6), min_size=2, max_size=2), max_size=5)


def parsed(text, dialect):
    return [row for *_, row in rows_of(Lines(iter([text.encode()])), dialect, 2, Hazards(Allowed([])))]


@given(ROWS, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_what_the_csv_module_writes_is_read_back(rows, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    assert parsed(text.getvalue(), Dialect(delimiter, "double")) == rows


@given(ROWS)
def test_what_spark_writes_is_read_back(rows):
    def written(cell):
        return '"' + cell.replace("\\", "\\\\").replace('"', '\\"') + '"' if set(cell) & set(',"\n') else cell

    assert parsed("".join(",".join(map(written, row)) + "\n" for row in rows), Dialect(",", "backslash")) == rows


@pytest.mark.parametrize(
    ("name", "content", "quoting", "texts"),
    [
        ("a.csv", 'id,text\n1,"a 3\\" nail"\n2,C:\\new\n', "backslash", ['a 3" nail', "C:\\new"]),
        ("a.csv", 'id,text\n1,"3\\""\n2,b\n', "backslash", ['3"', "b"]),
        ("a.csv", 'id,text\n1,"Go" she said\n2,"b"\n', "none", ['"Go" she said', '"b"']),
        ("a.tsv", 'id\ttext\n1\t"Open\n\n2\tb\n3\tshut"\n', "none", ['"Open', "b", 'shut"']),
        ("a.tsv", 'id\ttext\n1\t"def f():\n\n\treturn"\n', "double", ["def f():\n\n\treturn"]),
    ],
)
def test_the_quoting_that_an_error_names_reads_the_file(tmp_path, cli, name, content, quoting, texts):
    command = ["prepare", saved(tmp_path / name, content), "--out", tmp_path / "out", "--tokenizer", "bytes"]
    error = " ".join(cli(*command).err.split())
    assert f"{name}, line 2" in error and f"--quoting {quoting}" in error
    assert cli(*command, "--quoting", quoting).code == 0 and texts_of(tmp_path / "out") == texts


def test_quotes_that_vanish_from_an_unquoted_file_stop_the_run(tmp_path):
    file = saved(tmp_path / "a.tsv", 'id\ttext\n1\t"Stop."\n2\t"Go," she said.\n3\t""\n')
    with pytest.raises(tl.TokenloomError, match=r'line 3 .* line 2 .*`quoting="none"`.*`allow="stray-quotes"`'):
        tl.prepare(file, tmp_path / "out", tokenizer="bytes", on_error="skip")
    assert read(file, allow="stray-quotes") == (["Stop.", '"Go," she said.', ""], [])
    assert read(file, quoting="none") == (['"Stop."', '"Go," she said.', '""'], [])


@pytest.mark.parametrize("delimiter", ["\x01", "::", " ", "¦"])
def test_any_delimiter(tmp_path, delimiter):
    file = saved(tmp_path / "a.csv", 'id_text\n1_a,b\n2_"c_d"\n'.replace("_", delimiter))
    assert "`delimiter`" in read(file)[1][0].message
    assert read(file, delimiter=delimiter) == (["a,b", f"c{delimiter}d"], [])


@pytest.mark.parametrize(
    "broken",
    [
        '2,"He said "hi" and\nleft, alone\nfor good"',
        '2,"a 3" nail\nleft, alone\nand, gone"',
        '2,"a 3" nail\nleft, alone\n"',
        '2,"a 3" nail\nleft, alone\n"Bye," he said"',
        '2,"a 3"\nleft, alone\nfor good"',
    ],
)
def test_the_later_lines_of_a_cell_with_a_bad_quote_never_become_documents(tmp_path, broken):
    file = saved(tmp_path / "a.csv", f"id,text\n1,a\n{broken}\n3,b\n")
    with pytest.raises(tl.TokenloomError, match=r"a.csv, line [35]: "):
        tl.prepare(file, tmp_path / "out", tokenizer="bytes", on_error="skip")


def test_lines_with_bad_quotes_are_skipped_alone_if_that_is_allowed(tmp_path):
    file = saved(tmp_path / "a.csv", 'id,text\n1,"a "b" c"\n2,d\n3,"e"f\n4,"g\nh"\n5,"i"j\n6,k\n')
    with pytest.raises(tl.TokenloomError, match=r'line 2: .*`allow="stray-quotes"`'):
        tl.prepare(file, tmp_path / "out", tokenizer="bytes", on_error="skip")
    texts, bad = read(file, allow="stray-quotes")
    assert texts == ["d", "g\nh", "k"] and [(each.row, each.skippable) for each in bad] == [
        (n, True) for n in (2, 4, 7)
    ]


def test_a_row_with_too_many_cells_is_not_cut_short(tmp_path):
    texts, bad = read(saved(tmp_path / "a.csv", "id,text,note\n1,hello, world,\n2,b,\n"))
    assert texts == ["b"] and [each.row for each in bad] == [2] and "has 4 cells, the header 3" in bad[0].reason
    assert read(saved(tmp_path / "b.csv", 'id,text\n1,a,\n2,"b\nc",\n')) == (["a", "b\nc"], [])


def test_a_row_of_empty_cells_is_counted(tmp_path):
    summary = tl.prepare(saved(tmp_path / "a.csv", "id,text\n1,a\n,\n\n2,b\n,\n"), tmp_path / "out", tokenizer="bytes")
    assert (summary.records, summary.documents, summary.empty) == (4, 2, 2)


@pytest.mark.parametrize("title", ["Export\n", "Report,\n\n", 'A "B\n,\nby me,\n'])
@pytest.mark.parametrize("table", ["id,text\n1,a\n2,b\n", "id;Text\n1;a\n2;b\n"])
def test_a_title_above_the_header(tmp_path, title, table):
    texts, bad = read(saved(tmp_path / "a.csv", title + table + "3,c;x,y;z\n"))
    assert texts == ["a", "b"] and [each.row for each in bad] == [title.count("\n") + 4]


@pytest.mark.parametrize("content", ["id,kind,body\n1,image,\n2,text,hi\n3,text,ho\n", "body\nsome\ntext\nhere\n"])
def test_a_cell_that_spells_the_columns_name_makes_no_header(tmp_path, content):
    texts, (bad,) = read(saved(tmp_path / "a.csv", content))
    assert not texts and bad.row == 1 and "body" in bad.reason and not bad.skippable


def test_a_bad_byte_in_an_unused_column_and_a_repeated_header_cost_nothing(tmp_path):
    assert read(saved(tmp_path / "a.csv", b"who,text\nRen\xe9,a\nwho,text\nme,b\n")) == (["a", "b"], [])


def test_an_open_quote_waits_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "_HELD_BYTES", 20_000)
    lines = ("é" + "x" * 2000 + "\n") * 2000
    assert read(saved(tmp_path / "a.csv", f'id,text\n1,"{lines}"\n2,b\n')) == ([lines, "b"], [])
    file = saved(tmp_path / "a.csv", f'id,text\n1,"{lines}')
    tracemalloc.start()
    _, (bad,) = read(file, block_bytes=20_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "never closed" in bad.reason and not bad.skippable and peak < len(lines) / 8
    monkeypatch.setattr(blocks, "MAX_RECORD_BYTES", 100_000)
    assert "over the limit" in read(file)[1][0].reason


@given(ROWS, st.integers(1, 20))
def test_rows_and_their_lines_do_not_depend_on_the_buffers(rows, size):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    data = text.getvalue().encode()
    lines = Lines(iter([data[start : start + size] for start in range(0, len(data), size)]))
    assert "".join(lines.ahead()) == text.getvalue() + "\n"
    found = [(number, cells) for number, _, cells in rows_of(lines, Dialect(",", None), 2, Hazards(Allowed([])))]
    assert found == [(1 + n + "".join(map("".join, rows[:n])).count("\n"), row) for n, row in enumerate(rows)]


@pytest.mark.parametrize("title", ["# columns: id,text,score", "Columns: id, text, score\n", "Report, Q3, 2024"])
def test_a_title_that_could_be_a_row_is_left_out_only_if_that_is_allowed(tmp_path, title):
    file = saved(tmp_path / "a.csv", f"{title}\nid,text,score\n1, a,2\n")
    texts, (bad,) = read(file)
    assert not texts and not bad.skippable and '`allow="title-rows"`' in bad.message
    assert read(file, allow="title-rows") == ([" a"], [])


def test_the_cache_remembers_a_title_that_was_allowed(tmp_path):
    file = saved(tmp_path / "a.csv", "Report, Q3\nid,text\n1,a\n2,b\n")
    entry = {"type": "text", "source": str(file), "tokenizer": "bytes", "n_documents": 1, "portion": "last"}
    assert texts_of(entry | {"allow": "title-rows"}) == ["b"]
    with pytest.raises(tl.TokenloomError, match="`allow: title-rows`"):
        tl.load(entry)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_file_without_a_header(tmp_path, cli, delimiter):
    rows = '"Which, of these; is a\nloom?"_A_1\n\nWhat is weft?_B_2\nwarp_C_3\n'.replace("_", delimiter)
    command = ["prepare", saved(tmp_path / "a.csv", rows), "--out", tmp_path / "out", "--tokenizer", "bytes"]
    advice = " ".join(cli(*command).err.split()).rpartition(").")[2]
    assert "--column-names" in advice and "Which" not in advice
    assert cli(*command, "--column-names", "text, answer,n", "--keep", "n").code == 0
    assert texts_of(tmp_path / "out") == ["Which, of these; is a\nloom?", "What is weft?", "warp"]
    assert tl.load(tmp_path / "out").table()["n"].to_pylist() == [1, 2, 3]
    assert tl.prepare(*command[1:4:2], tokenizer="bytes", column_names=("text", "answer", "n"), keep="n").finished
    assert "3 cells, `column_names` 4" in read(command[1], column_names="text,a,b,c")[1][0].message


@pytest.mark.parametrize("header", ["#id,text", "row id,text"])
def test_a_first_row_that_spells_the_columns_name_is_a_row(tmp_path, header):
    assert read(saved(tmp_path / "a.csv", f"{header}\n5,text\n6,b\n")) == (["text", "b"], [])


def test_a_bad_byte_in_a_kept_column_names_the_encoding(tmp_path):
    file, out = saved(tmp_path / "a.csv", b"who,text\nRen\xe9,a\n"), tmp_path / "out"
    with pytest.raises(tl.TokenloomError, match=r"line 2: .* pass `encoding`"):
        tl.prepare(file, out, tokenizer="bytes", keep="who", on_error="skip")
    tl.prepare(file, out, tokenizer="bytes", keep="who", encoding="cp1252", overwrite=True)
    assert tl.load(out).table()["who"].to_pylist() == ["René"]
