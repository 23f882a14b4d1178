"""One or more numbers for each record, trained on their squared error."""

from torch import Tensor

from fedforget.ml.tasks.base import PositiveLossTask
from fedforget.protocol.findings import Measure


class Regression(PositiveLossTask):
    measure = Measure("RMSE", higher_is_better=False, is_relative=True)

    @classmethod
    def outputs(cls, returned: object) -> Tensor:
        outputs = super().outputs(returned)
        return outputs.reshape(len(outputs), -1)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels).square().mean(1)

    def observe(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        return (self.losses(outputs, labels),)

    def quality(self, *observed: Tensor) -> float:
        return float(observed[0].mean().sqrt())
