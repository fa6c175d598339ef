import numpy as np
import torch
from planted import build_matrix, build_split

from driprec.models.base import Resources, TrainingData
from driprec.models.baselines.common import sample_examples
from driprec.models.baselines.unicdr import Unicdr, UnicdrNetwork
from driprec.training.devices import fork_seeded_rng

DATA, CPU = build_split()[0].interactions, torch.device("cpu")
ROWS = np.arange(DATA.n_users)
SETTINGS = Unicdr(factors=8, epochs=6, contrast=0.6, weight_decay=1e-4)


def fit_network(method):
    network = UnicdrNetwork(DATA, method)
    return network, method.fit_network(network, TrainingData(DATA), seed=0).scorer


def compute_shared_vectors(model, users):
    return model.compute_shared(ROWS, users, model.sum_histories(users))


def test_the_shared_vector_for_a_domain_ignores_the_history_in_it():
    model = UnicdrNetwork(DATA, SETTINGS)
    full, reduced = (
        compute_shared_vectors(model, users) for users in (DATA, DATA.hide_domains(DATA.seen & (np.arange(3) == 1)))
    )
    assert torch.equal(full[:, 1], reduced[:, 1])
    assert not torch.equal(full[:, 0], reduced[:, 0])


def test_both_vectors_follow_the_formula_and_the_specific_one_leaves_out_its_positive():
    users = build_matrix([[1, 1, 1, 0, 1, 0, 1, 1]], [4, 2, 2])
    model, kept = UnicdrNetwork(users, SETTINGS), users.filter_interactions(np.arange(6) != 2, users.tried)
    branch, sums = model.branches[0], model.sum_histories(kept)
    examples = sample_examples(users.matrix[:, :4], 1, np.random.default_rng(0), CPU)
    means = torch.stack([branch.items[1], branch.items[0], branch.items[:2].mean(0)])
    torch.testing.assert_close(
        model.compute_specific(ROWS[:1], kept, sums[:, 0], 0, examples), (branch.users + branch.aggregator(means)) / 2
    )
    pool = torch.cat([model.branches[1].items[:1], model.branches[2].items]).mean(0)
    torch.testing.assert_close(
        model.compute_shared(ROWS[:1], kept, sums)[:, 0], (model.users + model.aggregator(pool)) / 2
    )


def test_scores_do_not_depend_on_a_users_own_specific_vectors():
    model, scorer = fit_network(SETTINGS.with_settings({"epochs": 1}))
    before = scorer.encode(DATA, ROWS).queries
    for branch in model.branches:
        branch.users.data += 1
    assert np.array_equal(scorer.encode(DATA, ROWS).queries, before)
    model.users.data += 1
    assert not np.array_equal(scorer.encode(DATA, ROWS).queries, before)


def test_the_shared_branch_and_discriminators_get_gradients_only_after_the_warm_up():
    model = UnicdrNetwork(DATA, SETTINGS)
    shared_parameters = [
        model.users,
        model.aggregator.weight,
        *(branch.discriminator.weight for branch in model.branches),
    ]
    model.compute_loss(ROWS, DATA, np.random.default_rng(0), is_warm_up=True).backward()
    assert all(parameter.grad is None for parameter in shared_parameters)
    assert all(branch.users.grad.any() for branch in model.branches)
    model.compute_loss(ROWS, DATA, np.random.default_rng(0), is_warm_up=False).backward()
    assert all(parameter.grad.any() for parameter in shared_parameters)


def test_no_checkpoint_is_validated_during_the_warm_up():
    result = SETTINGS.with_settings({"epochs": 4, "warm_up": 0.5}).fit(build_split()[0], Resources(), seed=0)
    assert [epoch for epoch, _ in result.curve] == [3, 4]


def test_trained_discriminators_prefer_matched_pairs():
    model, _ = fit_network(SETTINGS)
    for domain, branch in enumerate(model.branches):
        examples = sample_examples(DATA.matrix[:, DATA.get_domain_slice(domain)], 1, np.random.default_rng(0), CPU)
        shared = examples.expand_to_examples(compute_shared_vectors(model, DATA)[examples.users, domain])
        matched, shifted = branch.score_pairs(
            model.compute_specific(ROWS, DATA, model.sum_histories(DATA)[:, domain], domain, examples), shared
        ).T
        assert (matched > shifted).float().mean() > 0.6
        assert matched.mean() > 0 > shifted.mean()


def test_an_untried_domains_specific_vector_is_the_mean_of_its_users():
    queries = {}
    for mean_specific in (False, True):
        with fork_seeded_rng(0, CPU):
            model, scorer = fit_network(SETTINGS.with_settings({"epochs": 1, "mean_specific": mean_specific}))
        queries[mean_specific] = scorer.encode(DATA, ROWS).queries
    for domain, branch in enumerate(model.branches):
        means = model.sum_histories(DATA)[branch.rows, domain] / torch.tensor(DATA.counts[branch.rows, domain, None])
        expected = ((branch.users + branch.aggregator(means)) / 2).mean(0).expand(len(ROWS), -1).numpy(force=True)
        np.testing.assert_allclose((queries[True] - queries[False])[:, domain], expected, atol=1e-6)
