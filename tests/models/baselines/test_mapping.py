"""EMCDR, PTUPCDR and CAT-ART, on domain vectors that the tests choose."""

from copy import deepcopy
from functools import cache

import numpy as np
import pytest
import torch
from planted import build_matrix
from torch.nn.functional import normalize

from driprec.models.base import TrainingData
from driprec.models.baselines.catart import Catart, CatartNetwork
from driprec.models.baselines.common import sample_histories
from driprec.models.baselines.emcdr import Emcdr
from driprec.models.baselines.mapping import DomainVectors
from driprec.models.baselines.ptupcdr import Ptupcdr, pad_histories
from driprec.runtime.encoders import BprEncoder
from driprec.training.devices import fork_seeded_rng

CPU, WIDTH = torch.device("cpu"), 6
# All users have domains 0 and 2. The last hundred have no rows in domain 1, the target.
ROWS, TRAINING_ROWS, TEST_ROWS = np.arange(400), np.arange(300), np.arange(300, 400)
_rng = np.random.default_rng(0)
DENSE = np.hstack([_rng.permuted(np.tile(np.arange(12) < 4, (400, 1)), axis=1) for _ in range(3)])
DENSE[TEST_ROWS, 12:24] = False
ITEMS = torch.tensor(_rng.normal(size=(36, WIDTH)), dtype=torch.float32)
_rotations = np.linalg.qr(_rng.normal(size=(3, WIDTH, WIDTH)))[0]
USERS = torch.tensor(_rng.normal(size=(400, WIDTH)) @ _rotations, dtype=torch.float32).transpose(0, 1)
NOISY_TARGET = USERS.index_copy(1, torch.tensor([1]), torch.tensor(_rng.normal(size=(400, 1, WIDTH))).float())


def build_vectors(users=USERS, dense=DENSE):
    data = build_matrix(dense, [12, 12, 12])
    keys = np.flatnonzero(data.seen)
    return DomainVectors(BprEncoder(ITEMS.numpy(), keys, users.flatten(0, 1).numpy()[keys], np.ones(3)), data, CPU)


def train_network(network, method):
    method.train_network(network, TrainingData(network.vectors.interactions), np.random.default_rng(0))
    return network


def fit_target_network(method, vectors):
    with fork_seeded_rng(0, CPU):
        return train_network(method.build_networks(vectors, TrainingData(vectors.interactions), seed=0)[1], method)


def fit_emcdr(vectors, epochs=2):
    return fit_target_network(Emcdr(hidden=32, epochs=epochs, learning_rate=1e-2), vectors)


def fit_ptupcdr(vectors):
    return fit_target_network(Ptupcdr(hidden=8, epochs=2, learning_rate=0.02, weight_decay=0), vectors)


@cache
def fit_autoencoder():
    vectors, method = build_vectors(), Catart(autoencoder_epochs=25, autoencoder_rate=5e-3)
    with fork_seeded_rng(0, CPU):
        return method.fit_autoencoder(vectors, TrainingData(vectors.interactions), seed=0)


def compute_relative_error(predicted, rows):
    return (predicted - USERS[rows, 1]).square().mean() / (
        USERS[TRAINING_ROWS, 1].mean(0) - USERS[rows, 1]
    ).square().mean()


def test_emcdr_recovers_a_rotation_for_users_it_never_saw():
    assert compute_relative_error(fit_emcdr(build_vectors(), epochs=15)(TEST_ROWS), TEST_ROWS) < 0.05


def test_emcdr_never_reads_the_target_vector():
    model = fit_emcdr(build_vectors())
    before = model(TRAINING_ROWS)
    model.vectors = build_vectors(NOISY_TARGET)
    assert before.any()
    assert torch.equal(model(TRAINING_ROWS), before)


def test_emcdr_never_reads_the_targets_interactions():
    shuffled = DENSE.copy()
    shuffled[:, 12:24] = np.random.default_rng(1).permuted(DENSE[:, 12:24], axis=1)
    assert torch.equal(fit_emcdr(build_vectors(dense=shuffled))(ROWS), fit_emcdr(build_vectors())(ROWS))


def test_ptupcdr_maps_equal_vectors_by_each_users_history_and_linearly():
    model = fit_ptupcdr(build_vectors())
    users, items = USERS[[0, 0]], pad_histories(model.histories.select_users(ROWS[:2]))
    queries = model.transfer_vectors(users, items)
    assert (queries[0] - queries[1]).norm() > 0.01 * queries[0].norm()
    torch.testing.assert_close(model.transfer_vectors(2 * users, items), 2 * queries)


def test_ptupcdr_ignores_order_and_padding():
    model = fit_ptupcdr(build_vectors())
    items = pad_histories(model.histories)
    rearranged = np.concatenate([np.full((400, 3, 2), -1), np.flip(items, 2)], 2)
    torch.testing.assert_close(model.transfer_vectors(USERS, rearranged), model.transfer_vectors(USERS, items))


def test_ptupcdr_never_reads_the_target_vector():
    assert torch.equal(fit_ptupcdr(build_vectors(NOISY_TARGET))(ROWS), fit_ptupcdr(build_vectors())(ROWS))


def test_padded_histories_hold_the_sampled_items():
    users = sample_histories(build_matrix([[1, 1, 1, 0, 1], [0, 0, 0, 1, 1]], [3, 2]), 3, np.random.default_rng(0))
    assert pad_histories(users).tolist() == [[[0, 1, 2], [4, -1, -1]], [[-1, -1, -1], [3, 4, -1]]]


def test_catart_finds_a_users_own_code_with_a_domain_masked():
    users, all_visible = USERS[:100], torch.ones(100, 3, dtype=torch.bool)
    unmasked = normalize(fit_autoencoder()(users, all_visible)[0])
    masked = normalize(fit_autoencoder()(users, torch.arange(3) != torch.arange(100)[:, None] % 3)[0])
    assert ((masked @ unmasked.T).argmax(1) == torch.arange(100)).float().mean() > 0.5


def test_catart_reconstructs_a_missing_domain_better_than_its_mean():
    assert compute_relative_error(fit_autoencoder().impute_vectors(TEST_ROWS)[1][:, 1], TEST_ROWS) < 0.3


def test_catarts_attention_stage_changes_only_its_own_copy_of_the_items():
    frozen = deepcopy(fit_autoencoder())
    items = frozen.vectors.items.clone()
    model = train_network(CatartNetwork(frozen, 1), Catart(epochs=1))
    torch.testing.assert_close(frozen.state_dict(), fit_autoencoder().state_dict(), rtol=0, atol=0)
    assert torch.equal(frozen.vectors.items, items)
    assert not torch.equal(model.items, items[12:24])


@pytest.mark.parametrize(("rows", "changes"), [(TRAINING_ROWS, False), (TEST_ROWS, True)])
def test_a_decoder_block_matters_only_to_users_without_its_domain(rows, changes):
    frozen = deepcopy(fit_autoencoder())
    model = train_network(CatartNetwork(frozen, 1), Catart(epochs=1))
    before = model(rows)
    frozen.decoder[-1].bias.data[WIDTH : 2 * WIDTH] += 1
    assert ((model(rows) != before).any(1) == changes).all()
