import csv
import gzip
import io
import json
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gptcli.errors import UsageError
from gptcli.settings import Reading
from gptcli.tables import cell_text, open_table, write_table
from gptcli.tables.cells import MAX_FIELD_CHARACTERS

DATA = Path(__file__).parents[3] / "shared" / "data"
COLUMNS = ["text", "label"]
ROWS = [["A café, at last", "1"], ['He said "no"; twice', "0"], ["Two\nlines", "1"], ["NA", "0"], ["null", "-1"]]
OBJECTS = [{"text": text, "label": float(label)} for text, label in ROWS]


def delimited(rows, separator=",", **options):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, **options).writerows(rows)
    return stream.getvalue()


def texts(table):
    return [list(map(cell_text, row.cells.values())) for row in table.rows()]


def save_sheet(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


@pytest.fixture
def table_of(tmp_path):
    def make(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(tmp_path / name, **options)

    return make


CSV = delimited([COLUMNS, *ROWS])
FORMS = {
    "crlf.csv": CSV,
    "lf.csv": CSV.replace("\r\n", "\n").rstrip(),
    "cr.csv": CSV.replace("\r\n", "\r"),
    "bom.csv": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.encode("cp1252"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "semicolons.csv": delimited([COLUMNS, *ROWS], ";"),
    "declared.csv": "sep=;\n" + delimited([COLUMNS, *ROWS], ";", quoting=csv.QUOTE_ALL),
    "blank-rows.csv": "\n" + CSV.replace("\r\n", "\n\n,\n"),
    "title.csv": "Reviews, March\n\n" + CSV,
    "padded-title.csv": "Reviews,\nExported:,Monday\n" + CSV,
    "empty-columns.csv": delimited([["", *row, ""] for row in [COLUMNS, *ROWS]]),
    "spaced-header.csv": delimited([[" text", "label "], *ROWS]),
    "quoted.tsv": delimited([COLUMNS, *ROWS], "\t"),
    "unicode.txt": delimited([COLUMNS, *ROWS], "\t").encode("utf-16"),
    "array.json": json.dumps(OBJECTS, indent=2),
    "one-line.json.gz": gzip.compress(json.dumps(OBJECTS).encode()),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, OBJECTS)),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_text_form_gives_the_same_table(table_of, name):
    table = table_of(name, FORMS[name])
    assert table.columns == COLUMNS
    assert texts(table) == texts(table) == ROWS


def test_parquet_and_xlsx_give_the_same_table(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), tmp_path / "a.parquet")
    save_sheet(tmp_path / "a.xlsx", [["Reviews"], [], COLUMNS, *[list(row.values()) for row in OBJECTS]])
    for name in ("a.parquet", "a.xlsx"):
        table = open_table(tmp_path / name)
        assert (table.columns, texts(table)) == (COLUMNS, ROWS)


def test_what_is_skipped_is_noted(table_of):
    table = table_of("a.csv", "Survey\nremark,mood\nfine,up\n\nawful,down\n")
    assert [table.where(row)[-13:] for row in table.rows()] == ["a.csv, line 3", "a.csv, line 5"]
    assert '"Survey"' in table.notes[0]


def test_a_row_that_spells_a_usual_name_is_not_the_header(table_of):
    assert texts(table_of("a.csv", "said,kind\nwhy,question\nhello,greeting\n"))[0] == ["why", "question"]


def test_one_column_keeps_its_commas(table_of):
    table = table_of("a.csv", "Notes\nsaid\nWell, yes\nNo, never\n", expect=["Said"])
    assert texts(table) == [["Well, yes"], ["No, never"]]


def test_a_given_header_takes_no_row(table_of):
    assert texts(table_of("a.tsv", "a, b\t1\nc, d\t0\n", header=COLUMNS)) == [["a, b", "1"], ["c, d", "0"]]


def test_stray_quotes_in_a_tsv_never_merge_rows(table_of):
    rows = [['"Opens', "1"], ["plain", "0"], ['closes"', "1"], ['"Half" quoted', "0"], ['"never closed', "1"]]
    assert texts(table_of("a.tsv", "\n".join(map("\t".join, [COLUMNS, *rows])))) == rows


@pytest.mark.parametrize("text", ["\n;||", "\n||;", "sizes\na|b|c\n1|2|3\n4|5|6", "code\nx = 1; y = 2\nz = 3; w = 4"])
@pytest.mark.parametrize(
    ("name", "separator", "above"),
    [
        ("a.tsv", "\t", ""),
        ("a.tsv", "\t", "\n"),
        ("a.tsv", "\t", "Exported in May\n\n"),
        ("a.txt", "\t", ""),
        ("a.csv", ",", ""),
        ("a.tsv", ",", ""),
    ],
)
def test_marks_in_the_lines_of_a_quoted_text_are_no_separator(table_of, name, separator, above, text):
    rows = [[str(number), text] for number in range(5)]
    table = table_of(name, above + delimited([["id", "said"], *rows], separator))
    assert (table.columns, texts(table)) == (["id", "said"], rows)


def test_a_table_inside_a_quoted_text_is_not_the_table_of_a_file_without_a_header(table_of):
    rows = [[str(number), "sizes" + "\n1|2|3" * 10] for number in range(5)]
    assert texts(table_of("a.csv", delimited(rows), reading=Reading(no_header=True))) == rows


def test_quote_modes(table_of):
    content = 'text\tlabel\n"Say ""hi"""\t1\n'
    assert texts(table_of("a.tsv", content)) == [['Say "hi"', "1"]]
    assert texts(table_of("a.tsv", content, quotes="text")) == [['"Say ""hi"""', "1"]]
    assert texts(table_of("a.tsv", 'label\ttext\n1\t"a\tb"\n0\t"c\n\nd"\n')) == [["1", "a\tb"], ["0", "c\n\nd"]]


def test_json_keys_may_vary_between_rows(table_of):
    table = table_of("a.jsonl", '{"text": "a"}\n{"label": true, "Text ": "b"}\n')
    assert (table.columns, texts(table)) == (COLUMNS, [["a", ""], ["b", "true"]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\na,1\nb, c,0\n", "line 3: field 3"),
        ("a.csv", "said,mood\na, b,1\nc, d,0\n", "line 2: field 3"),
        ("a.csv", "text,label\na,1\nb\n", "line 3: the row has 1 of"),
        ("a.csv", 'text,label\na,1\n"b,0\nc,1\n', "line 3: a field opens with a quote"),
        ("a.csv", "text,label\na,1\ntext,label\n", "line 3: the header appears again"),
        ("a.jsonl", '{"a": 1}\n{"a": \n{"a": 3}\n', "line 2: .* not valid JSON"),
        ("a.jsonl", '{"a": 1}\n[2]\n', "line 2: this is not a JSON object"),
        ("a.jsonl", '{"a": "\\ud83d"}\n', "line 1: .* half of a character"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "not valid JSON .*line 2"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("a.xlsx", b"PK\x03\x04 and no more", "cannot be read as a workbook"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(table_of, name, content, message):
    with pytest.raises(UsageError, match=f"(?s){name}.*{message}"):
        texts(table_of(name, content))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
def test_field_size_limit(table_of, name):
    form = {"a.csv": "text,label\n%s,1\n", "a.tsv": "text\tlabel\n%s\t1\n", "a.jsonl": '\n{"text": "%s"}'}[name]
    assert len(texts(table_of(name, form % ("x" * 200_000)))[0][0]) == 200_000
    with pytest.raises(UsageError, match=r"line 2: .*limit"):
        texts(table_of(name, form % ("x" * (MAX_FIELD_CHARACTERS + 1))))


def test_columns_match_loosely(table_of):
    table = table_of("a.csv", "Text,Stars\na,1\n")
    assert table.column(" stars") == "Stars"
    with pytest.raises(UsageError, match=r"(?s)Text, Stars.*--label-column"):
        table.column("label", "--label-column")


def numbers(table_of, values):
    table = table_of("a.tsv", "text\tscore\n" + "".join(f"a\t{value}\n" for value in values))
    return [table.number(row, "score") for row in table.rows()]


def test_numbers(table_of):
    assert numbers(table_of, ["1,234", "-0,5", "1.234,5", " 1e3"]) == [1.234, -0.5, 1234.5, 1000]
    assert numbers(table_of, ["3.800", "1,234.5"]) == [3.8, 1234.5]


@pytest.mark.parametrize("values", [["2", "1,234"], ["2,5", "1.234"], *[["2", x] for x in ("nan", "1e999", "1_0", "")]])
def test_an_unclear_number_is_refused(table_of, values):
    with pytest.raises(UsageError, match=r"a\.tsv, line 3"):
        numbers(table_of, values)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    def peak(count):
        with write_table(tmp_path / name, COLUMNS) as write:
            for _ in range(count):
                write(["word " * 200, 1])
        tracemalloc.start()
        try:
            assert sum(1 for _ in open_table(tmp_path / name).rows()) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2_500) + 500_000 > peak(5_000)  # Holding the extra rows would take five times that.


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.lists(st.text('ab ",;', max_size=5), min_size=2, max_size=2), min_size=1, max_size=6))
def test_a_tsv_without_quoting_keeps_a_row_for_each_line(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "any.tsv"
    path.write_text("text\tid\tnote\n" + "".join(f"{a}\t{n}\t{b}\n" for n, (a, b) in enumerate(rows)))
    assert [row.cells["id"] for row in open_table(path).rows()] == [str(n) for n in range(len(rows))]


@pytest.mark.skipif(not DATA.is_dir(), reason="the publishers' files are not in ../shared/data")
@pytest.mark.parametrize("quotes", ["auto", "text"])
@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        ("glue/MRPC/dev.tsv", 408),
        ("glue/QNLI/dev.tsv", 5_463),
        ("glue/STS-B/dev.tsv", 1_500),
        ("glue/QQP/dev.tsv", 3_496),
        ("snli/*_dev.jsonl", 10_000),
        ("story_cloze/*_val.csv", 1_871),
    ],
)
def test_publishers_files_keep_their_rows(pattern, count, quotes):
    assert len(texts(open_table(next(DATA.glob(pattern)), quotes=quotes))) == count
