import torch

from tta_bench.algorithms.parts.memory_bank import KMeansFilteredBank, MemoryBank


def test_kmeans_filter_keeps_older_of_two_equidistant_entries():
    generator = torch.Generator().manual_seed(0)
    initial_vectors = torch.randn(50, 64, generator=generator)
    bank = KMeansFilteredBank(initial_vectors, size=1, generator=None)
    bank.update(initial_vectors + 0.1 * torch.randn(50, 64, generator=generator))
    assert torch.equal(bank.vectors, initial_vectors)


def test_neighbor_search_breaks_ties_in_favor_of_older_entries():
    bank = MemoryBank(torch.ones(2, 4))
    bank.append(torch.ones(300, 4))
    bank.reserve_top_k(5)
    assert bank.find_nearest_indices(torch.ones(1, 4)).tolist() == [[0, 1, 2, 3, 4]]
