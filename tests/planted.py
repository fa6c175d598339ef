"""Small synthetic platforms with planted preference clusters."""

from functools import cache

import numpy as np
from scipy.sparse import csr_array

from driprec.data.matrix import InteractionMatrix
from driprec.data.splitting import draw_split
from driprec.datasets.synthetic import generate_platform
from driprec.io.interactions import read_interactions
from driprec.models.base import TrainingData


@cache
def get_platform():
    return generate_platform(
        n_users=900, n_items=240, n_domains=3, n_clusters=4, adoption_rate=4, cluster_share=0.9, seed=1
    )


@cache
def get_log():
    return read_interactions(get_platform().events.drop("timestamp"))


def build_split():
    """Return the planted log's training data and its test holdout."""
    data = get_log().histories
    split = draw_split(data)
    return TrainingData(data.hide_domains(split.hidden), split.build_holdout(data, "validation")), split.build_holdout(
        data, "test"
    )


def build_matrix(dense, sizes):
    matrix, offsets = csr_array(np.asarray(dense, np.float32)), np.cumsum([0, *sizes])
    return InteractionMatrix(matrix, offsets, np.add.reduceat(matrix.toarray(), offsets[:-1], axis=1) > 0)


@cache
def get_timed_platform():
    return generate_platform(n_users=5000, n_items=480, n_domains=3, n_clusters=4, seed=2)


def get_user_rows(user):
    return get_platform().events.filter(user=user).select("user", "item", "domain").unique(maintain_order=True)


def compute_cluster_share(lists, source=None):
    source = source or get_platform()
    joined = lists.join(source.items, ["domain", "item"]).join(source.users, "user", suffix="_of_user")
    return (joined["cluster"] == joined["cluster_of_user"]).mean()


def find_users_with(*domains):
    """Return the users who have tried exactly `domains`."""
    mask = np.isin(get_log().catalog.domains, domains)
    return get_log().users.filter((get_log().histories.tried == mask).all(axis=1)).to_list()
