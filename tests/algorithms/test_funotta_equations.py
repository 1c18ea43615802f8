"""`funotta-equations` against a slow, run_literal_equations, float64 reading of the paper's equations."""

from pathlib import Path

import numpy as np
import pytest
import torch
from algorithm_helpers import make_source_model

from tests.algorithms.test_reference_vectors import build_reference_network
from tta_bench.algorithms import algorithms


def normalize(vector):
    return vector / vector.norm().clamp(min=1e-12)


def compute_kl(q, p):
    return sum(a * (a.log() - b.log()) for a, b in zip(q, p, strict=True) if a > 0)


def run_literal_equations(stream, w0, b0, ensemble, bank_size, neighbor_count, steps):
    """Yield the output, the head's weight and U after each batch. Single letters are the paper's symbols."""
    u, alpha, gamma, c = (ensemble[name].double().requires_grad_() for name in ("U", "alpha", "gamma", "c"))
    w, b = w0.clone().requires_grad_(), b0.clone().requires_grad_()
    optimizer = torch.optim.Adam([{"params": [u, alpha, gamma, c], "lr": 1e-3}, {"params": [w, b], "lr": 1e-2}])
    classes, members = range(len(w)), range(len(alpha))
    bank = [(normalize(w0[k]), k) for k in classes]
    centers = [s for s, _ in bank]
    for batch in stream:
        bank += [(normalize(z), int((w @ z + b).argmax())) for z in batch]
        if bank_size:
            cluster = None
            for _ in range(100):
                previous, cluster = cluster, [min(classes, key=lambda k: (s - centers[k]).norm()) for s, _ in bank]
                if cluster == previous:
                    break
                groups = [[n for n in range(len(bank)) if cluster[n] == k] for k in classes]
                centers = [sum(bank[n][0] for n in g) / len(g) if g else centers[k] for k, g in enumerate(groups)]
            distance = [(s - centers[k]).norm().round(decimals=12) for (s, _), k in zip(bank, cluster, strict=True)]
            kept_indices = [sorted(group, key=distance.__getitem__)[:bank_size] for group in groups]
            bank = [bank[n] for n in sorted(n for group in kept_indices for n in group)]
        neighbors = [sorted((s for s, _ in bank), key=lambda s: -normalize(z) @ s)[:neighbor_count] for z in batch]
        for _ in range(steps):
            p = [(w @ z + b).softmax(0) for z in batch]
            omega = torch.stack([(x * x.log()).sum().exp() for x in p]).detach()
            loss, output, votes = 0, torch.zeros(len(batch), len(w)), torch.zeros(len(batch), len(w)).double()
            for i in members:

                def h(v, i=i):
                    return gamma[i] * (u @ (alpha[i] * v)) + c[i]

                embeddings = [[h(s) for s, label in bank if label == k] for k in classes]
                mu = torch.stack([normalize(sum(m) / len(m)) if m else 0 * c[i] for m in embeddings])
                for j, z in enumerate(batch):
                    q = torch.stack([(10 * mu @ normalize(h(s))).softmax(0) for s in neighbors[j]]).detach()
                    t = torch.eye(len(w))[q.argmax(1)].double().mean(0)
                    output[j] += q.mean(0) / len(members)
                    votes[j] += t / len(members)
                    a = mu @ normalize(h(normalize(z)))
                    loss += -(t * (10 * a).log_softmax(0)).sum() / len(members) / len(batch)
                    loss += 0.2 * omega[j] / omega.sum() * (a.logsumexp(0) - a.max()) / len(members)
            for j, z in enumerate(batch):
                loss += (compute_kl(votes[j], p[j]) + compute_kl((w0 @ z + b0).softmax(0), p[j])) / len(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        yield output, w.detach(), u.detach()


@pytest.mark.parametrize(("bank_size", "neighbor_count", "steps"), [(None, 4, 1), (4, 2, 2), (1, 8, 1)])
def test_funotta_equations_matches_literal_implementation(bank_size, neighbor_count, steps):
    path = Path(__file__).parent.parent / "reference_vectors" / "head_inputs.npz"
    inputs = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    stream = inputs["features"][:5, :12]
    source = make_source_model(build_reference_network(inputs))
    algorithm = algorithms["funotta-equations"]
    settings = algorithm.Settings(bank_size=bank_size, neighbours=neighbor_count, steps=steps, members=2, head_lr=1e-2)
    adapter = algorithm(source, settings)
    head = inputs["head.weight"].double(), inputs["head.bias"].double()
    initial_ensemble = {name: tensor.clone() for name, tensor in adapter.ensemble.state_dict().items()}
    for batch, expected in zip(
        stream,
        run_literal_equations(stream.double(), *head, initial_ensemble, bank_size, neighbor_count, steps),
        strict=True,
    ):
        actual = adapter(source.make_batch(batch)), adapter.model.head.weight.detach(), adapter.ensemble.U.detach()
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0, check_dtype=False)
