"""Each ablation of FunOTTA removes exactly the component that it names."""

import pytest
import torch
from algorithm_helpers import make_batches, make_source_model
from torch.nn.utils import parameters_to_vector

from tta_bench.algorithms import algorithms
from tta_bench.algorithms.parts.losses import compute_softmax_entropy, normalize_l2

pytestmark = pytest.mark.parametrize("name", ["funotta", "funotta-equations"])


@pytest.fixture(scope="module")
def source(model):
    return make_source_model(model)


def create_adapter(source, name, **settings):
    return algorithms[name](source, algorithms[name].Settings(**{"bank_size": 6, "members": 2} | settings))


def record_first_gradients(source, adapter):
    """Return the gradients of the first step, of the ensemble and of the head, each as one vector."""
    gradients = []

    def record_gradients(*_):
        gradients.extend(
            parameters_to_vector(parameter.grad for parameter in module.parameters())
            for module in (adapter.ensemble, adapter.model)
        )

    adapter.optimizer.register_step_pre_hook(record_gradients)
    adapter(make_batches(source)[0])
    return gradients


@pytest.mark.parametrize(
    ("weight_name", "method_name"),
    [("contrastive_weight", "compute_contrastive_scores"), ("alignment_weight", "compute_alignment_loss")],
)
def test_zero_weight_makes_gradients_independent_of_that_loss_only(source, name, weight_name, method_name):
    def depends_on_method(**settings):
        original, modified = (create_adapter(source, name, **settings) for _ in range(2))
        method = getattr(modified, method_name)

        def scale_result(*arguments):
            result = method(*arguments)
            return (3 * result[0], result[1]) if isinstance(result, tuple) else 3 * result

        setattr(modified, method_name, scale_result)
        gradients = (torch.cat(record_first_gradients(source, adapter)) for adapter in (original, modified))
        return not torch.equal(*gradients)

    (other_weight_name,) = {"contrastive_weight", "alignment_weight"} - {weight_name}
    assert not depends_on_method(**{weight_name: 0})
    assert depends_on_method(**{other_weight_name: 0})


@pytest.mark.parametrize("weight_name", ["contrastive_weight", "alignment_weight"])
def test_gradients_are_linear_in_each_loss_weight(source, name, weight_name):
    zero, one, two = (
        torch.cat(record_first_gradients(source, create_adapter(source, name, **{weight_name: weight})))
        for weight in (0, 1, 2)
    )
    assert (one - zero).norm() > 1e-3
    torch.testing.assert_close(two - one, one - zero, atol=1e-5, rtol=1e-3)


def test_head_is_not_trained_without_both_losses(source, name):
    adapter = create_adapter(source, name, contrastive_weight=0, alignment_weight=0, head_lr=0.1)
    for batch in make_batches(source):
        adapter(batch)
    torch.testing.assert_close(adapter.model.head.state_dict(), source.head.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("filter_name", ["entropy", "dynamic"])
def test_filter_keeps_the_entries_that_its_criterion_ranks_first(source, name, filter_name):
    adapter, (batch,) = create_adapter(source, name, filter=filter_name), make_batches(source, 64, 64)
    features = torch.cat([source.head.weight, batch.features])
    vectors = features if name == "funotta" else normalize_l2(features)
    initial_labels = adapter.classes.labels
    adapter(batch)
    if filter_name == "entropy":
        scores = compute_softmax_entropy(source.head(features))
        groups = torch.cat([initial_labels, source.head(batch.features).argmax(dim=1)])
    else:
        scores, groups = torch.cdist(vectors, adapter.bank.centers).min(dim=1)
    ranked_indices = scores.argsort().tolist()
    expected = sorted([*[index for index in ranked_indices if groups[index] == group][:6] for group in range(3)])
    assert len(expected) < len(vectors)
    torch.testing.assert_close(adapter.bank.vectors, vectors[expected])


def test_ensemble_output_is_the_mean_of_its_members(source, name):
    ensemble_adapter, batch = create_adapter(source, name, members=3), make_batches(source)[0]
    member_outputs = []
    for index in range(3):
        adapter = create_adapter(source, name, members=1)
        parameters = ensemble_adapter.ensemble.state_dict().items()
        adapter.ensemble.load_state_dict({key: value if key == "U" else value[[index]] for key, value in parameters})
        member_outputs.append(adapter(batch))
    assert not torch.allclose(member_outputs[0], member_outputs[1])
    torch.testing.assert_close(ensemble_adapter(batch), torch.stack(member_outputs).mean(dim=0))
