from torch import Tensor, nn

from tta_bench.algorithms import Adapter, Batch, PredictionOrder, algorithms
from tta_bench.algorithms.parts.export import export_classifier, make_prototype_head
from tta_bench.algorithms.parts.memory_bank import BANK_SIZES, BankSize, PrototypeClassifier
from tta_bench.algorithms.parts.trainable import Trains


@algorithms.register("t3a")
class T3A(Adapter):
    """Replace the classifier by prototypes of confident target features (Iwasawa and Matsuo, 2021).

    With `bank_size: null`, every feature is kept. The public code then drops one entry of each class on every batch.
    """

    class Settings(Adapter.Settings):
        bank_size: BankSize = 100

    display_name = "T3A"
    trains = Trains.NOTHING
    prediction_order = PredictionOrder.AFTER_UPDATE
    matches_official_code = True
    grid = {"bank_size": BANK_SIZES}
    needs_backbone = False

    def start(self) -> None:
        self.bank = PrototypeClassifier(self.source.head, self.settings.bank_size)

    def export_model(self) -> nn.Module:
        return export_classifier(self.source, head=make_prototype_head(self.bank.classes.sums))

    def step(self, batch: Batch) -> Tensor:
        return self.bank.classify(batch.features, batch.once("logits", lambda: self.source.head(batch.features)))
