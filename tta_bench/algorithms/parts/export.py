"""The modules that `Adapter.export_model` returns. Each maps its input to logits, and no call changes it."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tta_bench.algorithms.parts.batch_norm import BatchNormWrapper
from tta_bench.algorithms.parts.ensemble import BatchEnsembleProjection
from tta_bench.algorithms.parts.losses import normalize_l2
from tta_bench.algorithms.parts.memory_bank import ClassStatistics, MemoryBank
from tta_bench.algorithms.parts.source_model import SourceModel
from tta_bench.algorithms.parts.trainable import AdaptableModel
from tta_bench.models.classifier import Classifier, make_frozen_linear
from tta_bench.models.transforms import VIEWS


def export_classifier(
    source: SourceModel, model: AdaptableModel | None = None, head: nn.Module | None = None
) -> Classifier:
    """Return a copy of a backbone and a head, as one module from images to logits.

    Args:
        source: Supplies each part that `model` and `head` do not.
        model: The adapted model.
        head: Replaces the head of `model`. It maps features, [batch_size, feature_count], to logits.
    """
    classifier = source.copy_classifier() if not model or not model.classifier else copy.deepcopy(model.classifier)
    classifier.set_submodule("head", copy.deepcopy(head or (model or source).head))
    return classifier


def export_rescaled_classifier(source: SourceModel, scale: Tensor | float, offset: Tensor | float) -> Classifier:
    """Return the source model with the logits `scale * logits + offset`, where `offset` has shape [class_count]."""
    head = make_frozen_linear(scale * source.head.weight, scale * source.head.bias + offset)
    return export_classifier(source, head=head)


def make_prototype_head(class_sums: Tensor) -> nn.Linear:
    """Return the head whose weights are the directions of `class_sums`, shape [class_count, feature_count]."""
    return make_frozen_linear(normalize_l2(class_sums), class_sums.new_zeros(len(class_sums)))


class NeighborVoteHead(nn.Module):
    """Returns the logarithm of the mean class probabilities of a feature's nearest bank entries.

    Args:
        bank: The entries.
        probabilities: Those of each entry, shape [len(bank), class_count].
        neighbor_count: The number of entries that vote.
    """

    directions: Tensor
    probabilities: Tensor

    def __init__(self, bank: MemoryBank, probabilities: Tensor, neighbor_count: int) -> None:
        super().__init__()
        self.register_buffer("directions", normalize_l2(bank.vectors))
        self.register_buffer("probabilities", probabilities.detach())
        self.neighbor_count = neighbor_count

    def forward(self, features: Tensor) -> Tensor:
        ranking = (features @ self.directions.T).argsort(dim=1, descending=True, stable=True)
        votes = self.probabilities[ranking[:, : self.neighbor_count]].mean(dim=1)
        return votes.clamp(min=torch.finfo(votes.dtype).tiny).log()


def make_ensemble_vote_head(
    bank: MemoryBank,
    classes: ClassStatistics,
    ensemble: BatchEnsembleProjection,
    inverse_temperature: float,
    neighbor_count: int,
) -> NeighborVoteHead:
    """Return the head in which each entry of `bank` votes with the ensemble's mean probabilities for it."""
    prototypes, embeddings = ensemble.embed(classes, bank.vectors)
    probabilities = (inverse_temperature * embeddings @ prototypes.mT).softmax(dim=2).mean(dim=0)
    return NeighborVoteHead(bank, probabilities, neighbor_count)


class ViewAverage(nn.Module):
    """Averages the logits of `model` over `view_names`, which are keys of `VIEWS`."""

    def __init__(self, model: nn.Module, view_names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.view_names = model, tuple(view_names)

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([self.model(VIEWS[name](images)) for name in self.view_names]).mean(dim=0)


class LogitSum(nn.Module):
    """Adds the logits of `models`."""

    def __init__(self, *models: nn.Module) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([model(images) for model in self.models]).sum(dim=0)


class LogitTransform(nn.Module):
    """Applies `transform` to the logits of `model`. It must be a module-level function, so that it can be pickled."""

    def __init__(self, model: nn.Module, transform: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.transform = model, transform

    def forward(self, images: Tensor) -> Tensor:
        return self.transform(self.model(images))


def freeze_running_moments[Network: nn.Module](network: Network) -> Network:
    """Replace, in place, each `BatchNormWrapper` with its plain layer, set to the wrapper's running moments."""
    for name, wrapper in list(network.named_modules(remove_duplicate=False)):
        if isinstance(wrapper, BatchNormWrapper):
            wrapper.layer.running_mean, wrapper.layer.running_var = wrapper.running_mean, wrapper.running_var
            network.set_submodule(name, wrapper.layer)
    return network
