import numpy as np
import pytest
import torch
from planted import build_split

from driprec.models.baselines.common import sample_examples
from driprec.models.baselines.mmoe import Mmoe
from driprec.models.baselines.ple import Ple

DATA = build_split()[0].interactions
ROWS = np.arange(50)


def backpropagate_domain_1(model):
    matrices = [DATA.matrix[ROWS if domain == 1 else ROWS[:0]][:, DATA.get_domain_slice(domain)] for domain in range(3)]
    examples = [sample_examples(matrix, 4, np.random.default_rng(0), torch.device("cpu")) for matrix in matrices]
    model.compute_loss(ROWS, examples).backward()
    return model


def has_gradient(part):
    parameters = part.parameters() if isinstance(part, torch.nn.Module) else [part]
    return any(parameter.grad is not None and parameter.grad.any() for parameter in parameters)


def count_trained_experts(experts):
    return sum(bool(gradient.any()) for gradient in experts.weights[0].grad)


def test_gates_sum_to_one_and_vary_with_user_and_domain():
    inputs = torch.randn(5, 64)
    weights = torch.stack([gate.weights(inputs) for gate in Mmoe().build_network(DATA).gates])
    torch.testing.assert_close(weights.sum(2), torch.ones(3, 5))
    assert weights.std(0).min() > 1e-3
    assert weights.std(1).min() > 1e-3


def test_mmoe_with_one_expert_is_a_shared_bottom_network():
    model = Mmoe(experts=1).build_network(DATA)
    bottom = model.users[ROWS]
    for weight, bias in zip(model.experts.weights, model.experts.biases, strict=True):
        bottom = (bottom @ weight[0] + bias[0]).relu()
    torch.testing.assert_close(model(ROWS, [torch.arange(50)] * 3), [tower(bottom) for tower in model.towers])


def test_a_batch_of_one_domain_trains_every_mmoe_expert():
    assert count_trained_experts(backpropagate_domain_1(Mmoe().build_network(DATA)).experts) == 3


@pytest.mark.parametrize("part", ["gates", "towers", "items"])
def test_a_batch_of_one_domain_trains_no_layer_of_another(part):
    model = backpropagate_domain_1(Mmoe().build_network(DATA))
    assert list(map(has_gradient, getattr(model, part))) == [False, True, False]


def test_ple_trains_other_domains_private_experts_in_the_first_level_only():
    model = backpropagate_domain_1(Ple(experts=2).build_network(DATA))
    assert list(map(has_gradient, model.last.private)) == [False, True, False]
    assert list(map(count_trained_experts, model.first.private)) == [2, 2, 2]
