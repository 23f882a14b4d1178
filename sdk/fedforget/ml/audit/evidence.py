"""Scoring the models, on the hold-out and at the sites."""

from dataclasses import dataclass, field, replace

from fedforget.ml.audit import canaries, classes, probes, rules
from fedforget.ml.audit.rules import Subject
from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.rounds import MOST_SCORED
from fedforget.ml.measures import membership
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.protocol import orders
from fedforget.protocol.findings import Accuracy, ByModel, Check
from fedforget.protocol.orders import FEWEST_SCORED
from fedforget.protocol.scope import Selection

MOST_SHOWN = 1000
NO_HOLDOUT = "There is no hold-out to compare with. Upload one, or retrain."
NO_SITES = "Too few remaining sites took part to train a reference. Add sites, or retrain."
NO_RECORDS = "The records to forget were out of reach. Upload them or start their site, or retrain."
NOT_SENT = (
    "The client that leaves is remote, and was sent no new weights, so its records could not be "
    "tested. Retrain, or file the request with the parameter send_to_leaver."
)
PERSONAL = "With personal tensors, a hold-out is no fair comparison for a site's records. Retrain."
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
        models, holdout = self.models.items(), self.holdout
        self.scored = (
            {n: self.network.score(model, holdout) for n, model in models} if holdout else {}
        )

    @property
    def _lacking(self) -> str | None:
        if self.holdout is None:
            return PERSONAL if self.network.spec.has_personal_tensors else NO_HOLDOUT
        return None if "reference" in self.models else NO_SITES

    def test_records(self, *, only_spared: bool = False) -> None:
        """Each named client's records apart, so that one cannot hide among the others."""
        forget, census = self.federation.forget, self.federation.census
        inputs = dict(self.models)
        if self.holdout:
            tables = {n: self.network.task.membership_table(s) for n, s in self.scored.items()}
            inputs["calibration"] = membership.calibrate(tables, self.holdout.labels)

        def named(client: str) -> orders.Order:
            own = forget.at(client)
            return orders.ScoreForgotten(
                forget=Selection(own.everything, own.marks),
                most=MOST_SCORED,
                only_spared=only_spared and own.everything,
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
                is_shielded = client in census and self.federation.is_shielded(client)
                untested: str | None = NOT_SENT if is_shielded else NO_RECORDS
            elif scores.keys() & rules.MEMBERSHIP_RULES:
                untested = None
            else:
                untested = (self._lacking if scores else None) or TOO_FEW
            self.subjects[Subject("client", client)] = untested
            if "accuracy" in scores:
                self.forgotten_accuracy[client] = scores["accuracy"]
        holders = [c for c in census.keys() - forget.named_clients if census[c].forgotten]
        most = MOST_SCORED // max(len(holders), 1)
        for client, reply in self.federation.ask(
            holders,
            lambda name: orders.ScoreForgotten(forget=forget.at(name), most=most),
            self.pair,
        ):
            if "accuracy" in reply.summary.scores:
                self.forgotten_accuracy[client] = reply.summary.scores["accuracy"]

    def test_canaries(self, found: canaries.Found, *, is_upload: bool) -> None:
        """They need no site, so they can stand in for records that are out of reach."""
        for check in found.checks(self.job, self.models, is_upload=is_upload):
            self.checks.append(check)
            if check.outcome == "cleared":
                self.subjects[Subject("client", check.subject)] = None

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
            {name: test(each.logits, holdout.labels, label) for name, each in self.scored.items()}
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
        spec, unseen = self.network.spec, {n: each.margins for n, each in self.scored.items()}
        if spec.has_personal_tensors or not (spec.has_classes or unseen):
            self.subjects[Subject("probe", name)] = self._lacking
            return
        scores = {
            each: probes.match_rate(self.network, model, probe, unseen.get(each))
            for each, model in self.models.items()
        }
        rule = rules.probe_rule(scores, 1 / spec.num_classes if spec.has_classes else 0)
        self.checks.append(Subject("probe", name).judged("probe", scores, rule))

    def accuracy(self, *, exact: bool) -> Accuracy:
        """These figures are only shown. An edit's get more records, as it may harm one site."""
        federation, task = self.federation, self.network.task
        most = int(
            min(MOST_SHOWN if exact else MOST_SCORED, max(federation.round_examples / 3, 100))
        )
        retained = federation.retained_quality(self.pair, most)
        test = {name: e for name, each in self.scored.items() if (e := task.estimate(each))}
        by_class: dict[str, ByModel] = {}
        for name, each in self.scored.items():
            for label, estimate in task.group_estimates(each).items():
                by_class.setdefault(str(label), {})[name] = estimate
        forgotten = {
            client: {name: scores[name] for name in self.pair}
            for client, scores in self.forgotten_accuracy.items()
        }
        pooled = federation.over_all(retained), federation.over_all(forgotten)
        return Accuracy(test, *pooled, by_class, retained, forgotten)
