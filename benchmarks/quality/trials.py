"""One request, put to each method. Every result is kept on disk as soon as it is known."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any

from benchmarks.federations import Case, cached
from benchmarks.quality.measures import Measures, gap
from benchmarks.quality.rivals import RIVALS, Rival
from fedforget.ml.federation.context import JobContext, Unlearned
from fedforget.ml.methods.auto import auto
from fedforget.ml.methods.conda import conda
from fedforget.ml.methods.fedcare import fedcare
from fedforget.protocol.parameters import AutoParameters, CondaParameters, FedcareParameters

YARDSTICKS = 3

Row = dict[str, Any]
Method = Callable[[JobContext], Unlearned]


class Trial:
    def __init__(self, case: Case, scenario: str) -> None:
        self.case, self.scenario = case, scenario
        self.requests, self.scope = case.requests(scenario), case.scope(scenario)
        self.excluded = [reduce(or_, self.requests[: n + 1]) for n in range(len(self.requests))]
        self.retraining_flops = sum(map(case.retraining_flops, self.excluded))

    @cached_property
    def measures(self) -> Measures:
        return Measures(self.case, self.scenario)

    def kept(self, name: str, compute: Callable[[], Any]) -> Any:
        return cached(self.case.folder / self.scenario / f"{name}.pt", compute)

    def retraining(self, repeat: int) -> Row:
        def measure() -> Row:
            result = self.case.retraining(self.scenario, repeat)
            repeats = self.retraining_flops / self.case.retraining_flops(self.scope)
            return self.measures.of(result["weights"]) | {
                "seconds": result["seconds"] * repeats,
                "flops": self.retraining_flops,
                "exchanges": self.case.setting.rounds * len(self.requests),
            }

        return self.kept(f"retraining-{repeat}", measure)

    def run(self, method: Method) -> tuple[Unlearned, Row]:
        """Each request starts from the result of the one before."""
        outcome = Unlearned(self.case.trained["weights"], [])
        network, exchanges, steps = self.case.network, 0, []
        seconds, flops = time.process_time(), network.flops
        for request, excluded in zip(self.requests, self.excluded, strict=True):
            job = self.case.job(request, excluded)[0]
            outcome = method(replace(job, _original=outcome.weights))
            exchanges += job.federation.exchanges
            steps += [step["step"] for step in outcome.steps]
        cost = {"seconds": time.process_time() - seconds, "flops": network.flops - flops}
        return outcome, cost | {"exchanges": exchanges, "steps": steps}

    def row(self, name: str, method: Method) -> Row:
        def measure() -> Row:
            outcome, cost = self.run(method)
            return self.measures.of(outcome.weights) | cost

        return {"method": name, **self.kept(name, measure)}

    @cached_property
    def auto(self) -> Row:
        return self.row("auto", partial(auto, parameters=AutoParameters()))

    def ours(self) -> Iterator[Row]:
        yield self.row("Nothing", lambda job: Unlearned(job.original, []))
        yield self.auto
        if self.scope.is_whole_clients:
            yield self.row("ConDa", partial(conda, parameters=CondaParameters()))
        yield self.row("FedCARE", partial(fedcare, parameters=FedcareParameters()))

    def variants(self) -> Iterator[Row]:
        for number in range(1, 6):
            ablated = FedcareParameters(ablation=f"M{number}")
            yield self.row(f"FedCARE M{number}", partial(fedcare, parameters=ablated))
        yield self.row(
            "FedCARE on all records", partial(fedcare, parameters=FedcareParameters(records="all"))
        )
        yield self.row(
            "ConDa with no recovery", partial(conda, parameters=CondaParameters(recover=False))
        )

    def rivals(self, tuning: "Trial", names: list[str]) -> Iterator[Row]:
        for name in names:
            if self.scope.is_whole_clients or not RIVALS[name].needs_history:
                choice = tuning.kept(f"best-{name}", partial(tuning.best_choice, RIVALS[name]))
                yield self.row(name, self._at_the_cost_of_auto(RIVALS[name], choice))

    def best_choice(self, rival: Rival) -> dict[str, Any]:
        """It sees the retrained model and the backdoor, which no operator would."""
        retrained = [self.retraining(0)]

        def distance(choice: dict[str, Any]) -> float:
            outcome, _ = self.run(self._at_the_cost_of_auto(rival, choice))
            return gap(self.measures.of(outcome.weights), retrained)

        return min(rival.choices, key=distance)

    def _at_the_cost_of_auto(self, rival: Rival, choice: dict[str, Any]) -> Method:
        flops = self.auto["flops"] / len(self.requests)
        return lambda job: Unlearned(rival.run(self.case, job, flops, **choice), [])
