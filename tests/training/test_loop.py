import numpy as np
import pytest
import torch

from driprec.training.loop import Adam, EarlyStopping, train


def test_early_stopping_restores_the_best_weights():
    module = torch.nn.Linear(1, 1, bias=False)
    module.weight.data.zero_()
    stopping = EarlyStopping(lambda: -np.abs(module.weight.detach().numpy()[0] - 3), max_stale_checks=2)
    curve = train(module, lambda _: [-module.weight.sum()], Adam(module.parameters(), 1), 100, stopping)
    assert module.weight.item() == pytest.approx(3, abs=1e-3)
    assert [epoch for epoch, _ in curve] == [1, 2, 3, 4, 5]
