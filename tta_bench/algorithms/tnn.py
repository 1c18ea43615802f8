from torch import Tensor, nn

from tta_bench.algorithms import Adapter, Batch, PredictionOrder, algorithms
from tta_bench.algorithms.parts.export import NeighborVoteHead, export_classifier
from tta_bench.algorithms.parts.losses import normalize_l2
from tta_bench.algorithms.parts.memory_bank import BANK_SIZES, BankSize, EntropyFilteredBank
from tta_bench.algorithms.parts.neighbors import InverseTemperature, NeighborCount, Neighbors
from tta_bench.algorithms.parts.trainable import Trains


@algorithms.register("tnn")
class TNN(Adapter):
    """Let each image's neighbours in the bank vote by their nearness to class means (Ambekar et al., 2024).

    A reconstruction: no working public code is known. It is TAST without the ensemble, the simplest method that fits
    the FunOTTA paper's description.
    """

    class Settings(Adapter.Settings):
        bank_size: BankSize = 100
        neighbours: NeighborCount = 4
        sharpness: InverseTemperature = 10

    display_name = "TNN"
    trains = Trains.NOTHING
    prediction_order = PredictionOrder.AFTER_UPDATE
    grid = {"bank_size": BANK_SIZES, "neighbours": [1, 2, 4, 8]}
    needs_backbone = False
    returns_logits = False

    def start(self) -> None:
        size = self.settings.bank_size
        self.bank = self.share(size, lambda: EntropyFilteredBank(self.source.head, size))
        self.bank.reserve_top_k(self.settings.neighbours)

    def update_bank(self, batch: Batch) -> Neighbors:
        """Add `batch` to the bank, and return its nearest entries."""
        batch.once(self.bank, lambda: self.bank.update(batch.features, self.source.head(batch.features)))
        return Neighbors.find(self.bank, batch, self.get_neighbor_count())

    def get_neighbor_count(self) -> int:
        return int(min(self.settings.neighbours, self.settings.bank_size or len(self.bank) // self.source.class_count))

    def classify_entries(self, vectors: Tensor) -> Tensor:
        """Return the probabilities of bank entries [entry_count, feature_count], shape [entry_count, class_count]."""
        cosines = normalize_l2(vectors) @ normalize_l2(self.bank.classes.means).T
        probabilities: Tensor = (self.settings.sharpness * cosines).softmax(dim=1)
        return probabilities

    def export_model(self) -> nn.Module:
        head = NeighborVoteHead(self.bank, self.classify_entries(self.bank.vectors), self.get_neighbor_count())
        return export_classifier(self.source, head=head)

    def step(self, batch: Batch) -> Tensor:
        neighbors = self.update_bank(batch)
        return neighbors.weights @ self.classify_entries(neighbors.vectors)
