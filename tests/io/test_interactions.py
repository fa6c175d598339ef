"""Reading a log: formats, damaged files, ids, domain names and filters."""

import bz2
import gzip
import io
import json
import lzma
import random
import sqlite3
import zipfile
from compression import zstd
from contextlib import closing
from datetime import datetime, timedelta, timezone
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from driprec import DripError
from driprec.io.interactions import read_interactions, read_log

SPECIAL_IDS = [
    "007",
    "7",
    "NA",
    "null",
    "1234567890123456789",
    "a,b",
    'say "x"',
    "a;b|c",
    "Zoë",
    "zoë",
    "x^",
    "#1",
    "a\r\nb",
]
NAMES = [("user", "Customer ID", "reviewerID"), ("item", "product_id", "ASIN"), ("domain", "Category"), ("time", "ts")]
FORMATS = ["csv", "csv", "csv", "csv", "jsonl", "json", "parquet", "xlsx", "db"]


def generate_events(rng):
    return [
        (
            rng.choice(SPECIAL_IDS),
            rng.choice(SPECIAL_IDS),
            rng.choice(["books", "games", "tv"]),
            rng.randrange(10**9, 17 * 10**8),
        )
        for _ in range(rng.choice([1, 20, 150, 150, 1100]))
    ]


def compress_zip(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("log.csv"), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def format_csv(rng, grid):
    separator, end = rng.choice(",;\t|"), rng.choice(["\n", "\r\n", "\r"])
    pad, quote_all, trailing, blanks = (
        rng.choice(["", "", " "]),
        rng.random() < 0.3,
        rng.choice([0, 0, 2]),
        rng.random(),
    )

    def format_cell(text):
        quoted = quote_all or set(text) & {separator, '"', "\n"}
        return pad + ('"' + text.replace('"', '""') + '"' if quoted else text) + pad

    lines = rng.choice([[], [], ["Orders by customer", ""]])
    for row in grid:
        lines.append(separator.join(format_cell(str(value)) for value in row) + separator * trailing)
        if blanks < 0.3 and rng.random() < 0.1:
            lines.append(rng.choice(["", separator * 3]))
    return rng.choice(["", "\ufeff"]) + end.join(lines) + rng.choice(["", end])


def write_randomly(rng, events, file_format, directory):
    zone = timezone(timedelta(minutes=rng.choice([0, 330, -210, 540, -480])))
    formats = ["%Y-%m-%dT%H:%M:%S%:z", "%Y/%m/%d %H:%M:%S %z", "%d %b %Y %I:%M:%S %p%z"]
    converters = [int, lambda time: time * 1000, lambda time: datetime.fromtimestamp(time, zone).strftime(date_format)]
    date_format, convert_time = rng.choice(formats), rng.choice([*converters, converters[-1]])
    if file_format == "parquet" and rng.random() < 0.5:
        convert_time = partial(datetime.fromtimestamp, tz=zone)
    rows = [
        (user, item, rng.choice([domain, domain.title()]), convert_time(time)) for user, item, domain, time in events
    ]
    rng.shuffle(rows)
    order = rng.sample(range(4), 4)
    header, *rows = ([row[index] for index in order] for row in [[rng.choice(names) for names in NAMES], *rows])
    table = pa.table(list(map(pa.array, zip(*rows, strict=True))), header)
    path = directory / f"log.{file_format}"
    if file_format == "parquet":
        pq.write_table(table, path)
    elif file_format == "xlsx":
        pl.DataFrame(table).write_excel(path, position="B3")
    elif file_format == "db":
        with closing(sqlite3.connect(path)) as database:
            table.to_pandas().to_sql("events", database, index=False)
    else:
        text = {
            "csv": format_csv(rng, [header, *rows]),
            "jsonl": pl.DataFrame(table).write_ndjson(),
            "json": json.dumps(table.to_pylist()),
        }
        compress = rng.choice(
            [
                bytes,
                bytes,
                lambda data: gzip.compress(data, mtime=0),
                bz2.compress,
                lzma.compress,
                zstd.compress,
                compress_zip,
            ]
        )
        path.write_bytes(compress(text[file_format].encode()))
    return path


def list_interactions(log):
    histories = log.histories
    domains = [log.catalog.domains[domain].lower() for domain in histories.get_domain_indices()]
    users, items = log.users.gather(histories.get_user_indices()), log.catalog.items.gather(histories.matrix.indices)
    return list(zip(users, domains, items, strict=True))


def build_records(*rows):
    return [dict(zip(["user", "item", "domain", "rating"], row.split(), strict=False)) for row in rows]


@pytest.mark.parametrize("seed", range(72))
def test_log_is_the_same_in_any_format_header_spelling_and_time_zone(tmp_path, seed):
    rng = random.Random(seed)
    events = generate_events(rng)
    times = {}
    for user, item, domain, time in events:
        times.setdefault((user, domain, item), []).append(time)
    path = write_randomly(rng, events, FORMATS[seed % len(FORMATS)], tmp_path)

    log = read_log([path], {}, block_rows=16)

    assert list_interactions(log) == sorted(times)
    assert list(log.histories.first_time) == [min(times[pair]) for pair in sorted(times)]
    assert list(log.histories.last_time) == [max(times[pair]) for pair in sorted(times)]
    activity, domains = log.activity, np.char.lower(log.catalog.domains)
    assert list(zip(log.users.gather(activity.users), domains[activity.domains], activity.days, strict=True)) == sorted(
        {(user, domain, time // 86_400) for user, _, domain, time in events}
    )
    assert (log.histories.tried == log.histories.seen).all()
    assert log.histories.n_items == len({pair[1:] for pair in times})
    assert log.files == (path,)


@pytest.mark.parametrize("seed", range(45))
def test_damaged_file_is_rejected_or_keeps_its_intact_rows(tmp_path, capfd, seed):
    rng = random.Random(seed)
    path = write_randomly(rng, generate_events(rng), FORMATS[seed % len(FORMATS)], tmp_path)
    data, expected = path.read_bytes(), set(list_interactions(read_interactions(path)))
    has_checksum = data.startswith((b"PK", b"\x1f\x8b", b"BZh", b"\xfd7zXZ"))
    for index in rng.sample(range(len(data)), 4):
        for is_truncated in (True, False):
            path.write_bytes(data[:index] + (b"" if is_truncated else rng.randbytes(3) + data[index + 3 :]))
            try:
                found = set(list_interactions(read_interactions(path)))
            except DripError as error:
                assert str(error).startswith(f"{path}: ")
                continue
            if has_checksum:
                assert found == expected
            elif is_truncated:  # only the last row of a text file can be incomplete
                assert len(found - expected) <= 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress, compress_zip])
def test_truncated_archive_is_rejected(write_file, compress):
    data = compress(("user,item,domain\n" + "".join(f"{number},1,books\n" for number in range(5000))).encode())
    for size in (len(data) // 2, len(data) - 4):
        with pytest.raises(DripError, match="damaged or truncated"):
            read_interactions(write_file(data[:size]))


def test_matrix_is_ordered_by_sorted_ids():
    log = read_interactions(build_records("b 1 games", "a 2 books", "a 1 books", "a 2 books"))
    assert (log.users.to_list(), log.catalog.items.to_list()) == (["a", "b"], ["1", "2", "1"])
    matrix = log.histories.matrix
    assert matrix.toarray().tolist() == [[1, 1, 0], [0, 0, 1]]
    assert (matrix.dtype, matrix.indices.dtype, matrix.indptr.dtype) == (np.float32, np.int32, np.int32)
    assert read_interactions(log) is log


def test_row_below_min_rating_still_makes_its_domain_tried(caplog):
    rows = build_records("a 1 books 5", "a 1 books 1", "a 9 games 2", "b 1 games 4", "c 9 games 1", "d 1 games")
    log = read_interactions(rows, min_rating=4)
    assert list_interactions(log) == [("a", "books", "1"), ("b", "games", "1"), ("d", "games", "1")]
    assert log.histories.tried.tolist() == [[True, True], [False, True], [False, True], [False, True]]
    assert log.histories.n_items == 2
    assert "removed 3 of 6 rows. Kept 1 row(s) with no rating" in caplog.text


def test_minimum_counts_repeat_until_both_hold(caplog):
    core = ["a 1 books", "a 2 games", "b 1 books", "b 2 games"]
    log = read_interactions(
        build_records(*core, "c 0 books", "c 3 games", "d 3 games", "d 1 books"), min_user_rows=2, min_item_rows=2
    )
    assert list_interactions(log) == list_interactions(read_interactions(build_records(*core)))
    assert log.histories.tried.tolist() == [[True, True]] * 4
    assert "removed 4 of 8 interactions, with 2 item(s) and the whole history of 2 user(s)" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_rating": 3}, r"`min_rating` 3 empties the domain 'games': 1 row\(s\) before, 0 after"),
        ({"min_rating": 9}, r"`min_rating` 9 empties the domain 'books': 2 row"),
        ({"min_item_rows": 2}, r"`min_item_rows` 2 empties the domain 'games': 1 row\(s\) before, 0 after"),
        ({"min_user_rows": -1}, "an integer"),
        ({"min_rating": "high"}, "must be a number"),
        ({"columns": ["user"]}, "a string"),
        ({"min_ratings": 3}, "Did you mean 'min_rating'"),
        ({"user_column": "buyer"}, "no column 'buyer'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(DripError, match=message):
        read_interactions(build_records("a 1 books 5", "b 1 books 5", "a 1 games 1"), **options)


def test_min_rating_requires_ratings():
    with pytest.raises(DripError, match="`rating_column`"):
        read_interactions(build_records("a 1 books"), min_rating=3)


@pytest.mark.parametrize("text", ["", "user,item,domain\n", "user,item,domain\n,1,books\n"])
def test_empty_log_is_rejected(write_file, text):
    with pytest.raises(DripError, match="it is empty"):
        read_interactions(write_file(text))


@pytest.mark.parametrize(("form", "count"), [("{0} {1} {1}", 30), ("{1} {0} {1}", 30), ("{0} {0} {1}", 501)])
def test_domain_column_of_ids_is_rejected(form, count):
    with pytest.raises(DripError, match="`domain_column`"):
        read_interactions(build_records(*(form.format(small, large) for small in range(3) for large in range(count))))


def test_maximum_domain_count_is_read():
    log = read_interactions(build_records(*(f"{small} {small} d{large}" for small in range(3) for large in range(500))))
    assert log.histories.counts.tolist() == [[1] * 500] * 3


def test_domains_keep_their_commonest_spelling_and_sort_by_normalized_name():
    names = [
        "Vid\u00e9o",
        "vide\u0301o",
        "Vid\u00e9o",
        "\uff56id\u00e9o",
        "food",
        "Food",
        "Food ",
        "apps",
        "Beauty & Spas",
    ]
    log = read_interactions([{"user": "u", "item": index, "domain": name} for index, name in enumerate(names)])
    assert log.catalog.domains == ("apps", "Beauty & Spas", "Food", "Vid\u00e9o")
    assert log.histories.counts.tolist() == [[1, 1, 3, 4]]
    assert log.catalog.find_domains(names).tolist() == [3, 3, 3, 3, 2, 2, 2, 0, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [(["7 a x", "7.0 a y"], "user ids '7' and '7.0'"), (["a -3 x", "b -3.0 x"], "item ids '-3' and '-3.0'")],
)
def test_id_written_as_both_integer_and_float_is_rejected(rows, message):
    with pytest.raises(DripError, match=message):
        read_interactions(build_records(*rows))


def test_similar_ids_remain_distinct():
    log = read_interactions(build_records("007 1 x", "7 1.0 y", "NA 1.5 x", "null 1 x", "8.0 v1 x", "8.5 v1.0 x"))
    assert log.users.to_list() == ["007", "7", "8.0", "8.5", "NA", "null"]


def test_empty_file_is_accepted_only_as_a_part_of_a_directory(write_file, tmp_path):
    paths = write_file("user,item,domain\nu,1,books\n", "log/0.csv"), write_file("", "log/1.csv")
    assert list_interactions(read_interactions(tmp_path / "log")) == [("u", "books", "1")]
    with pytest.raises(DripError, match=r"1\.csv: it is empty"):
        read_interactions(*paths)
