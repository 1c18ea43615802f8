from pydantic import Field

from tta_bench.algorithms import algorithms
from tta_bench.algorithms.parts.mean_teacher import average_parameters
from tta_bench.algorithms.roid import Roid

_REFERENCE_PARAMETER_COUNT = 38400
_MIN_GAIN, _MAX_GAIN = 0.89, 0.9999


@algorithms.register("cmf")
class Cmf(Roid):
    """ROID whose weights are averaged with a hidden model that a Kalman filter tracks (Lee and Chang, 2024).

    It follows the implementation in ROID's repository, which derives from the authors' submission.
    """

    class Settings(Roid.Settings):
        ensemble_momentum: float = Field(0.99, ge=0, le=1, description="Momentum of the average with the hidden model.")
        process_noise: float = Field(0.005, ge=0, description="Process noise for every 38,400 trained parameters (Q).")

    display_name = "CMF"
    version = 1
    matches_official_code = True

    def start(self) -> None:
        super().start()
        self.hidden_parameters = [parameter.detach().clone() for parameter in self.parameters]
        self.hidden_variance = 0.0

    def ensemble_weights(self) -> None:
        settings = self.settings
        parameter_count = sum(parameter.numel() for parameter in self.parameters)
        noise = settings.process_noise * parameter_count / _REFERENCE_PARAMETER_COUNT
        average_parameters(self.hidden_parameters, self.source_parameters, settings.source_momentum)
        predicted_variance = settings.source_momentum**2 * self.hidden_variance + noise
        gain = max((1 - noise) / (predicted_variance + 1 - noise), _MIN_GAIN)
        if gain >= _MAX_GAIN:
            gain = 1.0
        self.hidden_variance = gain * predicted_variance
        average_parameters(self.hidden_parameters, self.parameters, gain)
        average_parameters(self.parameters, self.hidden_parameters, settings.ensemble_momentum)
