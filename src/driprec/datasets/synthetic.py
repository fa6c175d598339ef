"""A synthetic platform whose users' preference clusters apply in every domain, and its response to campaigns."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from driprec.data.activity import DAY

_CLUSTER_NAMES = ["Space", "Mystery", "Pirate", "Garden", "Dragon", "Desert", "Robot", "Ocean", "Jazz", "Winter"]
_ITEM_KINDS = {"books": "novel", "films": "film", "games": "game", "music": "album"}
_TITLE_NOUNS = [
    "Voyage",
    "Secret",
    "Kingdom",
    "Nights",
    "Legend",
    "Echo",
    "Frontier",
    "Tales",
    "Dawn",
    "Riddle",
    "Road",
]
_START_TIME = 1_704_067_200  # 2024-01-01
_SPAN_SECONDS = 731 * DAY


@dataclass(frozen=True)
class Platform:
    events: pl.DataFrame
    """user, item, domain, timestamp, event"""
    items: pl.DataFrame
    """domain, item, title, cluster"""
    users: pl.DataFrame
    """user, cluster"""


def generate_platform(
    n_users: int = 4000,
    n_items: int = 2400,
    n_domains: int = 4,
    n_clusters: int = 8,
    history: float = 10,
    adoption_rate: float = 1.5,
    cluster_share: float = 0.8,
    seed: int = 0,
) -> Platform:
    """Generate two years of events, with long-tailed user activity and item popularity.

    `history` is a user's mean event count in a domain, `adoption_rate` the rate at which users enter further domains,
    and `cluster_share` the share of a user's events that are drawn from the items of the user's own cluster.
    """
    rng = np.random.default_rng(seed)
    user_clusters = rng.integers(n_clusters, size=n_users)
    activity_levels = rng.lognormal(0, 0.6, n_users)
    join_times = rng.random(n_users)
    churn_times = np.minimum(1, join_times + rng.exponential(0.8, n_users))

    # Each cluster has its own domain preferences. Entry delays shrink with activity, and entries stop at churn.
    domain_preferences = rng.dirichlet(np.full(n_domains, 2.0), n_clusters)
    delays = rng.exponential(size=(n_users, n_domains)) / domain_preferences[user_clusters]
    delays -= delays.min(axis=1, keepdims=True)
    entry_times = join_times[:, None] + delays / (adoption_rate * activity_levels[:, None])
    users, domains = np.nonzero(entry_times <= churn_times[:, None])
    event_counts = 1 + rng.poisson((history - 1) * activity_levels[users] / activity_levels.mean())
    users, domains = np.repeat(users, event_counts), np.repeat(domains, event_counts)
    fractions = rng.random(len(users))
    fractions[np.cumsum(event_counts) - event_counts] = 0
    times = entry_times[users, domains] + fractions * (churn_times[users] - entry_times[users, domains])

    cluster_size = max(1, n_items // n_domains // n_clusters)  # items of one cluster in one domain
    is_own_cluster = rng.random(len(users)) < cluster_share
    item_clusters = np.where(is_own_cluster, user_clusters[users], rng.integers(n_clusters, size=len(users)))
    popularity_cdf = np.cumsum((np.arange(cluster_size) + 3.0) ** -0.9)
    items = np.searchsorted(popularity_cdf / popularity_cdf[-1], rng.random(len(users))) * n_clusters + item_clusters

    domain_names = pl.Series([*_ITEM_KINDS, *(f"service{index + 1}" for index in range(len(_ITEM_KINDS), n_domains))])
    user_ids = "u" + pl.Series(np.arange(n_users) + 1).cast(pl.String)
    item_ids = pl.Series(np.arange(cluster_size * n_clusters) + 1).cast(pl.String)
    events = {
        "user": user_ids.gather(users),
        "item": item_ids.gather(items),
        "domain": domain_names.gather(domains),
        "timestamp": _START_TIME + (times * (_SPAN_SECONDS - 1)).astype(np.int64),
        "event": pl.Series(["view", "purchase"]).gather(rng.integers(2, size=len(users), dtype=np.uint32)),
    }
    catalog = pl.concat(_build_domain_items(name, item_ids, n_clusters) for name in domain_names[:n_domains])
    return Platform(pl.DataFrame(events), catalog, pl.DataFrame({"user": user_ids, "cluster": user_clusters}))


def generate_user_features(users: pl.Series, seed: int = 0) -> pl.DataFrame:
    """Generate a `device`, on which the response to a message depends, and an `age`, on which nothing does."""
    rng = np.random.default_rng(seed)
    devices = rng.choice(["mobile", "desktop", "tv"], len(users), p=[0.3, 0.5, 0.2])
    return pl.DataFrame({"user": users, "device": devices, "age": rng.integers(18, 80, len(users))})


def simulate_campaign(
    events: pl.DataFrame, user_features: pl.DataFrame, campaign: pl.DataFrame, start: int, days: int, seed: int = 0
) -> pl.DataFrame:
    """Return `events` as they would be if the treated rows of `campaign` had been sent on the day `start`.

    The planted effect is uneven. A mobile user with a row in the previous 180 days adopts within `days` with an extra
    probability of 0.2. Of the other users who would have adopted anyway, 30% now never do.
    """
    rng, time = np.random.default_rng(seed), start * DAY
    recent_users = events.filter(pl.col("timestamp").is_between(time - 180 * DAY, time, "left"))["user"]
    messages = campaign.filter(group="treatment").select("user", "domain").sort("user", "domain")
    messages = messages.join(user_features, "user", maintain_order="left").with_columns(
        is_responsive=(pl.col("device") == "mobile") & pl.col("user").is_in(recent_users.implode()),
        draw=rng.random(len(messages)),
    )
    deterred = messages.filter(~pl.col("is_responsive"), pl.col("draw") < 0.3)
    persuaded = messages.filter("is_responsive", pl.col("draw") < 0.2)
    adoptions = persuaded.select(
        "user",
        item=pl.Series(rng.integers(1, 5, len(persuaded))).cast(pl.String),
        domain="domain",
        timestamp=time + (rng.beta(1, 4, len(persuaded)) * days * DAY).astype(np.int64),
        event=pl.lit("purchase"),
    )
    is_later = pl.col("timestamp") >= time
    later = events.filter(is_later).join(deterred, ["user", "domain"], "anti", maintain_order="left")
    return pl.concat([events.filter(~is_later), later, adoptions])


def _build_domain_items(domain: str, item_ids: pl.Series, n_clusters: int) -> pl.DataFrame:
    popularity_ranks, clusters = np.divmod(np.arange(len(item_ids)), n_clusters)
    volumes, nouns = np.divmod(popularity_ranks, len(_TITLE_NOUNS))
    title = pl.format(
        "{} {} {} ({})",
        pl.lit(pl.Series(_CLUSTER_NAMES).gather(clusters % len(_CLUSTER_NAMES))),
        pl.lit(pl.Series(_TITLE_NOUNS).gather((nouns + clusters + ord(domain[0])) % len(_TITLE_NOUNS))),
        pl.lit(pl.Series(volumes + 1)),
        pl.lit(_ITEM_KINDS.get(domain, "item")),
    )
    return pl.DataFrame({"item": item_ids}).select(domain=pl.lit(domain), item="item", title=title, cluster=clusters)
