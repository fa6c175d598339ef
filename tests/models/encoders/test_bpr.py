import numpy as np
import planted

from driprec.models.base import Resources
from driprec.models.encoders.bpr import fit_bpr
from driprec.runtime.encoders import normalize_rows


def test_folded_in_vector_is_close_to_the_trained_one():
    interactions = planted.get_log().histories
    encoder = fit_bpr(interactions, 64, 40, Resources(), 0)
    trained, folded = (encoder.compute_tokens(interactions, rows) for rows in (np.arange(900), np.full(900, -1)))
    assert 0.85 < np.vecdot(normalize_rows(trained), normalize_rows(folded)).mean() < 0.99999
