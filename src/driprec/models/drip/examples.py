"""Training examples for the network, of two kinds.

A masked example is an overlapping user, some of whose domains each step hides and predicts. An adoption example is a
user as of a snapshot, labeled with the domains that they then entered.
"""

from dataclasses import dataclass
from itertools import chain, starmap

import numpy as np
from scipy.sparse import vstack

from driprec.data.matrix import InteractionMatrix
from driprec.models.drip.prior import Prior
from driprec.models.snapshots import Snapshot
from driprec.runtime.encoders import Encoder, iter_user_batches


@dataclass(frozen=True)
class Examples:
    """Masked examples come first."""

    tokens: np.ndarray
    """One row per true element of `seen`. The encoder is frozen, so they are computed once."""
    seen: np.ndarray
    labels: InteractionMatrix
    priors: list[Prior]
    prior_indices: np.ndarray
    """The prior of each example: 0 for a masked one, or else the number of its snapshot."""

    def __len__(self) -> int:
        return len(self.seen)


def build_examples(
    encoder: Encoder, interactions: InteractionMatrix, rows: np.ndarray, snapshots: list[Snapshot], priors: list[Prior]
) -> Examples:
    """`rows` are the users of the masked examples, and `priors` has one for them and one per snapshot."""
    masked, adopters = interactions.drop_timestamps().select_users(rows), [each.adopters for each in snapshots]
    parts = [masked, *(each.ground_truth for each in adopters)]
    labels = InteractionMatrix(
        vstack([part.matrix for part in parts], "csr"), masked.offsets, np.vstack([part.tried for part in parts])
    )
    seen = np.vstack([masked.seen, *(each.known.seen for each in adopters)])
    # An adopter's row is -1, because a stored user vector encodes later interactions.
    batches = chain(
        iter_user_batches(interactions, rows), ((each.known, np.full(len(each.rows), -1)) for each in adopters)
    )
    tokens, stop = np.empty((np.count_nonzero(seen), encoder.token_width), np.float32), 0
    for batch_tokens in starmap(encoder.compute_tokens, batches):
        stop += len(batch_tokens)
        tokens[stop - len(batch_tokens) : stop] = batch_tokens
    return Examples(tokens, seen, labels, priors, np.arange(len(parts)).repeat([part.n_users for part in parts]))
