import numpy as np
import pytest
import torch
from planted import build_matrix, build_split

from driprec.errors import LimitError
from driprec.metrics import compute_accuracy
from driprec.models.base import Resources, TrainingData
from driprec.models.baselines.common import Baseline, QueryScorer, compute_bce_loss, sample_examples, sample_histories
from driprec.models.registry import get_registry
from driprec.pipeline import run_pipeline
from driprec.runtime.popularity import Popularity
from driprec.runtime.topk import find_top_k

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
BASELINES = [name for name, entry in get_registry().items() if issubclass(entry.method_type, Baseline)]
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_candidate_scores_and_gradients_equal_the_plain_product():
    data = build_split()[0].interactions
    examples = sample_examples(data.matrix[:40][:, data.get_domain_slice(1)], 3, np.random.default_rng(0), CPU)
    generator = torch.Generator().manual_seed(0)
    shapes = [(len(examples.user_indices), 5), (80, 5), examples.candidates.shape]
    queries, items, grad_output = (torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes)
    fast, plain = examples.score_candidates(queries, items), (items[examples.candidates] * queries[:, None]).sum(2)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(scores, (queries, items), grad_output) for scores in (fast, plain))
    )


def test_examples_pair_each_interaction_with_items_unseen_by_its_user():
    data = build_matrix([[0, 0, 0], [1, 0, 1], [1, 1, 1], [0, 1, 1]], [3])
    examples = sample_examples(data.matrix, 2, np.random.default_rng(0), CPU)
    assert examples.expand_to_examples(examples.users).tolist() == [1, 1, 3, 3]
    assert examples.candidates.tolist() == [[0, 1, 1], [2, 1, 1], [1, 0, 0], [2, 0, 0]]


def test_cross_entropy_of_a_worked_example():
    scores = torch.tensor([[3.0, 1.0, 1 / 3]]).log()
    assert compute_bce_loss(scores, 0.5).item() == pytest.approx(-np.log(3 / 4) - 0.5 * np.log(1 / 2 * 3 / 4))


def test_sampled_histories_are_random_subsets_within_each_limit():
    data = build_split()[0].interactions
    first, second = (sample_histories(data, data.counts // 2, np.random.default_rng(seed)) for seed in (0, 1))
    assert np.array_equal(first.counts, data.counts // 2)
    assert first.matrix.multiply(data.matrix).nnz == first.matrix.nnz
    assert (first.matrix != second.matrix).nnz


def rank_rescaled(scales, shifts, eligible_domains):
    generator = torch.Generator().manual_seed(0)
    queries, items = torch.randn(5, 3, 4, generator=generator), torch.randn(30, 4, generator=generator)
    queries = torch.cat([queries * torch.tensor(scales)[:, None], torch.tensor(shifts).expand(5, 3)[..., None]], 2)
    users = build_matrix(np.zeros((5, 30)), [10, 8, 12])
    scorer = QueryScorer(lambda rows: queries[rows], torch.cat([items, torch.ones(30, 1)], 1), users.offsets)
    return find_top_k(scorer, users, np.arange(5), np.tile(eligible_domains, (5, 1)), 30).items.reshape(5, -1)


def test_rescaling_one_domain_leaves_the_merged_list_unchanged():
    plain = rank_rescaled([1.0, 1, 1], [0.0, 0, 0], [True] * 3)
    assert np.array_equal(rank_rescaled([1.0, 40, 1], [0.0, -25, 0], [True] * 3), plain)
    assert not np.array_equal(rank_rescaled([1.0, -1, 1], [0.0, 0, 0], [True] * 3), plain)


def test_the_merged_list_keeps_each_domains_own_order():
    merged, single = (
        rank_rescaled([1.0, 1, 1], [0.0, 0, 0], [is_eligible, True, is_eligible]) for is_eligible in (True, False)
    )
    assert np.array_equal(merged[(merged >= 10) & (merged < 18)].reshape(5, 8), single)


@pytest.mark.parametrize("name", BASELINES)
def test_a_fit_that_cannot_fit_in_memory_is_refused_before_it_allocates(name):
    method = get_registry().build_method(name)
    sizes = {key: 10**7 for key in ("factors", "neighbours") if key in type(method).model_fields}
    data = TrainingData(build_matrix(np.eye(2, 10**6, dtype=np.float32), [1, 10**6 - 1]))
    with pytest.raises(LimitError, match=r"on 2 users and 1,000,000 items needs about [\d,]{5,}\.\d GB"):
        method.with_settings(sizes).fit(data, Resources(), seed=0)


@requires_gpu
def test_a_fit_that_exceeds_gpu_memory_is_refused():
    data = TrainingData(build_matrix(np.eye(2, 10**6, dtype=np.float32), [1, 10**6 - 1]))
    with pytest.raises(LimitError, match=r"needs about 8,000\.0 GB of GPU memory"):
        get_registry().build_method("ease").fit(data, Resources(CUDA), seed=0)


@requires_gpu
@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_trained_on_a_gpu_beats_popularity(name):
    data, test = build_split()
    scorer = run_pipeline(get_registry().build_method(name), data, Resources(CUDA), seed=0).scorer
    popularity = Popularity(data.interactions.count_item_users(), data.interactions.offsets)
    assert compute_accuracy(scorer, test).mean() > 1.2 * compute_accuracy(popularity, test).mean()
