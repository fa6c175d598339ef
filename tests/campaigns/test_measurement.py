from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import driprec
from driprec import DripError
from driprec.errors import CheckError

SINCE = "2025-03-01"
INDICES = np.arange(1000)
IS_CONTROL = INDICES % 5 == 4


def build_rows(users, domain, first_date, day_count=1):
    """One row for each of `users`, spread over `day_count` days."""
    dates = [date.fromisoformat(first_date) + timedelta(index % day_count) for index in range(len(users))]
    return pl.DataFrame({"user": users, "timestamp": pl.Series(dates, dtype=pl.Date)}).with_columns(
        item=pl.lit("1"), domain=pl.lit(domain)
    )


def build_campaign(is_adopter, is_control=IS_CONTROL, control_share=0.2):
    """Return a campaign file for games, and a log in which every user had books and March has the adoptions."""
    users = pl.Series("user", [f"{index:05}" for index in range(len(is_adopter))])
    campaign = pl.DataFrame({"user": users}).with_columns(
        rank=pl.int_range(1, len(users) + 1),
        score=-pl.int_range(len(users)) / 100,
        group=pl.Series(np.where(is_control, "control", "treatment")),
        domain=pl.lit("games"),
        campaign=pl.lit("spring"),
        control_share=control_share,
        as_of=pl.lit("2025-02-28"),
    )
    background = [
        build_rows([f"x{index}" for index in range(90)], name, "2025-01-01", 90) for name in ("games", "music")
    ]
    rows = [build_rows(users, "books", "2025-01-01", 59), build_rows(users.filter(is_adopter), "games", SINCE, 31)]
    return campaign, pl.concat(rows + background)


def get_total(result):
    return result.table.row(0, named=True)


def test_adoption_by_group_and_decile():
    indices = np.arange(2000)
    is_control = indices % 2 == 1
    campaign, log = build_campaign((indices < 200) & (~is_control | (indices < 40)), is_control, 0.5)
    result = driprec.measure(campaign.reverse(), log, since=SINCE)
    columns = result.table.select("decile", "treatment_adopters", "control_adopters", pl.col("extra_adopters").round())
    assert columns.rows()[:3] == [("all", 100, 20, 80), ("1", 100, 20, 80), ("2", 0, 0, 0)]
    assert result.table["finding"].to_list() == ["raised", "raised"] + [None] * 9
    assert "From 2025-03-01 to 2025-03-31" in result.verdict
    assert "raised adoption" in result.verdict
    assert result.cumulative.row(0)[0] == date(2025, 3, 1)
    assert result.cumulative.row(-1) == (date(2025, 3, 31), 0.1, 0.02)
    first_day = get_total(driprec.measure(campaign, log, since=SINCE, until="2025-03-02"))
    assert first_day["treatment_adopters"] + first_day["control_adopters"] == 4


def test_released_audience_file_and_call_still_work(drip):
    campaign, log = build_campaign(INDICES < 100)
    audience = campaign.select("user", "rank", "score", "group")
    expected = driprec.measure(campaign, log, since=SINCE)
    assert driprec.measure(audience, log, "Games", SINCE, "2025-04-01").table.equals(expected.table)
    audience.write_csv("audience.csv"), log.write_csv("events.csv")
    status, _, errors = drip(
        "measure", "audience.csv", "events.csv", "--domain", "games", "--since", SINCE, "-o", "r.csv"
    )
    assert status == 0
    assert expected.verdict in errors
    assert pl.read_csv("r.csv").shape[0] == 11
    assert pl.read_csv("r.csv").columns[:10] == [
        *("decile", "treatment_users", "treatment_adopters", "treatment_rate"),
        *("control_users", "control_adopters", "control_rate", "extra_adopters", "extra_low", "extra_high"),
    ]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (["user", "group", "domain", "control_share"], [], "Sample ratio mismatch"),
        (["user", "group", "domain"], ["--control", "0.2"], "Sample ratio mismatch"),
        (["user", "rank", "group"], ["--domain", "games"], "Ranks are missing"),
    ],
)
def test_file_filtered_to_openers_gets_no_verdict(drip, columns, options, message):
    is_opener = (INDICES < 354) | IS_CONTROL
    campaign, log = build_campaign(INDICES < 100)
    campaign.filter(is_opener).select(columns).write_csv("opened.csv"), log.write_csv("events.csv")
    status, output, errors = drip("measure", "opened.csv", "events.csv", "--since", SINCE, *options)
    assert (status, output) == (2, "")
    assert message in errors
    assert "extra adopters" not in errors


def test_sample_ratio_is_checked_in_each_domain():
    campaign, log = build_campaign(INDICES < 100)
    is_music = (IS_CONTROL & (INDICES < 500)) | (INDICES < 100)
    campaign = campaign.with_columns(domain=pl.Series(np.where(is_music, "music", "games")))
    with pytest.raises(CheckError, match="Sample ratio mismatch: music has 80 treated and 100 control"):
        driprec.measure(campaign, log, since=SINCE)


@pytest.mark.parametrize("first_date", [date(2025, 1, 1), date(2025, 3, 1)])
def test_control_ids_without_leading_zeros_get_no_verdict(first_date):
    campaign, log = build_campaign(INDICES < 100)
    stripped = pl.when(group="control").then(pl.col("user").str.strip_chars_start("0")).otherwise("user")
    with pytest.raises(CheckError, match=r"of 800 treated and 200 of 200 control user\(s\) are absent"):
        driprec.measure(
            campaign.with_columns(user=stripped), log.filter(pl.col("timestamp") >= first_date), since=SINCE
        )


def test_dormant_users_whom_the_campaign_activates_are_not_a_mismatch():
    campaign, log = build_campaign((INDICES < 300) & ~IS_CONTROL)
    result = driprec.measure(
        campaign, log.filter((pl.col("domain") != "books") | (pl.col("user") >= "00300")), since=SINCE
    )
    assert "raised adoption" in result.verdict
    assert result.checks[1].startswith("0 of 800 treated and 60 of 200 control user(s) are absent")


def test_no_treated_adopter_against_many_control_adopters_is_lowered():
    result = driprec.measure(*build_campaign(IS_CONTROL & (INDICES < 120)), since=SINCE)
    assert (get_total(result)["treatment_adopters"], get_total(result)["control_adopters"]) == (0, 24)
    assert "lowered adoption" in result.verdict


def test_inconclusive_verdict_states_an_effect_with_80_percent_power():
    result = driprec.measure(*build_campaign(INDICES < 50), since=SINCE)
    assert f"too small to tell an effect of under {800 * result.detectable_effect:.0f} adopters" in result.verdict
    # The normal approximation at the base rate alone gives 39 adopters, which has under 70% power.
    assert 800 * result.detectable_effect == pytest.approx(49, abs=2)
    assert "use a larger audience" in driprec.measure(*build_campaign(INDICES < 0), since=SINCE).verdict


def test_deciles_follow_the_score_without_ranks_and_are_omitted_without_either():
    campaign, log = build_campaign(INDICES < 100)
    shuffled = campaign.drop("rank").sample(fraction=1, shuffle=True, seed=0)
    assert driprec.measure(shuffled, log, since=SINCE).subgroups["treatment_adopters"].to_list() == [80] + [0] * 9
    assert driprec.measure(shuffled.drop("score"), log, since=SINCE).subgroups.is_empty()


def test_each_domain_and_the_total_over_distinct_users():
    games, log = build_campaign(INDICES < 100)
    music = games[:500].with_columns(domain=pl.lit("Music"))
    music_adopters = games.filter(~IS_CONTROL & (INDICES >= 50) & (INDICES < 250))["user"]
    campaign, log = pl.concat([games, music]), [log, build_rows(music_adopters, "music", SINCE, 31)]
    result = driprec.measure(campaign, log, since=SINCE)
    columns = ["domain", "treatment_users", "treatment_adopters", "control_adopters", "confidence", "finding"]
    assert result.table.select(columns).rows()[:3] == [
        ("all", 800, 200, 20, 0.95, "raised"),
        ("games", 800, 80, 20, 0.975, None),
        ("music", 400, 160, 0, 0.975, "raised"),
    ]
    assert get_total(driprec.measure(campaign, log, "music", SINCE))["treatment_users"] == 400
    assert get_total(driprec.measure(games, log, "music", SINCE))["treatment_adopters"] == 160


def test_subgroups_by_features_and_by_campaign_columns():
    is_mobile = INDICES % 2 == 0
    campaign, log = build_campaign(is_mobile & ~IS_CONTROL & (INDICES % 3 == 0))
    features = pl.DataFrame({"user": campaign["user"], "device": np.where(is_mobile, "mobile", "tv"), "age": INDICES})
    campaign = campaign.with_columns(store=INDICES // 500)
    result = driprec.measure(campaign, log, since=SINCE, by=["device", "age", "store"], user_features=features[:900])
    subgroups = result.subgroups.filter(pl.col("by") != "decile")
    assert subgroups["subgroup"].to_list() == [
        *("mobile", "tv", "(missing)"),
        *("0 to 224", "225 to 449", "450 to 674", "675 to 899", "(missing)"),
        *("0", "1"),
    ]
    assert subgroups["finding"][:2].to_list() == ["raised", None]
    assert subgroups["confidence"].unique().to_list() == [1 - 0.05 / 20]


def test_subgroups_by_a_column_that_the_campaign_changed_are_refused():
    campaign, log = build_campaign(INDICES < 100)
    with pytest.raises(CheckError, match="fixed before the campaign"):
        driprec.measure(campaign.with_columns(opened=~IS_CONTROL & (INDICES >= 500)), log, since=SINCE, by="opened")


@pytest.mark.parametrize(("is_reduced", "change"), [(~IS_CONTROL, "fell"), (INDICES < 0, "did not clearly change")])
def test_activity_in_existing_domains(is_reduced, change):
    campaign, log = build_campaign(~IS_CONTROL & (INDICES < 300))
    visits = [
        build_rows(campaign["user"].filter(INDICES < 700), "books", "2025-03-05"),
        build_rows(campaign["user"].filter(~is_reduced), "books", "2025-03-09"),
    ]
    activity = driprec.measure(campaign, [log, *visits], since=SINCE).activity
    assert (activity.treatment_mean, activity.control_mean) == (0.7 if is_reduced.any() else 1.7, 1.7)
    assert change in str(activity)


def test_prior_adopters_are_left_out(caplog):
    campaign, log = build_campaign(INDICES < 100)
    total = get_total(
        driprec.measure(campaign, [log, build_rows(campaign["user"][:5], "games", "2025-02-01")], since=SINCE)
    )
    assert (total["treatment_users"], total["treatment_adopters"], total["control_users"]) == (796, 76, 199)
    assert "4 of 800 treated and 1 of 200 control user(s) had tried" in caplog.text


def test_since_after_the_campaign_took_effect_gets_no_verdict():
    with pytest.raises(CheckError, match="campaign's first day"):
        driprec.measure(*build_campaign(~IS_CONTROL & (INDICES < 300)), since="2025-03-20")


def test_since_before_the_selection_is_reported(caplog):
    driprec.measure(*build_campaign(INDICES < 100), since="2025-02-20")
    assert "`since` precedes 2025-02-28" in caplog.text


def test_only_a_measured_domain_is_refused_for_a_stalled_feed():
    campaign, log = build_campaign(INDICES < 100)
    users = [f"y{index}" for index in range(900)]
    log = pl.concat([log, build_rows(users, "games", "2025-01-01", 90), build_rows(users, "music", "2025-01-01", 90)])
    assert "extra adopters" in driprec.measure(campaign, log, since=SINCE).verdict  # books stop in February
    stalled = log.filter((pl.col("domain") != "games") | (pl.col("timestamp") < date(2025, 2, 20)))
    with pytest.raises(CheckError, match="games stop on 2025-02-19"):
        driprec.measure(campaign, stalled, since=SINCE)
    assert get_total(driprec.measure(campaign, stalled, since=SINCE, allow_drop=True))["treatment_adopters"] == 0


def test_few_late_adoptions_are_not_outliers():
    campaign, log = build_campaign(INDICES < 3)
    log = log.filter((pl.col("timestamp") < date(2025, 2, 20)) | pl.col("user").str.starts_with("0000"))
    for data in (log, driprec.read_interactions(log)):
        assert get_total(driprec.measure(campaign, data, since=SINCE))["treatment_adopters"] == 3


def test_page_has_the_verdict_and_escapes_names(drip, tmp_path):
    campaign, log = build_campaign(~IS_CONTROL & (INDICES < 300))
    campaign.with_columns(campaign=pl.lit("<i>x"), region=pl.lit("<b>$y$")).write_csv("campaign.csv")
    log.write_csv("events.csv")
    assert drip("measure", "campaign.csv", "events.csv", "--since", SINCE, "--by", "region", "-o", "r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    assert "The campaign raised adoption." in page
    assert 'alt="Cumulative adoption"' in page
    assert "Campaign &lt;i&gt;x" in page
    assert "<i>" not in page
    assert "<b>" not in page


@pytest.mark.parametrize(
    ("transform", "keywords", "message"),
    [
        (lambda table: table.drop("group"), {}, "no control group"),
        (lambda table: table.with_columns(group=pl.lit("treatment")), {}, "no control user"),
        (lambda table: table.with_columns(group=pl.lit("holdout")), {}, "Unknown group 'holdout'"),
        (lambda table: table.with_columns(user="z" + pl.col("user")), {}, "same user ids"),
        (lambda table: table.with_columns(user=pl.lit("00001")), {}, "in both groups"),
        (lambda table: table.with_columns(campaign=pl.col("rank") % 2), {}, "more than one campaign"),
        (lambda table: table.with_columns(control_share=20), {}, "must be a share"),
        (lambda table: table.drop("domain"), {}, "Name its domain"),
        (lambda table: table[:0], {}, "no control group"),
        (pl.DataFrame.clone, {"domain": "gams"}, "Did you mean 'games'"),
        (pl.DataFrame.clone, {"since": None}, "`since` is required"),
        (pl.DataFrame.clone, {"since": "2025-06-01"}, "the log ends on 2025-03-31"),
        (pl.DataFrame.clone, {"until": "2025-04-02"}, "`until` is 2025-04-02, but the log ends on 2025-03-31"),
        (pl.DataFrame.clone, {"until": SINCE}, "must be after"),
        (pl.DataFrame.clone, {"control": 0.1}, "records 0.2"),
        (pl.DataFrame.clone, {"by": "device"}, "Unknown column 'device'"),
        (pl.DataFrame.clone, {"user_features": [{"user": "00001", "a": 1}]}, "only for subgroups"),
        (pl.DataFrame.clone, {"by": "a", "user_features": [{"user": "z", "a": 1}]}, "none of the users"),
        (pl.DataFrame.clone, {"by": "a", "user_features": [{"user": "z", "a": a} for a in (1, 2)]}, "conflicting"),
        (pl.DataFrame.clone, {"ignore_time": True}, "needs times"),
    ],
)
def test_invalid_input_raises(transform, keywords, message):
    campaign, log = build_campaign(INDICES < 100)
    with pytest.raises(DripError, match=message):
        driprec.measure(transform(campaign), log, **{"since": SINCE} | keywords)
