import resource
import signal
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import planted
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import driprec
from driprec import DripError
from driprec.errors import FormatVersionError
from driprec.runtime import artifact

UNUSUAL_IDS = ["007", "7", "NA", "12.0", "=1+1", "9" * 19, 'a,"b"\nc', "日本語", "[red]x", "é"]


@pytest.mark.parametrize("name", ["model", "paper_model", "timed_model"])
def test_the_file_alone_gives_the_same_lists_and_audiences_in_a_new_process(name, request, tmp_path):
    model = request.getfixturevalue(name)
    model.save(tmp_path / "model.drip")
    script = (
        "import driprec; model = driprec.load('model.drip');"
        "model.recommend().write_parquet('lists'); model.audience('games').write_parquet('audience')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_frame_equal(pl.read_parquet(tmp_path / "lists"), model.recommend())
    assert_frame_equal(pl.read_parquet(tmp_path / "audience"), model.audience("games"), abs_tol=1e-5)
    assert driprec.load(tmp_path / "model.drip").info == model.info
    assert stat.S_IMODE((tmp_path / "model.drip").stat().st_mode) == 0o600


def test_any_text_id_comes_back_exactly(tmp_path):
    rows = [{"user": user, "item": item, "domain": "a"} for user in UNUSUAL_IDS for item in UNUSUAL_IDS[:2]]
    rows += [{"user": "both", "item": item, "domain": domain} for item in UNUSUAL_IDS for domain in "ab"]
    driprec.fit(rows, effort="fast").save(tmp_path / "model.drip")
    lists = driprec.load(tmp_path / "model.drip").recommend(UNUSUAL_IDS)
    assert set(lists["user"]) == set(lists["item"]) == set(UNUSUAL_IDS)
    assert set(lists["basis"]) == {"history"}


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped data", "changed metadata", "text"])
def test_a_damaged_file_is_refused(model, tmp_path, damage):
    model.save(path := tmp_path / "model.drip")
    data = path.read_bytes()
    damaged = {
        "empty": b"",
        "truncated": data[:-10],
        "flipped data": data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:],
        "changed metadata": data.replace(b"books", b"boots", 1),
        "text": b"user,item,domain\n",
    }
    path.write_bytes(damaged[damage])
    with pytest.raises(DripError, match="damaged"):
        driprec.load(path)


def test_newer_format_version_is_named(model, tmp_path):
    model.save(path := tmp_path / "model.drip")
    path.write_bytes(path.read_bytes().replace(rb"\"format\": 2", rb"\"format\": 9"))
    with pytest.raises(FormatVersionError, match=r"has format version 9, .* Upgrade driprec"):
        driprec.load(path)


def test_info_reports_the_stored_format_version(drip):
    path = Path(__file__).with_name("formats") / "v1-fast.drip"
    driprec.load(path).save("resaved.drip")
    assert "format version 1" in drip("info", path)[1]
    assert "format version 2" in drip("info", "resaved.drip")[1]


def test_non_finite_model_is_not_saved(model, tmp_path):
    with pytest.raises(DripError, match="not finite"):
        artifact.save_state(replace(model.state, popularity=model.state.popularity * np.nan), tmp_path / "model.drip")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_the_previous_file(model, tmp_path):
    (path := tmp_path / "model.drip").write_text("previous")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(DripError, match="Cannot write"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"


def count_floats(model):
    return sum(array.size for array in artifact.serialize_state(model.state)[1].values() if array.dtype.kind == "f")


@pytest.mark.parametrize("method", ["drip", "drip-paper"])
def test_forgetting_leaves_no_bytes_of_the_ids_and_changes_no_other_list(tmp_path, method):
    events = planted.get_platform().events.with_columns(user="a-long-customer-id-" + pl.col("user") + "-end")
    model = driprec.fit(events, method=method, effort="fast", config={"drip-paper": {"epochs": 2}})
    forgotten = [f"a-long-customer-id-u{number}-end" for number in (1, 450, 900)]
    model.save(path := tmp_path / "model.drip")
    assert all(user.encode() in path.read_bytes() for user in forgotten)
    driprec.load(path).forget(forgotten).save(path)
    assert not any(user.encode() in path.read_bytes() for user in forgotten)
    after, others = driprec.load(path), [*sorted(set(events["user"]) - set(forgotten)), "unknown"]
    assert_frame_equal(after.recommend(others), model.recommend(others))
    assert after.state.histories.matrix.nnz == len(
        events.filter(pl.col("user").is_in(others)).unique(["user", "domain", "item"])
    )
    assert set(after.recommend(forgotten)["basis"]) == {"fallback"}
    if method == "drip-paper":
        assert count_floats(after) < count_floats(model)  # their trained vectors


@pytest.mark.parametrize("name", ["model", "paper_model", "timed_model"])
def test_a_model_with_no_users_serves_histories(name, request, tmp_path):
    model, history = request.getfixturevalue(name), [{"user": "new", "domain": "books", "item": "1"}]
    model.without_users().save(tmp_path / "model.drip")
    reduced = driprec.load(tmp_path / "model.drip")
    assert b"u899" not in (tmp_path / "model.drip").read_bytes()
    assert reduced.info.users == 0
    assert_frame_equal(reduced.recommend(history=history), model.recommend(history=history))
    assert reduced.audience("games", history=history)["user"].to_list() == ["new"]
    with pytest.raises(DripError, match="stores no users"):
        reduced.recommend()


def test_fit_omits_excluded_users_and_the_items_that_only_they_had():
    events = planted.get_platform().events.select("user", "item", "domain")
    private = pl.DataFrame({"user": "excluded", "item": "only theirs", "domain": "books"})
    excluded = driprec.fit([events, private], exclude=["excluded"], effort="fast")
    assert_frame_equal(excluded.recommend(k=200), driprec.fit(events, effort="fast").recommend(k=200), check_exact=True)
