"""Scoring the models, on the hold-out and at the sites."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from fedforget.ml.audit import classes, rules
from fedforget.ml.audit.rules import Subject
from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.rounds import MOST_SCORED, over_all
from fedforget.ml.measures import membership, statistics
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights
from fedforget.protocol import orders
from fedforget.protocol.findings import Accuracy, ByModel, Check
from fedforget.protocol.orders import FEWEST_SCORED
from fedforget.protocol.scope import Selection

NO_HOLDOUT = "There is no hold-out to compare with. Upload one, or retrain."
NO_SITES = "Too few remaining sites took part to train a reference. Add sites, or retrain."
NO_RECORDS = "The records to forget were out of reach. Upload them or start their site, or retrain."
TOO_FEW = "There are too few records to test, or to compare with. Retraining would settle it."


@dataclass
class Evidence:
    job: JobContext
    models: dict[str, Weights]
    holdout: Records | None
    checks: list[Check] = field(default_factory=list)
    subjects: dict[Subject, str | None] = field(default_factory=dict)
    forgotten_accuracy: dict[str, ByModel] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.federation, self.network = self.job.federation, self.job.network
        self.pair = {name: self.models[name] for name in ("original", "result")}
        self.logits = self._logits(self.holdout) if self.holdout else {}

    def _logits(self, records: Records) -> dict[str, Tensor]:
        return {name: self.network.logits(model, records) for name, model in self.models.items()}

    @property
    def _lacking(self) -> str | None:
        if self.holdout is None:
            return NO_HOLDOUT
        return None if "reference" in self.models else NO_SITES

    def test_records(self) -> None:
        """Each named client's records apart, so that one cannot hide among the others."""
        forget, census = self.federation.forget, self.federation.census
        inputs = dict(self.models)
        if self.holdout:
            inputs["calibration"] = membership.calibrate(self.logits, self.holdout.labels)

        def named(client: str) -> orders.Order:
            own = forget.at(client)
            return orders.ScoreForgotten(
                forget=Selection(own.everything, own.marks), most=MOST_SCORED
            )

        replies = dict(self.federation.ask(forget.named_clients, named, inputs))
        for client in sorted(forget.named_clients):
            summary = replies[client].summary if client in replies else orders.Summary()
            scores = summary.scores
            self.checks += [
                replace(check, curve=summary.curves.get(check.test))
                for check in rules.record_checks(client, scores)
            ]
            if client not in replies:
                untested: str | None = NO_RECORDS
            elif scores.keys() & rules.MEMBERSHIP_RULES:
                untested = None
            else:
                untested = (self._lacking if scores else None) or TOO_FEW
            self.subjects[Subject("client", client)] = untested
            if scores:
                self.forgotten_accuracy[client] = scores["accuracy"]
        holders = [
            c for c in census.keys() - forget.named_clients if any(census[c].forgotten_by_class)
        ]
        most = MOST_SCORED // max(len(holders), 1)
        for client, reply in self.federation.ask(
            holders,
            lambda name: orders.ScoreForgotten(forget=forget.at(name), most=most),
            self.pair,
        ):
            if reply.summary.scores:
                self.forgotten_accuracy[client] = reply.summary.scores["accuracy"]

    def test_class(self, label: int) -> None:
        subject, holdout = Subject("class", str(label)), self.holdout
        self.subjects[subject] = self._lacking
        if holdout is None:
            return
        members = int((holdout.labels == label).sum())
        if min(members, len(holdout) - members) < FEWEST_SCORED:
            self.subjects[subject] = TOO_FEW
            return
        recall, output = (
            {name: test(logits, holdout.labels, label) for name, logits in self.logits.items()}
            for test in (classes.recall, classes.output_auc)
        )
        self.checks.append(subject.judged("class-recall", recall, rules.RECALL_RULE))
        self.checks.append(subject.judged("class-output", output, rules.output_rule(output)))
        sample = holdout[: classes.MOST_FEATURE_RECORDS]
        features = {
            name: classes.feature_auc(self.network.features(model, sample)[0], sample.labels, label)
            for name, model in self.pair.items()
        }
        if measured := {name: score for name, score in features.items() if score}:
            self.checks.append(subject.reported("class-features", measured))

    def test_probe(self, name: str, probe: Records) -> None:
        sample = probe.sample(MOST_SCORED, seeded(0))
        scores = statistics.accuracies(self._logits(sample), sample.labels)
        rule = rules.probe_rule(scores, self.network.spec.num_classes)
        self.checks.append(Subject("probe", name).judged("probe", scores, rule))

    def accuracy(self) -> Accuracy:
        most = int(min(MOST_SCORED, max(self.federation.round_examples / 3, 100)))
        retained = self.federation.retained_accuracy(self.pair, most)
        test, by_class = {}, {}
        if self.holdout:
            labels = self.holdout.labels
            test = statistics.accuracies(self.logits, labels)
            right = {name: statistics.is_right(z, labels) for name, z in self.logits.items()}
            by_class = {
                str(label): {n: statistics.rate_of(r[labels == label]) for n, r in right.items()}
                for label in labels.unique().tolist()
            }
        forgotten = {
            client: {name: scores[name] for name in self.pair}
            for client, scores in self.forgotten_accuracy.items()
        }
        return Accuracy(
            test, over_all(retained), over_all(forgotten), by_class, retained, forgotten
        )
