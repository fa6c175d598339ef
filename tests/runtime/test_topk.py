import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array, random_array
from scipy.special import log_softmax
from threadpoolctl import threadpool_info

from driprec.data.matrix import InteractionMatrix
from driprec.errors import ModelFileError, TrainingError
from driprec.runtime.calibration import build_index, cluster_items
from driprec.runtime.index import ItemIndex
from driprec.runtime.popularity import Popularity
from driprec.runtime.rules import Rules
from driprec.runtime.scorer import Encoding, Scorer, VectorScorer
from driprec.runtime.topk import find_top_k

MERGES = ["probability", "z-score", "raw"]
RULE_NAMES = st.sets(st.sampled_from(["allowed", "excluded", "at_most", "at_least", "weights"]))
SEEDS = st.integers(0, 2**32)
# The ranges give trees of one, two and three levels.
TREE_SIZES = st.lists(st.integers(1, 40) | st.integers(120, 400) | st.integers(2040, 2400), min_size=1, max_size=3)


class MatrixScorer(Scorer):
    def __init__(self, scores, sizes, merge, domain_weights=None):
        self.scores, self.offsets = np.float32(scores), np.cumsum([0, *sizes])
        self.merge, self.domain_weights = merge, domain_weights

    def encode(self, histories, rows):
        return Encoding(rows, None if self.domain_weights is None else self.domain_weights[rows])

    def score(self, encoding, users, domain, out):
        out[:] = self.scores[encoding.queries[users], self.offsets[domain] : self.offsets[domain + 1]]


@dataclass
class StoredQueryScorer(VectorScorer):
    item_vectors: np.ndarray
    offsets: np.ndarray
    queries: np.ndarray
    domain_weights: np.ndarray
    index: ItemIndex | None = None
    merge: str = "probability"
    boosts: csr_array | None = None

    def encode(self, histories, rows):
        return Encoding(
            self.queries[rows], self.domain_weights[rows], None if self.boosts is None else self.boosts[rows]
        )

    def compute_scores(self):
        domains = range(len(self.offsets) - 1)
        scores = np.hstack([self.queries[:, domain] @ self.get_domain_vectors(domain).T for domain in domains])
        return scores if self.boosts is None else scores + np.log1p(self.boosts.toarray())


def rank_users(scorer, eligible_domains, k, rules=None, rows=None):
    eligible_domains = np.asarray(eligible_domains, bool)
    matrix = csr_array((len(eligible_domains), scorer.offsets[-1]), dtype=np.float32)
    rows = np.arange(len(eligible_domains)) if rows is None else rows
    return find_top_k(
        scorer, InteractionMatrix(matrix, scorer.offsets, ~eligible_domains), rows, eligible_domains, k, rules
    )


def draw_rules(rng, names, user_count, sizes, k):
    domain_count, item_count = len(sizes), sum(sizes)
    at_least = rng.multinomial(rng.integers(k + 1), np.ones(domain_count) / domain_count) * ("at_least" in names)
    values = {
        "allowed": rng.random(item_count) < rng.choice([0.003, 0.03, 0.5]),
        "excluded": csr_array(rng.random((user_count, item_count)) < rng.choice([0.4, 0.99])),
        "at_least": at_least,
        "at_most": np.maximum(at_least, rng.integers(k + 1, size=domain_count)),
        "weights": rng.lognormal(0, 2, domain_count),
    }
    return Rules(**{name: values[name] for name in names})


def draw_indexed_scorer(rng, sizes, width, user_count, **index_settings):
    """Entries are multiples of 1/4, so products are exact and many are equal."""
    shapes = (sum(sizes), width), (user_count, len(sizes), width)
    vectors, queries = (np.float32(rng.integers(-4, 5, shape) / 4) for shape in shapes)
    offsets, logits = np.cumsum([0, *sizes]), np.float32(rng.normal(0, 3, shapes[1][:2]))
    index = cluster_items(vectors, offsets, queries, rng.random(logits.shape) < 0.8)
    return StoredQueryScorer(vectors, offsets, queries, logits, replace(index, **index_settings))


def draw_boosts(rng, user_count, sizes):
    """Return None, or boosts for none, few or most of each user's items."""
    shape = (user_count, sum(sizes))
    is_boosted = rng.random(shape) < rng.choice([0, 0.02, 0.9], (user_count, 1))
    return csr_array(np.float32(rng.choice([0.5, 6, 40], shape) * is_boosted)) if rng.random() < 0.5 else None


def merge_scores(scorer, scores, eligible_domains, rules):
    """Return users × items, with -inf outside the eligible domains."""
    parts = np.split(np.float64(scores), scorer.offsets[1:-1], axis=1)
    sizes, weights = np.diff(scorer.offsets), scorer.domain_weights
    log_weights = np.where(eligible_domains, 0 if rules.weights is None else np.log(rules.weights), -1e30)
    if scorer.merge == "z-score":
        parts = [(part - part.mean(1, keepdims=True)) / part.std(1, keepdims=True).clip(1e-12) for part in parts]
        merged = np.hstack(parts) * (1 if weights is None else weights.repeat(sizes, 1))
    elif scorer.merge == "raw":
        merged = scores
    elif weights is None:
        merged = log_softmax(scores + log_weights.repeat(sizes, 1), 1)
    else:
        merged = np.hstack([log_softmax(part, 1) for part in parts])
        merged += log_softmax(weights + log_weights, 1).repeat(sizes, 1)
    return np.where(eligible_domains.repeat(sizes, 1), merged, -np.inf)


def select_by_brute_force(merged_scores, offsets, k, rules):
    """Return each user's list of items."""
    sizes, lists = np.diff(offsets), []
    at_least = np.zeros_like(sizes) if rules.at_least is None else rules.at_least
    at_most = sizes if rules.at_most is None else rules.at_most
    is_candidate = (merged_scores > -np.inf) & (True if rules.allowed is None else rules.allowed)
    is_candidate &= True if rules.excluded is None else ~rules.excluded.toarray()
    for scores, mask in zip(merged_scores, is_candidate, strict=True):
        order = np.argsort(-scores, kind="stable")
        order = order[mask[order]]
        by_domain = [order[(offsets[domain] <= order) & (order < offsets[domain + 1])] for domain in range(len(sizes))]
        reserved, permitted = (
            np.isin(order, np.concatenate([items[:count] for items, count in zip(by_domain, counts, strict=True)]))
            for counts in (at_least, at_most)
        )
        is_free = permitted & ~reserved
        lists.append(order[reserved | is_free & (is_free.cumsum() <= k - reserved.sum())].tolist())
    return lists


def split_by_user(result, user_count):
    return [result.items[result.users == user].tolist() for user in range(user_count)]


@settings(max_examples=300)
@given(
    sizes=st.lists(st.integers(1, 90), min_size=2, max_size=5),
    k=st.integers(1, 25) | st.just(500),
    merge=st.sampled_from(MERGES),
    has_domain_weights=st.booleans(),
    rule_names=RULE_NAMES,
    seed=SEEDS,
)
def test_scan_equals_brute_force(sizes, k, merge, has_domain_weights, rule_names, seed):
    rng = np.random.default_rng(seed)
    scores = np.float32(rng.normal(size=(6, sum(sizes))).round(0 if merge == "raw" else 3))
    weights = np.float32(rng.lognormal(size=(6, len(sizes)))) if has_domain_weights else None
    scorer, rules = MatrixScorer(scores, sizes, merge, weights), draw_rules(rng, rule_names, 6, sizes, k)
    eligible_domains = rng.random((6, len(sizes))) < 0.7

    result = rank_users(scorer, eligible_domains, k, rules)

    merged = merge_scores(scorer, scores, eligible_domains, rules)
    expected = select_by_brute_force(merged, scorer.offsets, k, rules)
    assert result.scores == pytest.approx(merged[result.users, result.items], abs=1e-4)
    assert result.scores == pytest.approx(merged[result.users, np.concatenate(expected).astype(int)], abs=1e-4)
    if merge != "z-score":  # rounding may reorder equal z-scores of different domains, such as ±1
        assert split_by_user(result, 6) == expected


@settings(max_examples=100)
@given(
    sizes=TREE_SIZES,
    width=st.integers(2, 40) | st.sampled_from([64, 255, 256]),
    k=st.integers(1, 25) | st.just(8000),
    rule_names=RULE_NAMES,
    full_read=st.sampled_from(["scan", "index"]),
    seed=SEEDS,
)
def test_reading_all_vectors_equals_brute_force(sizes, width, k, rule_names, full_read, seed):
    rng = np.random.default_rng(seed)
    scorer = draw_indexed_scorer(rng, sizes, width, 4, log_tolerance=-np.inf)
    scorer.index, scorer.boosts = scorer.index if full_read == "index" else None, draw_boosts(rng, 4, sizes)
    rules, eligible_domains = draw_rules(rng, rule_names, 4, sizes, k), rng.random((4, len(sizes))) < 0.8

    result = rank_users(scorer, eligible_domains, k, rules)

    merged = merge_scores(scorer, scorer.compute_scores(), eligible_domains, rules)
    assert split_by_user(result, 4) == select_by_brute_force(merged, scorer.offsets, k, rules)
    assert result.scores == pytest.approx(merged[result.users, result.items], abs=1e-4)


@settings(max_examples=100)
@given(
    sizes=TREE_SIZES,
    width=st.integers(2, 20) | st.sampled_from([33, 256]),
    k=st.integers(1, 60),
    rule_names=RULE_NAMES,
    margin=st.sampled_from([0, 0.3, 2]),
    log_tolerance=st.sampled_from([-4, 5]),
    seed=SEEDS,
)
def test_indexed_scores_do_not_depend_on_k_rules_or_batch(sizes, width, k, rule_names, margin, log_tolerance, seed):
    """A small margin clips many scores. Lists must still be complete, and selections from one full ranking."""
    rng = np.random.default_rng(seed)
    scorer = draw_indexed_scorer(rng, sizes, width, 4, margins=np.full(len(sizes), margin), log_tolerance=log_tolerance)
    scorer.boosts = draw_boosts(rng, 4, sizes)
    rules, eligible_domains = draw_rules(rng, rule_names, 4, sizes, k), rng.random((4, len(sizes))) < 0.8
    merged = np.full((4, sum(sizes)), -np.inf)
    for user in range(4):
        ranking = rank_users(
            scorer, eligible_domains[[user]], sum(sizes), Rules(weights=rules.weights), np.array([user])
        )
        merged[user, ranking.items] = ranking.scores

    result = rank_users(scorer, eligible_domains, k, rules)

    assert np.array_equal(merged > -np.inf, eligible_domains.repeat(sizes, 1))
    assert split_by_user(result, 4) == select_by_brute_force(merged, scorer.offsets, k, rules)
    assert np.array_equal(result.scores, merged[result.users, result.items])
    assert (result.scores <= result.domain_scores + 1e-5).all()


def test_indexed_item_probability_does_not_depend_on_other_domains():
    scorer = draw_indexed_scorer(np.random.default_rng(0), [2500, 300], 8, 5)
    single = rank_users(scorer, [[True, False]] * 5, 20)
    both = rank_users(scorer, [[True, True]] * 5, 20, Rules(at_most=np.array([20, 0])))
    assert np.array_equal(single.items, both.items)
    assert single.scores == pytest.approx(both.scores - both.domain_scores)


@pytest.mark.parametrize("offset", [-5000, -140, -60, 60, 140, 5000])
def test_probabilities_are_invariant_to_large_logit_offsets(offset):
    scorer = MatrixScorer(
        np.add.outer([0, offset], np.log([8, 2, 2, 4, 1, 1])), [4, 2], "probability", np.zeros((2, 2))
    )
    result = rank_users(scorer, [[True, False]] * 2, 3)
    assert result.items.tolist() == [0, 3, 1] * 2
    assert np.exp(result.scores) == pytest.approx([1 / 2, 1 / 4, 1 / 8] * 2, rel=1e-3)


def test_equally_popular_items_are_ordered_by_index_across_domains():
    sizes, counts = [50, 7, 200, 31], np.random.default_rng(0).integers(1, 6, 288)
    scorer = Popularity(counts, np.cumsum([0, *sizes]))
    result = rank_users(scorer, [[True] * 4], 150, Rules(weights=np.ones(4)))
    assert result.items.tolist() == np.argsort(-counts, kind="stable")[:150].tolist()
    assert np.exp(result.scores) == pytest.approx(counts[result.items] / counts.sum(), rel=1e-3)
    shares = np.add.reduceat(counts, scorer.offsets[:-1]) / counts.sum()
    assert np.exp(result.domain_scores) == pytest.approx(shares.repeat(sizes)[result.items], rel=1e-3)


@pytest.mark.parametrize("merge", MERGES)
def test_constant_scores_give_the_lowest_item_indices(merge):
    result = rank_users(MatrixScorer(np.full((1, 500), 0.1), [250, 250], merge), [[True, True]], 3)
    assert result.items.tolist() == [0, 1, 2]


def test_excluded_items_need_not_be_sorted():
    excluded = csr_array((np.ones(3), [3, 0, 1], [0, 3]), shape=(1, 5))
    result = rank_users(MatrixScorer(np.zeros((1, 5)), [5], "raw"), [[True]], 5, Rules(excluded=excluded))
    assert result.items.tolist() == [2, 4]


@pytest.mark.parametrize("is_indexed", [False, True])
def test_empty_domain_gets_no_probability(is_indexed):
    scorer = draw_indexed_scorer(np.random.default_rng(0), [3, 0, 2], 4, 2)
    scorer.index = scorer.index if is_indexed else None
    result = rank_users(scorer, [[True] * 3, [False, True, False]], 10)
    assert result.users.tolist() == [0] * 5
    assert sorted(result.items) == [0, 1, 2, 3, 4]
    assert np.exp(result.scores).sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("is_indexed", [False, True])
def test_threads_blocks_and_concurrent_calls_give_identical_lists(is_indexed, monkeypatch):
    rng = np.random.default_rng(0)
    scorer = draw_indexed_scorer(rng, [3000, 5, 7000], 8, 700)
    scorer.index, eligible_domains = scorer.index if is_indexed else None, rng.random((700, 3)) < 0.6
    scorer.boosts = random_array((700, 10_005), density=0.002, format="csr", dtype=np.float32, rng=rng) * 50
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    singles = [rank_users(scorer, eligible_domains[[user]], 10, rows=np.array([user])) for user in range(700)]
    monkeypatch.delenv("OMP_NUM_THREADS")
    blas_state = threadpool_info()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: rank_users(scorer, eligible_domains, 10), range(4)))

    for result in results:
        assert np.array_equal(result.items, np.concatenate([single.items for single in singles]))
        assert np.array_equal(result.scores, np.concatenate([single.scores for single in singles]))
    assert threadpool_info() == blas_state


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("merge", MERGES)
def test_non_finite_score_raises(merge, value):
    scores = np.arange(40.0)[None]
    scores[0, 18] = value
    with pytest.raises(TrainingError, match="not finite"):
        rank_users(MatrixScorer(scores, [20, 20], merge, np.ones((1, 2))), [[True, True]], 3)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("attribute", ["queries", "domain_weights"])
def test_non_finite_encoding_raises_with_index(attribute, value):
    scorer = draw_indexed_scorer(np.random.default_rng(0), [2500, 300], 8, 1)
    getattr(scorer, attribute)[..., 0] = value
    with pytest.raises(TrainingError, match="not finite"):
        rank_users(scorer, [[True, True]], 3)


@pytest.mark.parametrize("merge", ["probability", "z-score"])
def test_infinite_domain_weights_raise_with_scan(merge):
    with pytest.raises(TrainingError, match="not finite"):
        rank_users(MatrixScorer([np.arange(10)], [5, 5], merge, np.full((1, 2), np.inf)), [[True, True]], 3)


def test_domain_weights_of_wrong_shape_raise():
    with pytest.raises(ValueError, match=r"shape \(1, 2\), got \(1, 1\)"):
        rank_users(MatrixScorer(np.zeros((1, 4)), [2, 2], "probability", np.zeros((1, 1))), [[True, True]], 3)


def draw_clustered_scorer(sizes, noise, width=8):
    """Items and queries lie around 30 centres, and the last column is an item bias."""
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 1.5 / width**0.25, (30, width))
    shapes = (sum(sizes),), (1000, len(sizes))
    vectors, queries = (
        centers[rng.integers(30, size=shape)] + rng.normal(0, noise, (*shape, width)) for shape in shapes
    )
    vectors[:, -1], queries[..., -1] = rng.exponential(1, sum(sizes)), 1
    logits = np.float32(rng.normal(size=shapes[1]))
    return StoredQueryScorer(np.float32(vectors), np.cumsum([0, *sizes]), np.float32(queries), logits)


def calibrate_index(scorer, eligible_domains):
    encoding = scorer.encode(None, np.arange(len(eligible_domains)))
    return build_index(scorer.item_vectors, scorer.offsets, encoding, eligible_domains, 0)


@pytest.fixture(scope="module")
def calibrated_scorer():
    """Calibrated on users 0 to 499, none of whom is eligible for the last domain."""
    scorer = draw_clustered_scorer([20_000, 6000, 50, 3000], 0.2)
    return replace(scorer, index=calibrate_index(scorer, np.tile([True, True, True, False], (500, 1))))


@pytest.mark.parametrize("domains", [[0, 1, 2, 3], [0], [1], [2], [3]])
def test_calibrated_index_keeps_list_entries_of_other_users(calibrated_scorer, domains):
    assert calibrated_scorer.index is not None
    eligible_domains = np.tile(np.isin(range(4), domains), (500, 1))
    indexed, exact = (
        rank_users(scorer, eligible_domains, 20, rows=np.arange(500, 1000))
        for scorer in (calibrated_scorer, replace(calibrated_scorer, index=None))
    )
    assert np.isin(exact.users * 10**6 + exact.items, indexed.users * 10**6 + indexed.items).mean() >= 0.99
    assert np.abs(indexed.scores - exact.scores).mean() < 0.02


@pytest.mark.parametrize("known_count", [0, 1, 20, 257, 5000])
def test_calibrated_index_keeps_list_entries_among_items_with_a_very_low_bias(known_count):
    """The prior gives this bias to items with no interactions, so a cluster's scores can be far from normal."""
    scorer = draw_clustered_scorer([20_000, 20_000], 0.2)
    scorer.item_vectors[known_count:20_000, -1] = -30
    index = calibrate_index(scorer, np.ones((500, 2), bool))
    assert index is not None
    indexed, exact = (
        rank_users(each, [[True, False]] * 500, 20, rows=np.arange(500, 1000))
        for each in (replace(scorer, index=index), scorer)
    )
    assert np.isin(exact.users * 10**6 + exact.items, indexed.users * 10**6 + indexed.items).mean() >= 0.99


@pytest.mark.parametrize(
    ("sizes", "noise", "width", "user_count"),
    [([6000], 0.7, 64, 500), ([2000, 2000], 0.2, 8, 500), ([20_000], 0.2, 8, 10)],
    ids=["unclustered vectors", "small catalogue", "small sample"],
)
def test_build_index_returns_none(sizes, noise, width, user_count):
    assert calibrate_index(draw_clustered_scorer(sizes, noise, width), np.ones((user_count, len(sizes)), bool)) is None


def test_index_round_trips_through_arrays_and_pickle(calibrated_scorer):
    scorer, eligible_domains = calibrated_scorer, np.ones((50, 4))
    expected = rank_users(scorer, eligible_domains, 20)
    stored = ItemIndex.from_arrays(scorer.index.to_arrays(), scorer.item_vectors, scorer.offsets)
    for index in (stored, pickle.loads(pickle.dumps(scorer.index))):
        result = rank_users(replace(scorer, index=index), eligible_domains, 20)
        assert np.array_equal(result.items, expected.items)
        assert np.array_equal(result.scores, expected.scores)


@pytest.mark.parametrize(
    ("key", "corrupt"),
    [
        ("order", lambda order: order + 1),
        ("order", np.flip),
        ("order", np.zeros_like),
        ("bases", np.ravel),
        ("margins", np.diff),
        ("margins", lambda margins: margins * np.nan),
        ("log_tolerance", lambda tolerance: tolerance * np.nan),
    ],
)
def test_mismatched_index_arrays_raise(calibrated_scorer, key, corrupt):
    arrays = calibrated_scorer.index.to_arrays()
    with pytest.raises(ModelFileError, match="does not match"):
        ItemIndex.from_arrays(
            arrays | {key: corrupt(arrays[key])}, calibrated_scorer.item_vectors, calibrated_scorer.offsets
        )
