"""Items and domains with no rows, ranked by their text or vectors. Planted titles begin with their cluster's name."""

import json
import os
import subprocess
import sys

import numpy as np
import planted
import polars as pl
import pytest

import driprec
from driprec import DripError
from driprec.models.drip.content import compute_domain_shares

PLATFORM = planted.get_platform()
EVENTS, ITEMS = PLATFORM.events.drop("timestamp"), PLATFORM.items.drop("cluster")
BEFORE_LAUNCH = EVENTS.filter(pl.col("domain") != "games")
USERS = BEFORE_LAUNCH["user"].unique().sort()[:200].to_list()
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def fit_fast(events=BEFORE_LAUNCH, **arguments):
    return driprec.fit(events, effort="fast", **arguments)


def recommend_games(model, **arguments):
    return model.recommend(USERS, domains=["games"], k=10, **arguments)


def replace_titles(words):
    """Return items whose only relevant text is one of `words` for each cluster."""
    return ITEMS.with_columns(title=pl.Series(words).gather(PLATFORM.items["cluster"]) + pl.col("item"))


@pytest.fixture(scope="module")
def launched():
    return fit_fast(items=ITEMS)


def test_a_new_domain_is_ranked_by_titles_with_reasons_of_the_same_cluster(launched):
    lists = recommend_games(launched, explain=True)
    assert set(lists["basis"]) == {"content"}
    assert planted.compute_cluster_share(lists) > 0.9
    first_words = [lists[name].str.split(" ").list.first() for name in ("title", "reason_1_title")]
    assert first_words[0].eq_missing(first_words[1]).mean() > 0.8
    assert [record.has_content for record in launched.info.domains] == [False, False, True]


def test_text_predicts_popularity_in_the_new_domain(launched):
    # The planted titles number the volumes in order of popularity, and the volume 1 holds 11 of a cluster's 20 items.
    assert recommend_games(launched)["title"].str.contains(" 1 ").mean() > 0.75


def test_an_item_that_shares_a_rare_word_with_the_history_is_listed_with_that_reason():
    """The volumes of a cluster have the same audience, so only the shared brand tells them apart."""
    platform = planted.generate_platform(2500, 9000, 3, 6, history=25, adoption_rate=4, cluster_share=0.9, seed=1)
    events = platform.events.drop("timestamp").filter(pl.col("domain") != "games")
    titles = pl.format("{} {}brand{}", pl.col("title").str.extract(r"\w+", 0), pl.col("domain") == "films", "item")
    model = fit_fast(events, items=platform.items.drop("cluster").with_columns(title=titles))
    books = events.filter(domain="books")["item"].unique().sort()[::20].to_list()
    history = [{"user": item, "domain": "books", "item": item} for item in books]
    history += [{"user": item, "domain": "films", "item": item} for item in books]
    matches = model.recommend(history=history, domains=["games"], k=3, explain=True).filter(item=pl.col("user"))
    assert len(matches) > 0.9 * len(books)
    assert (matches["reason_1_domain"] == "books").mean() > 0.9


def test_a_launch_leaves_the_other_domains_to_their_history(launched):
    lists = launched.recommend(domains=["books", "films"], k=5)
    assert set(lists["basis"]) == {"history"}
    assert planted.compute_cluster_share(lists) > 0.85


def test_a_saved_launch_gives_the_same_lists_and_audience(launched, tmp_path):
    launched.save(tmp_path / "model.drip")
    loaded = driprec.load(tmp_path / "model.drip")
    assert recommend_games(loaded, explain=True).equals(recommend_games(launched, explain=True))
    assert loaded.audience("games").equals(launched.audience("games"))


def test_text_changes_nothing_if_every_item_has_rows():
    items = ITEMS.join(EVENTS, ["domain", "item"], "semi")
    assert fit_fast(EVENTS, items=items).recommend(k=5).drop("title").equals(fit_fast(EVENTS).recommend(k=5))


@pytest.mark.parametrize(
    "words", [["宇宙の旅", "探偵物語", "海賊船長", "庭園散歩"], ["อวกาศ", "ปริศนา", "โจรสลัด", "สวนผัก"]]
)
def test_scripts_without_spaces(words):
    assert planted.compute_cluster_share(recommend_games(fit_fast(items=replace_titles(words)))) > 0.9


def test_a_text_column_may_come_from_another_file_and_be_named_like_the_domain_column():
    tags = PLATFORM.items.select("domain", "item", category=pl.format("genre{}", "cluster"))
    model = fit_fast(items=[ITEMS.with_columns(title=pl.lit("Untitled")), tags], text_column="category")
    assert planted.compute_cluster_share(recommend_games(model)) > 0.9
    assert model.info.text_columns == ["title", "category"]


def test_items_and_domains_without_text():
    has_title = (pl.col("domain") != "films") & ((pl.col("domain") != "games") | (pl.col("item") != "1"))
    model = fit_fast(items=ITEMS.with_columns(title=pl.when(has_title).then("title")))
    lists = model.recommend(USERS, domains=["games"], k=80)
    assert lists.filter(basis="fallback")["item"].unique().to_list() == ["1"]
    # Users who have only films get personal lists too, through the factors of their items.
    film_users = BEFORE_LAUNCH.filter((pl.col("domain") == "films").all().over("user"))["user"].unique().to_list()
    assert planted.compute_cluster_share(model.recommend(film_users, domains=["games"], k=10)) > 0.85


def test_text_that_matches_no_other_domain_falls_back_to_the_listed_order(caplog):
    podcasts = pl.DataFrame({"domain": "podcasts", "item": ["z", "a", "m"], "title": ["Pilot x", "Pilot y", "Finale"]})
    lists = fit_fast(EVENTS, items=[ITEMS, podcasts]).recommend(["u1"], domains=["podcasts"])
    assert lists.select("item", "basis").rows() == [("z", "fallback"), ("a", "fallback"), ("m", "fallback")]
    assert "podcasts: lists there fall back to popularity" in caplog.text


def test_a_fallback_item_gets_no_word_match():
    """The podcast's only shared word is in a book that has no rows."""
    added = pl.DataFrame(
        {"domain": ["books", "podcasts", "podcasts"], "item": ["x", "a", "b"], "title": ["Acme", "Pilot", "Acme"]}
    )
    history = [{"domain": "books", "item": "x"}]
    lists = fit_fast(items=[ITEMS, added]).recommend(history=history, domains=["podcasts"])
    assert lists.select("item", "basis").rows() == [("a", "fallback"), ("b", "fallback")]


def test_vectors_in_one_space_transfer_to_a_new_domain():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(4, 6))[PLATFORM.items["cluster"]] + rng.normal(0, 0.2, (len(ITEMS), 6))
    model = fit_fast(items=ITEMS.drop("title"), vectors=ITEMS.select("domain", "item", vector=vectors))
    assert planted.compute_cluster_share(recommend_games(model)) > 0.9


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_new_item_reaches_its_cluster_in_an_established_domain(effort):
    sequel = [{"domain": "games", "item": "sequel", "title": "Pirate Voyage 1 (game)"}]
    lists = driprec.fit(EVENTS, items=[ITEMS, pl.DataFrame(sequel)], effort=effort).recommend(domains=["games"], k=21)
    assert lists.filter(basis="content")["item"].unique().to_list() == ["sequel"]
    reached = lists.group_by("user").agg(reached=(pl.col("item") == "sequel").any()).join(PLATFORM.users, "user")
    assert reached.filter(cluster=2)["reached"].mean() > 0.85
    assert reached.filter(pl.col("cluster") != 2)["reached"].mean() < 0.1


def test_items_that_a_count_filter_dropped_do_not_return_as_new(caplog):
    model = fit_fast(EVENTS, items=ITEMS, min_item_rows=25)
    assert sum(record.items for record in model.info.domains) < len(ITEMS)
    assert set(model.recommend(k=80)["basis"]) <= {"history", "fallback"}
    assert "`min_item_rows`" in caplog.text


def test_a_launch_audience_ranks_users_by_content_affinity():
    model = fit_fast(items=ITEMS.filter((pl.col("domain") != "games") | pl.col("title").str.starts_with("Pirate")))
    for table in (model.audience("games", 100), model.plan_campaign({"games": 100}).table):
        assert (table.join(PLATFORM.users, "user")["cluster"] == 2).mean() > 0.9


def test_the_content_share_falls_linearly_with_shared_users():
    shared_counts = [4000, 4000, 500, 255, 10, 0]
    seen = np.arange(4000)[:, None] < shared_counts
    assert compute_domain_shares(planted.build_matrix(seen, [1] * 6)).tolist() == [0, 0, 0, 0.5, 1, 1]
    # In a small log, a domain is young only beside a much larger one.
    assert compute_domain_shares(planted.build_matrix(seen[:200], [1] * 6)).tolist() == [0, 0, 0, 0, 1, 1]


def test_narrowing_and_the_index_keep_a_launchs_lists():
    platform = planted.generate_platform(2500, 9000, 3, 6, history=25, adoption_rate=4, cluster_share=0.9, seed=1)
    events = platform.events.drop("timestamp").filter(pl.col("domain") != "games")
    model = fit_fast(events, items=platform.items.drop("cluster"))
    assert model.state.scorer.item_vectors.shape[1] <= 64
    lists = model.recommend(events["user"].unique().sort()[:200], domains=["games"], k=10, explain=True)
    assert planted.compute_cluster_share(lists, platform) > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"items": ITEMS, "text_column": "tags"}, "'tags', and no table in `items` has that column"),
        ({"text_column": "tags"}, "no table in `items`"),
        ({"items": [ITEMS, ITEMS[:1].with_columns(title=pl.lit("Other"))]}, "conflicting rows for item '1' in 'books'"),
        ({"items": ITEMS.with_columns(pl.col("item") + ".0")}, "ambiguous"),
        ({"text_encoder": "any"}, "`text_encoder` needs text"),
    ],
)
def test_invalid_item_inputs(arguments, message):
    with pytest.raises(DripError, match=message):
        fit_fast(**arguments)


def run_offline(script, *arguments):
    """Run `script` with the hub client offline, which it reads from the environment at import."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True, check=False
    )


_FIT_WITH_ENCODERS = """
import sys, driprec
directory, *encoders = sys.argv[1:]
for encoder in encoders:
    try:
        inputs = {"items": f"{directory}/items.csv", "text_encoder": encoder}
        driprec.fit(f"{directory}/events.csv", effort="fast", **inputs).save(f"{directory}/model.drip")
    except driprec.DripError as error:
        print(error.parameter, str(error).splitlines()[0])
"""


def test_a_sentence_encoder_matches_synonyms_and_runs_no_model_code(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    if not isinstance(hub.try_to_load_from_cache(ENCODER, "model.safetensors"), str):
        pytest.skip(f"{ENCODER} has not been downloaded.")
    old, new = ["galaxy ", "detective ", "pirate ", "flowers "], ["planets ", "murder ", "buccaneer ", "gardening "]
    is_game = pl.col("domain") == "games"
    items = pl.concat([replace_titles(old).filter(~is_game), replace_titles(new).filter(is_game)])
    items.with_columns(pl.col("title").str.extract(r"\w+", 0)).write_csv(tmp_path / "items.csv")
    BEFORE_LAUNCH.write_csv(tmp_path / "events.csv")
    (custom := tmp_path / "custom").mkdir()
    (custom / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "module.Encoder"}]))
    (custom / "module.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()")

    result = run_offline(_FIT_WITH_ENCODERS, tmp_path, custom, tmp_path / "absent", ENCODER)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("text_encoder Cannot load or run `text_encoder`") == 2
    assert not (tmp_path / "executed").exists()
    model = driprec.load(tmp_path / "model.drip")
    assert model.info.text_encoder == ENCODER
    assert planted.compute_cluster_share(recommend_games(model)) > 0.85
