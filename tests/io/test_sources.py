"""Paths, directories, JSON, frames, Parquet, workbooks and databases."""

import gzip
import io
import os
import sqlite3
import sys
import threading
import traceback
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from driprec import DripError
from driprec.io.reader import list_source_files, read_table

ID_ROLES = ["user", "item", "domain"]


def read_rows(source, roles=ID_ROLES, **options):
    return read_table(source, roles, (), options, block_rows=16).rows()


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        for name, cells in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(cells):
                sheet.write_row(index + 1, 1, row)
    return path


def test_source_name_sets_the_domain(write_file):
    path = write_file("user,item,category,service\nu,1,crime,x\n")
    expected = [("u", "1", "books"), ("u", "1", "games")]
    assert read_rows([f"books={path}", f"games={path}"]) == read_rows({"books": path, " games": [path]}) == expected
    assert list_source_files([f"books={path}", pl.DataFrame(), "-"]) == [path]


def test_missing_domain_column_suggests_a_source_name(write_file):
    with pytest.raises(DripError, match="NAME=PATH"):
        read_rows(write_file("user,item\nu,1\n"))


def test_existing_file_takes_precedence_over_glob_and_source_name(write_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, user in (("a[1].csv", "x"), ("a1.csv", "y"), ("b=a1.csv", "z")):
        write_file(f"user\n{user}\n", name)
    assert read_rows("a[1].csv", ["user"]) == [("x",)]
    assert read_rows("b=a1.csv", ["user"]) == [("z",)]
    assert read_rows("a*.csv", ["user"]) == [("y",), ("x",)]
    for missing in ("c*.csv", "books=c.csv", "", "\0", "x" * 5000):
        with pytest.raises(DripError, match="does not exist"):
            read_rows(missing)


def test_partition_values_are_read_as_text(write_file, tmp_path):
    frame = pl.DataFrame(
        {"user": ["u", "v"], "item": [1, 2], "domain": ["007", "a/b c"], "timestamp": [10**9, 10**9 + 1]}
    )
    frame = frame.with_columns(date=pl.lit("2024-01-01"))
    frame.lazy().sink_parquet(pl.PartitionBy(tmp_path / "log", key=["domain", "date"], include_key=False), mkdir=True)
    write_file("", "log/_SUCCESS")
    for name in (".0.parquet.crc", "README.md", "domain=007/Thumbs.db", "desktop.ini"):
        write_file("x", f"log/{name}")
    assert read_rows(tmp_path / "log", [*ID_ROLES, "timestamp"]) == [
        ("u", "1", "007", 10**9),
        ("v", "2", "a/b c", 10**9 + 1),
    ]


def test_only_directories_below_the_given_path_are_partitions(write_file, tmp_path):
    path = write_file("item,domain\n1,books\n", "client=acme/service=recs/deny.csv")
    for source in (path, path.parent, path.parent / "*.csv"):
        assert read_table(source, ["item", "domain"], ["user"]).to_dicts() == [{"item": "1", "domain": "books"}]
    write_file("item\n2\n", "client=acme/log/domain=games/0.csv")
    table = read_table(tmp_path / "client=acme/log/*/*.csv", ["item", "domain"], ["user"])
    assert table.to_dicts() == [{"item": "2", "domain": "games"}]


def test_empty_file_in_a_directory_of_lists_is_rejected(write_file, tmp_path):
    write_file("user\nu1\n", "lists/a.csv")
    write_file("", "lists/b.csv")
    with pytest.raises(DripError, match=r"b\.csv: it is empty"):
        read_rows(tmp_path / "lists", ["user"])


@pytest.mark.parametrize("store_schema", [True, False])
def test_parquet_uuids_are_read_in_canonical_form(tmp_path, store_schema):
    table = pa.table(
        {"user": pa.array([UUID(int=2**127).bytes], pa.uuid()), "item": pa.array(["a"]).dictionary_encode()}
    )
    pq.write_table(table, tmp_path / "log.parquet", store_schema=store_schema)
    assert read_rows(tmp_path / "log.parquet", ["user", "item"]) == [(str(UUID(int=2**127)), "a")]


@pytest.mark.parametrize("line_count", [1, 1040])
@pytest.mark.parametrize(
    ("value", "message"),
    [("9007199254740993.0", "lost digits"), ("1e17", "lost digits"), ('{"a": 1}', "objects"), ("[1]", "lists")],
)
def test_json_lines_reject_the_same_ids_on_any_line(write_file, line_count, value, message):
    with pytest.raises(DripError, match=message):
        read_rows(write_file('{"user": "a"}\n' * line_count + f'{{"user": {value}}}\n'), ["user"])


def test_standard_input_is_read(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(b"user,item\nu,1\n"))))
    assert read_rows("books=-") == [("u", "1", "books")]


def test_named_pipe_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=["user\nu\n"], daemon=True).start()
    assert read_rows(tmp_path / "pipe", ["user"]) == [("u",)]


@pytest.mark.parametrize("line_count", [1, 1040])
def test_json_lines_keep_ids_and_report_an_invalid_line(write_file, line_count):
    start = '{"reviewerID": "a", "style": {"size": 1}}\n' * line_count
    text = start + '{"reviewerID": 12345678901234567890}\n{"reviewerID": 12.0}\n{"reviewerID": "007"}\n'
    assert read_rows(write_file(text), ["user"])[line_count:] == [("12345678901234567890",), ("12",), ("007",)]
    for invalid_line in ('{"reviewerID": "b', "[1]"):
        with pytest.raises(DripError, match=f"line {line_count + 2} "):
            read_rows(write_file(start + "\n" + invalid_line), ["user"])


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (pd.DataFrame({"user": [12.0, None, 1.5]}), ["12", "1.5"]),
        (pd.DataFrame({"user": ["007", 12.0, 10**19, None, pd.NA]}), ["007", "12", str(10**19)]),
        (pd.DataFrame({"user": pd.Categorical([12.0, 7.0])}), ["12", "7"]),
        (pd.DataFrame({"user": pd.array([2**60, None], "Int64")}), [str(2**60)]),
        (pd.DataFrame({"user": ["NA"], 0: [object()]}).set_index("user"), ["NA"]),
        (pl.DataFrame({"user": [12.0, float("nan")]}).lazy(), ["12"]),
        (pl.DataFrame({"user": [Decimal("120.00")]}).to_arrow(), ["120"]),
        (pl.DataFrame({"user": [b"a"]}), ["a"]),
        ([{"user": 12.0}, {"user": " b "}, {"other": 1}, {"user": 2**70}], ["12", "b", str(2**70)]),
        ([{"user": value} for value in (pd.NA, np.float32(100), pd.NaT, np.int8(7), np.float16(2))], ["100", "7", "2"]),
        (pl.DataFrame({"user": pl.Series([UUID(int=1)], dtype=pl.Object)}), [str(UUID(int=1))]),
        ([], []),
    ],
)
def test_ids_from_frames_become_text(table, expected):
    assert read_table(table, ["user"])["user"].to_list() == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"user": [1234567890123456789, None]}), "lost digits"),
        (pl.DataFrame({"user": [123456789.0]}, schema={"user": pl.Float32}), "lost digits"),
        ([{"user": "a"}, {"user": 1e18}], "lost digits"),
        ([{"user": np.float32(123456789)}], "lost digits"),
        ([{"user": ["a"]}], "lists"),
        (pd.DataFrame({"user": [1j]}), "cannot be converted"),
        ([{"user": "\ud800"}], "not valid Unicode"),
        (pd.DataFrame([[1, 2]], columns=["user", "user"]), "could each be"),
        (pd.Series(["a"]), "cannot read a Series"),
        ({"user": ["a"]}, "data frame"),
        (12, "cannot read"),
    ],
)
def test_invalid_frames_are_rejected(table, message):
    with pytest.raises(DripError, match=message):
        read_table(table, ["user"])


def test_sheet_with_title_numbers_and_dates_is_read(tmp_path):
    day = datetime(2024, 2, 1)
    cells = [["Orders"], [], ["User ID", "Date"], [12.0, day], [], ["1234567890123456789", day]]
    path = write_workbook(tmp_path / "log.xlsx", notes=[["Read me"]], data=cells)
    expected = [("12", 1706745600), ("1234567890123456789", 1706745600)]
    assert read_rows(path, ["user", "timestamp"]) == expected
    assert read_rows(path, ["user", "timestamp"], date_format="%d/%m/%Y") == expected


@pytest.mark.parametrize("number", [1234567890123456789, -1234567890123456789, 1e25])
def test_long_numeric_id_in_a_sheet_is_rejected(tmp_path, number):
    path = write_workbook(tmp_path / "log.xlsx", data=[["note", "user"], ["x", "a"], ["y", number]])
    with pytest.raises(DripError, match=r"row 4 .*15 digits"):
        read_rows(path, ["user"])


def test_two_candidate_sheets_need_an_option(tmp_path):
    path = write_workbook(tmp_path / "log.xlsx", May=[["user"], ["a"]], June=[["user"], ["b"]], Empty=[])
    for sheet in (None, "July"):
        with pytest.raises(DripError, match="`sheet` from: 'May', 'June'"):
            read_rows(path, ["user"], sheet=sheet)
    assert read_rows(path, ["user"], sheet="june") == [("b",)]
    with pytest.raises(DripError, match="it is empty"):
        read_rows(path, ["user"], sheet="Empty")


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastexcel", None)
    with pytest.raises(DripError, match="'excel' extra"):
        read_rows(write_workbook(tmp_path / "log.xlsx", data=[["user"]]))


def test_sqlite_connection_is_read_only(tmp_path):
    path = tmp_path / "shop #1.db"
    with closing(sqlite3.connect(path)) as database:
        database.executescript("CREATE TABLE a (user); CREATE TABLE b (x); INSERT INTO a VALUES (12.0), ('007'), (3)")
    with pytest.raises(DripError, match=r"\['a', 'b'\].*`query`"):
        read_rows(path, ["user"])
    for query in ("DELETE FROM a", "SELEKT", "SELECT 1; SELECT 2"):
        with pytest.raises(DripError, match="SELECT statement"):
            read_rows(path, ["user"], query=query)
    assert read_rows(f"sqlite:///{path}", ["user"], query="SELECT * FROM a") == [("12",), ("007",), ("3",)]


def test_postgres_keeps_ids_and_times(postgres):
    query = """SELECT 12345678901234567890::numeric(22, 2) AS customer_id, md5('a')::uuid AS sku,
        '2024-01-01 01:00:00.5+01'::timestamptz AS created_at FROM generate_series(1, 40) WHERE 'a' LIKE '%a';"""
    expected = ("12345678901234567890", "0cc175b9-c0f1-b6a8-31c3-99e269772661", "books", 1704067200)
    assert read_rows(f"books={postgres}", [*ID_ROLES, "timestamp"], query=query) == [expected] * 40
    assert list_source_files(postgres) == []


@pytest.mark.parametrize("style", ["German", "SQL,DMY"])
def test_postgres_date_style_and_unused_infinity_are_accepted(postgres, style):
    url = f"{postgres}?options=-cDateStyle%3D{style}"
    query = """SELECT 'u' AS uid, '2024-01-02 00:00+00'::timestamptz AS created_at, 'infinity'::date AS expires,
        '24:00'::time AS closes, ARRAY['-infinity'::timestamp] AS renewals"""
    assert read_rows(url, ["user", "timestamp"], query=query, date_format="%d/%m/%Y") == [("u", 1704153600)]
    with pytest.raises(DripError, match="row 1 has the timestamp 'infinity'"):
        read_rows(url, ["user", "timestamp"], query=query, timestamp_column="expires")


def test_postgres_connection_is_read_only(postgres):
    with psycopg.connect(postgres) as connection:
        connection.execute("CREATE SEQUENCE counter")
    with pytest.raises(DripError, match="read-only"):
        read_rows(postgres, ["user"], query="SELECT nextval('counter') AS user")


@pytest.mark.parametrize(
    ("old", "new", "query"),
    [
        ("", "", None),
        ("", "", "SELECT * FROM nowhere"),
        ("word", "wordy", "SELECT 1"),
        ("%40", "@", "SELECT 1"),
        ("%40", "/", "SELECT 1"),
        ("%40", "%zz", "SELECT 1"),
        ("postgresql://", "mysql://", "SELECT 1"),
        ("postgresql://", "postgresql:/", "SELECT 1"),
        ("postgresql://", "books=postgresql+psycopg://", "SELEKT"),
        ("", "?password=s3cret", "SELEKT"),
        ("postgresql://ann:", "host=127.0.0.1 password=", "SELECT 1"),
    ],
)
def test_passwords_never_reach_messages(postgres, old, new, query):
    address = postgres.replace(old, new) if old else postgres + new
    with pytest.raises(DripError) as caught:
        read_rows(address, ["user"], query=query)
    output = "".join(traceback.format_exception(caught.value.with_traceback(None)))
    assert "s3cret" not in output
    assert "word@" not in output
