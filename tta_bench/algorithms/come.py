import math

from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from tta_bench.algorithms import algorithms
from tta_bench.algorithms.parts.gradient import LearningRate
from tta_bench.algorithms.parts.losses import compute_soft_cross_entropy, normalize_l2
from tta_bench.algorithms.parts.optimizer_choice import OptimizerChoiceAdapter
from tta_bench.algorithms.parts.trainable import Trains


@algorithms.register("come")
class Come(OptimizerChoiceAdapter):
    """Minimise the entropy of K class masses and one uncertainty mass, at a fixed logit norm (Zhang et al., 2025).

    This is the variant built on TENT, with the authors' learning rate for batches of 32 or more. Their code fixes
    `prior_evidence` at 1,000, the class count of their benchmark. The default here is K, and the grid has both.
    """

    class Settings(OptimizerChoiceAdapter.Settings):
        lr: LearningRate = 2.5e-4
        prior_evidence: float | None = Field(None, gt=0, description="Evidence for the uncertainty mass. Null is K.")

    display_name = "COME"
    grid = {"lr": [2.5e-5, 2.5e-4, 2.5e-3], "prior_evidence": [None, 1000]}
    trains = Trains.NORMS
    batch_statistics = True
    matches_official_code = True

    def loss(self, logits: Tensor) -> Tensor:
        constrained_logits = normalize_l2(logits) * logits.detach().norm(dim=1, keepdim=True)
        log_prior_evidence = math.log(self.settings.prior_evidence or self.source.class_count)
        masses = pad(constrained_logits, (0, 1), value=log_prior_evidence).softmax(dim=1) + 1e-7
        return compute_soft_cross_entropy(masses, masses.log()).mean()
