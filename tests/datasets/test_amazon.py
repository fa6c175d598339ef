import gzip
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest

from driprec.datasets.amazon import RECIPES

TIMESTAMP = 1_365_811_200


def write_ratings(directory, platform, overlap_minimum, single_minimum):
    """Write the publisher's format: no header, then user, item, rating and Unix seconds.

    Core users pass every filter in every domain. Return the (user, domain, item count) expected for the other users.
    """
    first, second, *_ = RECIPES[platform].domains
    low, high = overlap_minimum, single_minimum
    item_counts = {
        "overlapping": (low, low),
        "single": (high, 0),
        "single, too few": (high - 1, 0),
        "too few in one": (high, low - 1),  # keeps the first domain
        "too few as a single": (high - 1, low - 1),
        "second pass": (low - 1, low),  # passes only until the rare item is removed
        "repeated row": (high - 1, 0),
    }
    directory.mkdir()
    for domain, (category, *_) in RECIPES[platform].domains.items():
        rows = [(f"core{user}", f"00{item}") for user in range(high) for item in range(high)]
        if domain in (first, second):
            rows += [
                (user, f"00{item}") for user, counts in item_counts.items() for item in range(counts[domain == second])
            ]
        if domain == first:
            rows += [
                ("repeated row", "000"),
                ("second pass", "rare"),
                *((f"core{user}", "rare") for user in range(high - 2)),
            ]
        lines = (
            f"{user.replace(',', '')},{item},{index % 5 + 1}.0,{TIMESTAMP}\n" for index, (user, item) in enumerate(rows)
        )
        (directory / f"ratings_{category}.csv").write_text("".join(lines))
    return {
        ("overlapping", first, low),
        ("overlapping", second, low),
        ("single", first, high),
        ("too few in one", first, high),
    }


@pytest.fixture
def ratings(tmp_path):
    write_ratings(tmp_path / "ratings", "p2", 5, 10)
    return tmp_path / "ratings"


@pytest.fixture
def mirror(ratings):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=ratings)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("platform", "minimums", "first_row"),
    [
        ("p1", (10, 20), "book 23 35,987 20 39,049 450 1,726,231"),
        ("p2", (5, 10), "home 13 10,317 10 7,605 125 127,091"),
    ],
)
def test_worked_example_of_the_filters_of_appendix_c1(drip, tmp_path, platform, minimums, first_row):
    expected = write_ratings(tmp_path / "ratings", platform, *minimums)
    status, output, _ = drip("amazon", platform, "--from", "ratings", "-o", "out.csv")
    rows = pl.read_csv("out.csv", infer_schema=False)
    assert status == 0
    assert set(rows.filter(~pl.col("user").str.starts_with("core")).group_by("user", "domain").len().rows()) == expected
    assert set(rows["item"]) == {f"00{item}" for item in range(minimums[1])}
    assert set(rows["timestamp"]) == {str(TIMESTAMP)}
    assert output.splitlines()[2].split() == first_row.split()


def test_downloaded_and_compressed_files_give_the_same_platform(drip, ratings, mirror):
    assert drip("amazon", "p2", "--from", mirror, "-o", "downloaded.csv")[0] == 0
    for path in list(ratings.iterdir()):
        path.with_suffix(".csv.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert drip("amazon", "p2", "--from", ratings, "-o", "local.csv")[0] == 0
    assert pl.read_csv("downloaded.csv").equals(pl.read_csv("local.csv"))


def test_a_missing_file_is_named(drip, ratings, mirror):
    for origin in (mirror, ratings):
        status, _, messages = drip("amazon", "p1", "--from", origin, "-o", "p1.csv")
        assert status == 2
        assert "ratings_Books.csv" in messages
        assert "--from" in messages
