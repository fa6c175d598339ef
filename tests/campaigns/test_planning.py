import numpy as np
import planted
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import driprec
from driprec.campaigns.audience import hash_users
from driprec.campaigns.statistics import compute_detectable_effect, compute_required_size

DOMAINS = ["books", "films", "games"]
CAMPAIGN_COLUMNS = ["user", "rank", "score", "group", "probability", "domain", "campaign", "control_share", "as_of"]


@pytest.fixture
def run_with_model(drip, timed_model):
    timed_model.save("model.drip")
    return lambda command, options: drip(command, "model.drip", *options.split())


@settings(max_examples=20)
@given(
    st.dictionaries(st.sampled_from(DOMAINS), st.integers(1, 4000), min_size=1),
    st.integers(1, 3),
    st.sampled_from([0, 0.1, 0.5]),
    st.sampled_from([0, 0.3, 1]),
    st.integers(2, 9),
)
def test_plan_holds_budgets_cap_exclusions_and_one_control_group(
    timed_model, budgets, max_messages, control, explore, stride
):
    events, excluded = planted.get_timed_platform().events, timed_model.state.users[::stride]
    table = timed_model.plan_campaign(
        budgets, max_messages=max_messages, control=control, explore=explore, exclude=excluded, campaign="c"
    ).table
    for name, count in table.filter(group="treatment")["domain"].value_counts().rows():
        assert count <= budgets[name]
    assert table["user"].value_counts()["count"].max() <= max_messages
    assert not table.select("user", "domain").is_duplicated().any()
    assert not table["user"].is_in(excluded.implode()).any()
    assert table.join(events, ["user", "domain"], "semi").is_empty()
    assert (table["group"] == "control").to_list() == (hash_users(table["user"], "c") < control).tolist()
    assert table.select((pl.col("rank") == pl.int_range(1, pl.len() + 1).over("domain")).all()).item()


def test_objective_equals_an_exact_assignment(timed_model):
    budgets, values, users = (
        {"books": 30, "films": 50, "games": 20},
        {"games": 3.0, "books": 0.5},
        timed_model.state.users,
    )
    plan = timed_model.plan_campaign(budgets, values, users=users[:300], campaign="c")
    treated = users[:300].filter(hash_users(users[:300], "c") >= 0.2).to_frame("user")
    columns = []
    for name, budget in budgets.items():
        probabilities = treated.join(timed_model.audience(name), "user", "left", maintain_order="left")["probability"]
        columns += [probabilities.fill_null(0).to_numpy() * values.get(name, 1)] * budget
    weights = np.array(columns)
    objective = pl.col("probability") * pl.col("domain").replace_strict(values, default=1.0, return_dtype=pl.Float64)
    actual = plan.table.filter(group="treatment").select(objective.sum()).item()
    assert actual == pytest.approx(weights[linear_sum_assignment(weights, maximize=True)].sum(), rel=1e-4)


def test_plan_for_one_domain_is_the_top_of_its_audience(timed_model):
    plan = timed_model.plan_campaign({"Games": 500})
    assert plan.table.columns == CAMPAIGN_COLUMNS
    assert plan.table.equals(timed_model.audience("games", len(plan.table), control=0.2))
    assert plan.table["group"].value_counts().filter(group="treatment")["count"].item() == 500


def test_plan_does_not_depend_on_the_order_of_arguments(timed_model):
    users = timed_model.state.users
    first = timed_model.plan_campaign({"games": 200, "books": 100}, users=users, explore=0.5)
    second = timed_model.plan_campaign({"books": 100, "games": 200}, users=users.reverse(), explore=0.5)
    assert first.table.drop("score", "probability").equals(second.table.drop("score", "probability"))


def test_plan_states_detectable_effect_and_required_budget(timed_model):
    plan = timed_model.plan_campaign({"games": 800, "books": 400}, min_effect=0.02)
    row = plan.domains.filter(domain="games").row(0, named=True)
    assert row["base_rate"] == pytest.approx(plan.table.filter(domain="games")["probability"].mean())
    assert row["detectable_effect"] == compute_detectable_effect(row["base_rate"], 800, row["control_users"], 0.025)
    assert row["required_budget"] == compute_required_size(0.02, row["base_rate"], 0.2, 0.025)
    assert f"Detecting a 2-point rise needs a budget of {row['required_budget']:,}" in plan.summary


def test_budget_above_the_eligible_users_is_filled_and_reported(timed_model):
    plan = timed_model.plan_campaign({"games": 10**6})
    assert set(plan.table["user"]) == set(timed_model.audience("games")["user"])
    assert f"Only {len(plan.table.filter(group='treatment')):,} of the budget of 1,000,000" in plan.summary
    assert "no other user is eligible" in plan.summary
    assert "cannot be measured" in timed_model.plan_campaign({"games": 10}, control=0).summary


def test_follow_up_of_a_treatment_group_needs_a_new_name(timed_model, caplog):
    first = timed_model.plan_campaign({"games": 500})
    timed_model.plan_campaign({"books": 100}, users=first, campaign="follow-up")
    assert "Give a new `campaign`" not in caplog.text
    timed_model.plan_campaign({"books": 100}, users=first)
    assert "Give a new `campaign`" in caplog.text


def test_excluded_and_forgotten_users_are_not_planned(run_with_model, timed_model):
    users = timed_model.plan_campaign({"games": 50}).table.select("user")
    users[:10].write_csv("opt-outs.csv"), users[10:20].write_csv("erased.csv")
    assert run_with_model("forget", "--users erased.csv")[0] == 0
    output = run_with_model("plan", "--budget games=50 --exclude opt-outs.csv")[1]
    assert set(pl.read_csv(output.encode())["user"]) & set(users["user"]) == set(users["user"][20:])


def test_plan_with_no_eligible_user_is_empty(timed_model):
    plan = timed_model.plan_campaign({"*": 5}, exclude=timed_model.state.users)
    assert (plan.table.columns, len(plan.table)) == (CAMPAIGN_COLUMNS, 0)
    assert "0 messages" in plan.summary


def test_explored_users_are_a_random_sample_in_both_groups(timed_model):
    table = timed_model.plan_campaign({"games": 1000}, explore=0.6, control=0.4).table
    assert len(table.filter(group="treatment", selection="random")) == 600
    assert len(table.filter(group="treatment", selection="ranked")) == 400
    scores = timed_model.audience("games")["score"]
    for group in ("treatment", "control"):
        sample = table.filter(group=group, selection="random")["score"]
        assert sample.mean() == pytest.approx(scores.mean(), abs=3.5 * scores.std() / len(sample) ** 0.5)


def test_undated_model_assumes_the_worst_base_rate_and_has_a_stable_name(model, tmp_path):
    plan = model.plan_campaign({"games": 100})
    assert "probability" not in plan.table
    assert plan.table["as_of"].count() == 0
    assert "worst case" in plan.summary
    tighter = model.plan_campaign({"games": 100}, base_rate=0.02)
    assert tighter.domains["required_budget"].item() < plan.domains["required_budget"].item()
    model.forget(model.state.users[:1]).save(tmp_path / "model.drip")
    assert driprec.load(tmp_path / "model.drip").audience("books", control=0.2)["campaign"][0] == plan.experiment.name


def test_new_domain_gets_active_users_without_displacing_the_others():
    model = driprec.fit(planted.get_timed_platform().events, items=[{"domain": "podcasts", "item": "1"}], effort="fast")
    table = model.plan_campaign({"games": 200, "podcasts": 200}).table
    podcasts, games = table.filter(domain="podcasts"), table.filter(domain="games")
    assert table.columns == CAMPAIGN_COLUMNS
    assert podcasts["probability"].count() == 0
    assert podcasts["score"].min() > model.audience("podcasts")["score"].quantile(0.75)
    assert games["probability"].sum() > 0.8 * model.audience("games", len(games))["probability"].sum()


def test_audiences_of_one_model_share_a_control_group(timed_model):
    audiences = pl.concat(timed_model.audience(name, 1000, control=0.2) for name in DOMAINS)
    assert audiences["user"].is_duplicated().any()
    assert audiences.unique(["user", "group"])["user"].is_unique().all()
    assert audiences.select("campaign", "as_of").unique().rows() == [("2025-12-31", "2025-12-31")]


def test_second_wave_draws_new_groups_by_default(timed_model):
    first = timed_model.audience("games", control=0.2)
    second = timed_model.audience("games", control=0.2, as_of="2026-01-31")
    both = first.join(second, "user").filter(group="control")
    assert (both["group_right"] == "control").mean() == pytest.approx(0.2, abs=0.06)


def test_treated_rows_get_lists_in_their_domains(run_with_model):
    status, _, errors = run_with_model("plan", "--budget games=40 --budget books=30 --max-messages 2 -o c.csv")
    assert status == 0
    assert "80% power" in errors
    assert run_with_model("recommend", "--users c.csv -k 2 -o lists.csv")[0] == 0
    expected = pl.read_csv("c.csv").filter(group="treatment").select("user", "domain").rows()
    assert sorted(pl.read_csv("lists.csv").select("user", "domain").rows()) == sorted(expected * 2)


@pytest.mark.parametrize("output", ["c.csv", "c.parquet", "c.jsonl", "c.xlsx"])
@pytest.mark.parametrize("name", ["007", "=1+1"])
def test_campaign_file_is_replaced_only_by_the_same_campaign(timed_model, tmp_path, output, name):
    for budget, campaign in ((50, name), (40, name)):
        driprec.write_campaign(timed_model.plan_campaign({"games": budget}, campaign=campaign), tmp_path / output)
    with pytest.raises(driprec.DripError, match="another campaign"):
        driprec.write_campaign(timed_model.plan_campaign({"games": 50}, campaign="7"), tmp_path / output)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("plan", "--budget games=100 --campaign other"),
        ("plan", "--budget books=100"),
        ("plan", "--budget games=100 --control 0.5"),
        ("plan", "--budget games=100 --exclude copy.csv"),
        ("plan", "--budget games=100 --as-of 2026-02-01"),
        ("audience", "--domain games"),
        ("audience", "--domain books --control 0.2"),
    ],
)
def test_other_campaign_cannot_overwrite_a_campaign_file(run_with_model, tmp_path, command, options):
    assert run_with_model("audience", "--domain games -n 100 --control 0.2 -o a.csv")[0] == 0
    original = (tmp_path / "a.csv").copy(tmp_path / "copy.csv").read_bytes()
    status, _, errors = run_with_model(command, f"{options} -o a.csv")
    assert (status, (tmp_path / "a.csv").read_bytes()) == (2, original)
    assert "another campaign" in errors


def test_released_audience_file_is_replaced_only_under_its_own_name(run_with_model, timed_model):
    timed_model.audience("games", 100, control=0.2, campaign="games")[:, :5].write_csv("a.csv")
    assert run_with_model("audience", "--domain games -n 100 --control 0.2 -o a.csv")[0] == 2
    assert run_with_model("audience", "--domain games -n 100 --control 0.2 --campaign games -o a.csv")[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--budget gams=10", "Did you mean 'games'"),
        ("--budget games=0", "--budget must be an integer from 1"),
        ("--budget games=1.5", "--budget must be a number"),
        ("--budget games=1 --budget Games=2", "twice"),
        ("--budget games=10 --control 1", "--control must be a share"),
        ("--budget games=10 --control -0.1", "--control must be a share"),
        ("--budget games=10 --control nan", "--control must be a share"),
        ("--budget games=10 --value games=0", "--value must be above 0"),
        ("--budget games=10 --value books=2", "has no budget"),
        ("--budget games=10 --max-messages 0", "--max-messages must be"),
        ("--budget games=10 --explore 2", "--explore must be a share"),
        ("--budget games=10 --min-effect 0", "--min-effect must be a share"),
        ("--budget games=10 --campaign=", "--campaign must be printable"),
        ("--budget games=10 --user-features model.drip", "only with --uplift"),
    ],
)
def test_invalid_option_gets_status_2_and_the_cause(run_with_model, tmp_path, options, message):
    status, _, errors = run_with_model("plan", f"{options} -o c.csv")
    assert status == 2
    assert message in errors
    assert not (tmp_path / "c.csv").exists()
