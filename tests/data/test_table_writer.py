import json

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import load_workbook

from gptcli.errors import UsageError
from gptcli.tables import cell_text, open_table, write_table


def round_trip(path, columns, rows):
    with write_table(path, columns) as write:
        for row in rows:
            write(row)
    table = open_table(path)
    return table.columns, [list(map(cell_text, row.cells.values())) for row in table.rows()]


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_formulas_are_made_inert_and_numbers_stay(tmp_path, suffix):
    formulas = ["=1+1", "+SUM(A1)", "-2+3", "@home", " =1", "\tx"]
    numbers = ["-1", "-0,5", "+3.5", -2.5, -1e-9]
    columns, rows = round_trip(tmp_path / f"a{suffix}", ["=text", "n"], [[cell, 1] for cell in formulas + numbers])
    assert columns == ["'=text", "n"]
    assert [row[0] for row in rows] == [f"'{text}" for text in formulas] + list(map(str, numbers))


def test_json_lines_keep_types_and_are_valid_json(tmp_path):
    round_trip(tmp_path / "a.jsonl", ["text", "list", "gap"], [["=é", [1, 0.5], float("nan")]])
    assert json.loads((tmp_path / "a.jsonl").read_bytes()) == {"text": "=é", "list": [1, 0.5], "gap": None}


def test_a_parquet_column_takes_a_type_that_holds_all_its_cells(tmp_path):
    columns = {  # as given, and as they come back
        "late": ([None, None, 2], [None, None, 2]),
        "numbers": ([1, 2.5, None], [1.0, 2.5, None]),
        "mixed": ([1, "=a", [True]], ["1", "=a", "[true]"]),
        "lists": ([[], ["a"], None], [[], ["a"], None]),
        "huge": ([1, 2**70, 3], ["1", str(2**70), "3"]),
        "no keys": ([{}, None, {}], ["{}", None, "{}"]),
        "half a pair": (["\ud83d", "é", ""], ["\\ud83d", "é", ""]),
    }
    round_trip(tmp_path / "a.parquet", list(columns), zip(*(given for given, _ in columns.values()), strict=True))
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == {name: back for name, (_, back) in columns.items()}


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_table(path, ["text"]) as write:
        write(["new"])
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_tsv_row_that_would_read_as_two_is_refused(tmp_path):
    with pytest.raises(UsageError, match="two rows"):
        round_trip(tmp_path / "a.tsv", ["text", "label"], [["a\tb\nc", "1"]])


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.text('aé ,;|"\t\r\n', max_size=6), min_size=1, max_size=5), st.sampled_from(["csv", "tsv", "jsonl"]))
def test_output_reads_back(tmp_path_factory, texts, suffix):
    path = tmp_path_factory.getbasetemp() / f"any-output.{suffix}"
    columns = ["id", "text", "prediction", "confidence", "a", "b", "c", "d"]
    rows = [["1", text.lstrip("\t\r"), "yes", "0.5", *"wxyz"] for text in texts]
    assert round_trip(path, columns, rows) == (columns, rows)


def test_xlsx_keeps_texts_as_texts_and_numbers_as_numbers(tmp_path):
    texts = ["=1+1", "#N/A", "007", " a\r\nb\x1b", "_x0041_", "12345678901234567890"]
    rows = [[text, 2.5] for text in texts[:-1]] + [[int(texts[-1]), 2.5]]
    assert round_trip(tmp_path / "a.xlsx", ["text", "score"], rows)[1] == [[text, "2.5"] for text in texts]
    assert {(text.data_type, score.value) for text, score in load_workbook(tmp_path / "a.xlsx").active[2:7]} == {
        ("s", 2.5)
    }
    with pytest.raises(UsageError, match="32,767 characters"):
        round_trip(tmp_path / "b.xlsx", ["text"], [["x" * 40_000]])
    assert list(tmp_path.iterdir()) == [tmp_path / "a.xlsx"]


def test_a_sheet_with_semicolons_can_keep_them(tmp_path):
    with write_table(tmp_path / "a.csv", ["text", "review", "suggestion", "confidence"], ";") as write:
        write(["@kim; hi", "label", "up", 0.5])
    (row,) = open_table(tmp_path / "a.csv").rows()
    assert (tmp_path / "a.csv").read_text().startswith("text;review") and row.cells["text"] == "@kim; hi"
