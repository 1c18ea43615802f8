import torch
from torch import Tensor, nn

from tta_bench.algorithms import Batch, algorithms
from tta_bench.algorithms.parts.ensemble import BatchEnsembleProjection, EnsembleSize
from tta_bench.algorithms.parts.export import export_classifier, make_ensemble_vote_head
from tta_bench.algorithms.parts.gradient import (
    OPTIMIZER_STATE_KEYS,
    LearningRate,
    StepCount,
    create_adam,
    step_optimizer,
)
from tta_bench.algorithms.parts.losses import compute_soft_cross_entropy
from tta_bench.algorithms.parts.memory_bank import BANK_SIZES
from tta_bench.algorithms.tnn import TNN


@algorithms.register("tast")
class Tast(TNN):
    """Train an ensemble of projections to agree with each image's neighbours (Jang et al., 2023).

    Its probabilities are scored as they are. The public evaluation code passes them through a second softmax.
    """

    class Settings(TNN.Settings):
        members: EnsembleSize = 5
        lr: LearningRate = 1e-3
        steps: StepCount = 1

    display_name = "TAST"
    trained_extras = "an ensemble of projections"
    matches_official_code = True
    state_keys = OPTIMIZER_STATE_KEYS
    grid = {"bank_size": BANK_SIZES, "neighbours": [2, 4, 8], "steps": [1, 3]}

    def start(self) -> None:
        super().start()
        feature_count, generator = self.source.head.in_features, self.generator("ensemble")
        self.ensemble = BatchEnsembleProjection(feature_count, self.settings.members, generator).to(self.source.device)
        self.optimizer = create_adam(self.ensemble.parameters(), self.settings.lr)

    def export_model(self) -> nn.Module:
        head = make_ensemble_vote_head(
            self.bank, self.bank.classes, self.ensemble, self.settings.sharpness, self.get_neighbor_count()
        )
        return export_classifier(self.source, head=head)

    @torch.enable_grad()
    def step(self, batch: Batch) -> Tensor:
        neighbors, inverse_temperature = self.update_bank(batch), self.settings.sharpness
        for step_number in range(1, self.settings.steps + 1):
            prototypes, queries = self.ensemble.embed(self.bank.classes, batch.features)
            if step_number < self.settings.steps:
                votes = neighbors.compute_votes(self.ensemble, prototypes)
            else:
                votes, output = neighbors.classify(self.ensemble, prototypes, inverse_temperature)
            log_q = (inverse_temperature * queries.bmm(prototypes.mT)).log_softmax(dim=2)
            # The votes are constants, so this cross-entropy has the gradient of the paper's KL divergence.
            step_optimizer(self.optimizer, compute_soft_cross_entropy(votes, log_q).sum() / votes[0].numel())
        return output
