"""The ensemble's shortcuts equal the plain formulas."""

import pytest
import torch
from torch.nn.functional import normalize

from tta_bench.algorithms.parts.ensemble import BatchEnsembleProjection
from tta_bench.algorithms.parts.memory_bank import ClassStatistics


@pytest.fixture
def ensemble():
    generator = torch.Generator().manual_seed(0)
    module = BatchEnsembleProjection(16, 3, generator)
    torch.nn.init.normal_(module.c, generator=generator)
    return module


def draw_vectors(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("includes_sums", [False, True])
@pytest.mark.parametrize("labels", [[0, 1, 2], [0, 0, 2]])
def test_embed_has_the_values_and_gradients_of_autograd(ensemble, labels, includes_sums):
    classes, vectors = ClassStatistics(draw_vectors(3, 16), torch.tensor(labels)), draw_vectors(7, 16)
    parts = [normalize(ensemble(inputs), dim=2) for inputs in (classes.means, vectors, classes.sums)]
    parts[0] = parts[0] * (classes.counts > 0)[:, None]
    expected = torch.cat(parts if includes_sums else parts[:2], dim=1)
    actual = torch.cat(ensemble.embed(classes, vectors, includes_sums), dim=1)
    torch.testing.assert_close(actual, expected)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(output, list(ensemble.parameters()), draw_vectors(*expected.shape))
        for output in (actual, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-5, rtol=1e-4)


def test_inner_products_equal_those_of_the_embeddings(ensemble):
    prototypes, vectors = draw_vectors(3, 2, 4), draw_vectors(7, 16)
    torch.testing.assert_close(ensemble.compute_inner_products(prototypes, vectors), prototypes @ ensemble(vectors).mT)
