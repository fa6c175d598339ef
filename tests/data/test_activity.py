import numpy as np
import pytest

from driprec.data.activity import UNDATED_DAY, DomainActivity, TriedRule, find_as_of_day, parse_days
from driprec.errors import ParameterError

DAYS = np.arange(730)
ORDINARY_RATES = {
    "constant": np.full(730, 50.0),
    "tiny": np.full(730, 0.1),
    "seasonal": np.where(DAYS % 365 < 90, 80, 0),
    "seasonal with a trickle": np.where((DAYS + 100) % 365 < 120, 80, 0.2),
    "quiet weeks": np.where(DAYS // 7 % 5 < 2, 1.5, 0),
    "weekdays": np.where(DAYS % 7 < 5, 100, 0),
    "monthly": np.where(DAYS % 30 == 0, 500, 0),
    "yearly": np.where(DAYS % 365 == 0, 5000, 0),
    "sparse first year": np.where(DAYS < 365, 0.05, 60),
    "declining": 100 * 0.99**DAYS,
    "flash sale": np.where((DAYS > 720) & (DAYS < 726), 2000, 50),
    "bulk import": np.where(DAYS == 722, 50_000, 50),
}


def sample_days(rates, seed):
    return np.repeat(DAYS[: len(rates)], np.random.default_rng(seed).poisson(rates))


def build_activity(*domain_days):
    days, domains = np.concatenate(domain_days), np.repeat(range(len(domain_days)), list(map(len, domain_days)))
    return DomainActivity(np.zeros_like(days), domains, days, (1, len(domain_days)), find_as_of_day(days) + 1)


@pytest.mark.parametrize("name", sorted(ORDINARY_RATES.keys() - {"seasonal with a trickle"}))
def test_ordinary_log_has_no_outliers(name):
    for seed in range(20):
        days = sample_days(ORDINARY_RATES[name], seed)
        assert find_as_of_day(days) == days.max()


@pytest.mark.parametrize("outliers", [[733], [820], [5000] * 300, [740, 750, 760, 9000], [1200] * 1000], ids=len)
def test_outliers_do_not_move_the_as_of_day(outliers):
    assert find_as_of_day(np.r_[outliers, sample_days(ORDINARY_RATES["constant"], 0), UNDATED_DAY]) == 729


@pytest.mark.parametrize(
    "large_rates", [np.where(DAYS < 715, 1000, 0), np.where(DAYS % 30 == 0, 30_000, 0)], ids=range(2)
)
def test_small_domain_that_continues_after_a_large_one_is_not_an_outlier(large_rates):
    days, row_counts = np.r_[DAYS[large_rates > 0], DAYS, 800], np.r_[large_rates[large_rates > 0], np.full(730, 5), 1]
    domains = np.repeat([0, 1], [np.count_nonzero(large_rates), 731])
    assert find_as_of_day(days, row_counts, domains) == 729


def test_start_ignores_undated_rows_and_placeholder_dates():
    assert build_activity(np.r_[UNDATED_DAY, -20_000, sample_days(ORDINARY_RATES["constant"], 0)]).start == 0


@pytest.mark.parametrize("name", ORDINARY_RATES)
def test_ordinary_domain_is_never_stalled_in_its_second_year(name):
    for seed in range(3):
        growing = sample_days(20 * 2 ** (DAYS / 365), seed + 100)
        activity = build_activity(growing, sample_days(ORDINARY_RATES[name], seed))
        assert [end for end in range(400, 731, 5) if activity.truncate_at(end).find_stalled_domains()] == []


@pytest.mark.parametrize(
    ("name", "silent_days", "stray_days"),
    [
        ("constant", 3, []),
        ("constant", 200, []),
        ("constant", 30, [715, 729]),
        ("sparse first year", 14, []),
        ("weekdays", 14, []),
    ],
)
def test_stalled_domain_is_reported_with_its_last_day(name, silent_days, stray_days):
    days = sample_days(ORDINARY_RATES[name][:-silent_days], 0)
    activity = build_activity(sample_days(ORDINARY_RATES["constant"], 1), np.r_[days, stray_days].astype(int))
    assert activity.find_stalled_domains() == {1: days.max()}


@pytest.mark.parametrize("day_count", [2, 14])
def test_burst_in_a_new_domain_is_not_a_stall(day_count):
    activity = build_activity(sample_days(ORDINARY_RATES["constant"], 0), np.repeat(690 + DAYS[:day_count], 200))
    assert activity.find_stalled_domains() == {}


def test_stall_is_found_in_a_log_of_three_weeks():
    assert build_activity(np.repeat(DAYS[:21], 50), np.repeat(DAYS[:14], 50)).find_stalled_domains() == {1: 13}


def test_tried_domains_lapse_unless_undated():
    activity = DomainActivity(
        np.array([0, 0, 0, 1]), np.array([0, 1, 1, 0]), np.array([UNDATED_DAY, 3, 5, 9]), (2, 2), 10
    )
    assert activity.find_tried(9).tolist() == [[True, True], [False, False]]
    assert activity.find_tried(10, lapse_days=4).tolist() == [[True, False], [True, False]]
    assert activity.count_active_days(3, 9).tolist() == [[0, 2], [0, 0]]


def test_periods_and_events_are_parsed():
    assert [parse_days(period, "horizon") for period in (5, "90d", "2 Weeks", "1y")] == [5, 90, 14, 365]
    assert (
        TriedRule.parse("Purchase, play", "1w")
        == TriedRule.parse(["play", "purchase"], 7)
        == TriedRule(("play", "purchase"), 7)
    )
    with pytest.raises(ParameterError, match="`horizon` '0d' is not a period"):
        parse_days("0d", "horizon")
