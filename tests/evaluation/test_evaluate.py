import base64
import logging
import re
import shutil

import numpy as np
import planted
import polars as pl
import pytest
import torch

import driprec
from driprec import DripError
from driprec.data.splitting import draw_split
from driprec.evaluation.holdout import HoldoutProtocol
from driprec.evaluation.runner import build_methods
from driprec.evaluation.tables import Table
from driprec.metrics import rank_holdout
from driprec.models.baselines.item_knn import ItemKnn
from driprec.models.config import Config
from driprec.models.registry import get_registry

QUICK = ["popularity", "item-knn"]


@pytest.fixture(scope="module")
def evaluation():
    return driprec.evaluate(planted.get_log(), ["drip", *QUICK], seeds=2, effort="fast")


@pytest.fixture(scope="module")
def stored_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    driprec.evaluate(planted.get_log(), "item-knn", output=directory)
    return directory


def count_reused_runs(directory, caplog, **keywords):
    caplog.clear()
    with caplog.at_level(logging.INFO, "driprec"):
        driprec.evaluate(**{"data": planted.get_log()} | keywords, methods="item-knn", output=directory)
    return caplog.text.count("reused from an earlier evaluation")


def test_results_hold_every_method_seed_task_and_metric(evaluation):
    results = evaluation.results
    assert results.columns == ["method", "seed", "task", "metric", "value"]
    assert len(results.filter(metric="ndcg@20")) == 3 * 2 * 4
    assert {"recall@50", "kld@20", "coverage@20", "fit_seconds", "rank_seconds"} < set(results["metric"])
    assert evaluation.get_values("drip", "coverage@20")[0] > 1.5 * evaluation.get_values("popularity", "coverage@20")[0]
    assert np.ptp(evaluation.get_values("drip")) > 0 == np.ptp(evaluation.get_values("popularity"))
    assert "above popularity" in evaluation.verdict[-1]
    assert "a clear lead" in evaluation.verdict[-1]


def test_the_ndcg_of_popularity_equals_a_direct_calculation(evaluation):
    events = planted.get_platform().events.select("user", "domain", "item").unique()
    train = events.join(evaluation.split, ["user", "domain"], "anti")
    hidden = events.join(evaluation.split.filter(part="test"), ["user", "domain"])
    ranked = train.group_by("domain", "item").len().sort("len", "domain", "item", descending=[True, False, False])
    scores = []
    for (user,), rows in hidden.filter(domain="games").group_by("user"):
        assert "games" not in train.filter(user=user)["domain"]
        top = ranked.filter(domain="games")["item"][:20]
        gains = sum(1 / np.log2(index + 2) for index, item in enumerate(top) if item in rows["item"])
        scores.append(gains / sum(1 / np.log2(index + 2) for index in range(min(20, len(rows)))))
    assert evaluation.get_values("popularity", task="games")[0] == pytest.approx(np.mean(scores))


def test_the_default_split_hides_some_but_not_all_domains_of_half_the_overlapping_users():
    data = planted.get_log().histories
    split = draw_split(data)
    rows = np.concatenate(list(split.rows.values()))
    assert len(set(rows)) == len(data.find_overlapping_users()) // 2 == split.hidden.any(axis=1).sum()
    assert (data.seen & ~split.hidden)[rows].any(axis=1).all()
    assert not (split.hidden & ~data.seen).any()
    assert np.array_equal(split.hidden, draw_split(data).hidden)


def test_repeated_rows_change_nothing(evaluation):
    events = planted.get_platform().events
    again = driprec.evaluate([events, events.reverse()], "popularity")
    assert again.split.equals(evaluation.split)
    assert again.get_values("popularity") == evaluation.get_values("popularity")[0]


def test_changing_hidden_test_rows_changes_no_list(evaluation):
    events = planted.get_platform().events.join(evaluation.split, ["user", "domain"], "left")
    changed = events.with_columns(item=pl.when(part="test").then(pl.lit("1")).otherwise("item"))
    changed = pl.concat(
        [changed, events.filter(part="test").unique(["domain", "item"]).join(changed, ["domain", "item"], "anti")]
    )
    lists = []
    for table in (events, changed):
        protocol = HoldoutProtocol(
            driprec.read_interactions(table), evaluation.split, None, "test", torch.device("cpu"), {}
        )
        scorer = protocol.fit_method(get_registry().build_method("drip", "fast"), seed=0).scorer
        lists.append(rank_holdout(scorer, protocol.holdout, 10))
    assert np.array_equal(lists[0].items, lists[1].items)
    assert np.array_equal(lists[0].scores, lists[1].scores)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("nobody", "books", "test")], "not in the data, such as user 'nobody'"),
        ([("{}", "books", "train")], "Unknown part 'train'"),
        ([("{}", "books", "test"), ("{}", "films", "validation")], "in both parts"),
        ([("{}", "books", "validation")], "no test users"),
    ],
)
def test_an_invalid_split_is_rejected(rows, message):
    user = planted.find_users_with("books", "films", "games")[0]
    split = [{"user": name.format(user), "domain": domain, "part": part} for name, domain, part in rows]
    with pytest.raises(DripError, match=message):
        driprec.evaluate(planted.get_log(), "popularity", split=split)


@pytest.mark.parametrize(
    "changes",
    [
        {"config": {"item-knn": {"neighbours": 50}}},
        {"held_out": 0.3},
        {"part": "validation"},
        {"data": planted.get_platform().events[30:]},
    ],
    ids=["settings", "split", "part", "data"],
)
def test_a_stored_run_is_not_reused_for_other_inputs(changes, stored_runs, tmp_path, caplog):
    assert count_reused_runs(shutil.copytree(stored_runs, tmp_path / "results"), caplog, **changes) == 0


def test_stored_runs_are_reused_unless_corrupt(stored_runs, tmp_path, caplog):
    directory = shutil.copytree(stored_runs, tmp_path / "results")
    assert count_reused_runs(directory, caplog, seeds=2, split=directory / "split.csv") == 1
    next((directory / "runs").iterdir()).write_text("{")
    assert count_reused_runs(directory, caplog, seeds=2) == 1


def test_one_failure_keeps_the_other_results_and_sets_the_exit_status(drip, fresh_registry, tmp_path):
    class Broken(driprec.Method):
        def fit(self, data, resources, seed):
            return 1 / 0

    driprec.register_method("broken", Broken)
    planted.get_platform().events.write_csv("log.csv")
    status, _, messages = drip("evaluate", "log.csv", "--method", "broken", "--method", "popularity", "-o", "out")
    assert status == 2
    assert "broken failed" in messages
    assert "ZeroDivisionError" in (tmp_path / "out/report.html").read_text()
    assert set(pl.read_csv("out/results.csv")["method"]) == {"popularity"}


def test_named_and_unnamed_lists_are_scored_with_ineligible_entries_skipped(drip, evaluation, tmp_path):
    events = planted.get_platform().events
    events.write_csv("log.csv")
    hidden = events.join(evaluation.split.filter(part="test"), ["user", "domain"]).select("user", "domain", "item")
    ineligible = events.join(hidden, ["user", "domain"], "anti").select("user", "domain", "item", rank=1)
    ineligible = ineligible.join(evaluation.split, ["user", "domain"], "anti")
    (tmp_path / "day=1").mkdir()
    pl.concat([hidden.with_columns(rank=2), ineligible]).write_csv("day=1/all.csv")
    hidden.filter(domain="games").write_csv("games.csv")
    arguments = ("evaluate", "log.csv", "--method", "popularity", "--lists", "day=1/all.csv", "-o", "out")
    assert drip(*arguments, "--lists", "legacy=games.csv")[0] == 0
    results = pl.read_csv("out/results.csv").filter(metric="ndcg@20")
    assert results.filter(method="given-lists")["value"].to_list() == pytest.approx([1] * 4)
    legacy = dict(results.filter(method="legacy").select("task", "value").rows())
    assert (legacy["games"], legacy["books"]) == pytest.approx((1, 0))
    assert "'given-lists' twice" in drip(*arguments, "--lists", "games.csv")[2]
    assert "differ from all methods: 'als'" in drip(*arguments, "--lists", "als=games.csv")[2]


def test_lists_made_from_the_full_log_are_refused(model):
    with pytest.raises(DripError, match="avoids every domain that is scored"):
        driprec.evaluate(planted.get_log(), "popularity", lists=model.recommend())


def test_a_split_can_be_used_again_with_lapsed_after():
    log = driprec.read_interactions(planted.get_platform().events, lapsed_after="100d")
    first = driprec.evaluate(log, "popularity")
    assert driprec.evaluate(log, "popularity", split=first.split).get_values("popularity") == first.get_values(
        "popularity"
    )


def test_groups_expand_to_their_members_once_and_a_misspelling_gets_a_suggestion():
    methods = build_methods(["mmoe", "paper", "popularity"], "default", Config())
    assert len(methods) == 9
    with pytest.raises(DripError, match="Did you mean 'unicdr'"):
        build_methods("uncdr", "default", Config())


def test_the_command_lists_every_method_without_data(drip):
    status, output, _ = drip("evaluate", "--list-methods")
    assert status == 0
    assert [line.split()[0] for line in output.splitlines()[2:]] == list(get_registry())


def test_ablations_inherit_the_configured_settings_of_their_base():
    methods = build_methods("ablations", "default", Config({"drip-paper": {"heads": 8}}))
    assert methods["paper-many-to-one-a"].heads == 8
    assert methods["drip-no-domain-head"].model_dump() == get_registry().build_method("drip").model_dump()


def test_fixed_domain_preferences_change_only_the_merge():
    names = ["drip-paper", "paper-uniform-domains", "paper-active-domains"]
    result = driprec.evaluate(planted.get_log(), names, config={"drip-paper": {"epochs": 6}})
    assert len({result.get_values(name, task="games")[0] for name in names}) == 1
    assert len({result.get_values(name, "kld@20")[0] for name in names}) == 3
    assert [row[0] for row in result.tables[1].rows] == names[1:]


def test_the_report_explains_its_methods_and_only_the_marks_that_it_uses(evaluation):
    page = driprec.evaluate(planted.get_log(), QUICK).report
    assert ItemKnn.__doc__ in page
    assert not set("±†") & set(page)
    assert re.findall(r'<th scope="col">(.*?)<', page)[:2] == ["Method", "N@20"]
    assert "± is the standard deviation" in evaluation.report


def test_the_report_fetches_nothing_and_keeps_names_as_text():
    name = "<script>$x^{</script>"
    events = planted.get_platform().events.with_columns(pl.col("domain").replace({"games": name, "films": "all"}))
    result = driprec.evaluate(events, QUICK)
    page = result.report
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert not re.search(r'(src|srcset|href)="(?!data:)', page)
    plots = [base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)"', page)]
    assert "&lt;script&gt;$x^{" in plots[2]
    assert result.tasks == ["all", name, "all (domain)", "books"]


def test_markdown_and_latex_escape_names():
    table = Table("a_b & 5%", ["x|y", "N"], [["\\input{f}", "1 ± 2†"]])
    assert r"| x\|y | N |" in table.format_markdown()
    assert r"\caption{a\_b \& 5\%}" in table.format_latex()
    assert r"\textbackslash{}input\{f\} & 1 $\pm$ 2$\dagger$ \\" in table.format_latex()
