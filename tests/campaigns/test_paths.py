import numpy as np
import planted
import polars as pl
import pytest
from scipy.stats import CensoredData, binomtest, ecdf

import driprec
from driprec import DripError
from driprec.campaigns.paths import NEVER, count_daily_outcomes, estimate_adoption

START = 1_735_689_600  # 2025-01-01


def build_events(*rows):
    """Each row is (user, domain, item, day). A day may be fractional or None."""
    records = [(*row[:3], None if row[3] is None else START + int(row[3] * 86_400)) for row in rows]
    return pl.DataFrame(records, ["user", "domain", "item", "timestamp"], orient="row")


def get_path(paths, source, target):
    return paths.table.filter(source=source, target=target).row(0, named=True)


EVENTS = build_events(
    *[("fast", "books", "b", 0), ("fast", "games", "chess", 2), ("fast", "games", "go", 3)],
    *[("slow", "books", "b", 0), ("slow", "games", "chess", 8)],
    *[("late", "books", "b", 0), ("late", "games", "go", 11)],
    *[("dormant", "books", "b", 0)],
    *[("censored", "books", "b", 15), ("censored", "books", "b", 20)],
    *[("reverse", "games", "go", 0), ("reverse", "books", "b", 19)],
    *[("other", "films", "f", 1), ("other", "films", "f", 18)],
)


def test_worked_example():
    items = [{"domain": "games", "item": "chess", "title": "Chess"}]
    paths = driprec.compute_adoption_paths(EVENTS, "10d", "7d", items=items)
    path = get_path(paths, "books", "games")
    # 1 of 5 adopts on day 2. One user is censored on day 5, and then 1 of 3 adopts on day 8.
    assert path["rate"] == pytest.approx(1 - 4 / 5 * 2 / 3)
    assert path["base_rate"] == pytest.approx(1 - 5 / 6 * 3 / 4)
    assert path["ratio"] == pytest.approx(path["rate"] / path["base_rate"])
    assert (path["users"], path["adopters"], path["median_days"], path["left_to_invite"]) == (5, 2, 8, 1)
    assert paths.entry_items.filter(source="books").rows() == [("books", "games", "chess", "Chess", 2)]
    assert (path["entry_items"], paths.as_of) == ("Chess", "2025-01-21")
    assert "associations, not effects" in paths.summary


def test_same_day_entries_are_ordered_by_time_and_undated_rows_come_first():
    events = build_events(
        *[("a", "books", "b", 0.1), ("a", "games", "g", 0.2)],
        *[("tie", "books", "b", 0), ("tie", "games", "g", 0)],
        *[("undated", "books", "b", 0), ("undated", "games", "g", None)],
        *[("b", "books", "b", 0), ("b", "books", "b", 2)],
    )
    paths = driprec.compute_adoption_paths(events, "1d")
    path = get_path(paths, "books", "games")
    assert (path["users"], path["rate"], path["median_days"]) == (2, 0.5, 0)
    assert get_path(paths, "games", "books")["users"] == 0


def simulate_cohort(rng, size):
    delays, follow_up = rng.geometric(0.004, size), rng.integers(0, 150, size)
    return np.where(delays <= follow_up, delays, NEVER), follow_up


def estimate_rate(delays, follow_up):
    """Return the 90-day rate and its limits."""
    estimate = estimate_adoption(count_daily_outcomes(delays[:, None], follow_up, 90))
    return [estimate[name].item() for name in ("rate", "rate_low", "rate_high")]


def test_rate_equals_scipy_kaplan_meier():
    delays, follow_up = simulate_cohort(np.random.default_rng(0), 3000)
    rate, low, high = estimate_rate(delays, follow_up)
    expected = ecdf(CensoredData.right_censored(np.minimum(delays, follow_up), delays == NEVER)).cdf
    interval = expected.confidence_interval()
    assert rate == pytest.approx(expected.evaluate(90))
    assert low == pytest.approx(interval.low.evaluate(90), abs=1e-3)
    assert high == pytest.approx(interval.high.evaluate(90), abs=1e-3)


def test_interval_covers_true_rate_under_censoring():
    rng, true_rate = np.random.default_rng(0), 1 - 0.996**90
    estimates = [estimate_rate(*simulate_cohort(rng, 200)) for _ in range(1000)]
    coverage = np.mean([low <= true_rate <= high for _, low, high in estimates])
    assert coverage == pytest.approx(0.95, abs=0.02)


def test_horizon_beyond_the_log_gives_no_rates():
    paths = driprec.compute_adoption_paths(EVENTS, "99999d")
    assert paths.table["rate"].count() == 0
    assert "shorter horizon" in paths.render_html()


def test_undated_log_gets_overlaps():
    paths = driprec.compute_adoption_paths(EVENTS.drop("timestamp"))
    path = get_path(paths, "books", "games")
    assert (path["users"], path["shared_users"], path["left_to_invite"]) == (6, 4, 2)
    assert (path["overlap"], path["base_overlap"]) == pytest.approx((4 / 6, 4 / 7))
    assert "rate" not in path
    assert "no timestamps" in paths.render_html()


def test_left_to_invite_follows_the_tried_rule():
    events = planted.get_timed_platform().events
    paths = driprec.compute_adoption_paths(events, active_within="10y", tried_on="purchase")
    books, games = (set(events.filter(event="purchase", domain=name)["user"]) for name in ("books", "games"))
    assert get_path(paths, "books", "games")["left_to_invite"] == len(books - games)


def test_counts_add_up_over_batches():
    copies = EVENTS.join(pl.DataFrame({"copy": range(20_000)}), how="cross")
    copies = copies.with_columns(user=pl.format("{} {}", "user", "copy"))
    expected, actual = (driprec.compute_adoption_paths(events, "10d").table for events in (EVENTS, copies))
    assert actual["users"].equals(expected["users"] * 20_000)
    assert actual["rate"].to_list() == pytest.approx(expected["rate"].to_list())


@pytest.mark.parametrize("adopters", [0, 7, 20])
def test_interval_without_censoring_is_wilsons(adopters):
    _, *limits = estimate_rate(np.where(np.arange(20) < adopters, 5, NEVER), np.full(20, 90))
    assert limits == pytest.approx(binomtest(adopters, 20).proportion_ci(method="wilson"))


def test_single_domain_is_refused():
    with pytest.raises(DripError, match="at least two domains"):
        driprec.compute_adoption_paths(EVENTS.filter(domain="books"))


def test_command_writes_a_table_or_an_escaped_page(drip, tmp_path):
    EVENTS.with_columns(pl.col("domain", "item").replace(["games", "chess"], "<i>$x$")).write_csv("events.csv")
    status, output, errors = drip("paths", "events.csv", "--horizon", "10d")
    assert (status, len(pl.read_csv(output.encode()))) == (0, 6)
    assert "not effects" in errors
    assert drip("paths", "events.csv", "--horizon", "10d", "-o", "paths.html")[0] == 0
    page = (tmp_path / "paths.html").read_text()
    assert "&lt;i&gt;$x$" in page
    assert "<i>" not in page
    assert drip("paths", "events.csv", "--horizon", "0d")[0] == 2
