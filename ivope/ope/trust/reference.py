"""The best-supported answer to each question about a policy, from a learned model and from the logged rows alone.

docs/estimators/auto.md has the formulas.
"""

import importlib
from dataclasses import replace
from functools import cached_property

import numpy as np

from ivope import progress
from ivope.iv import Fit
from ivope.numerics.background import Job
from ivope.ope.data.log import Log
from ivope.ope.model_free.solve import ModelFree
from ivope.ope.study import Finding, Question, Study
from ivope.ope.tails import reach
from ivope.ope.trust import flags, markov, optimism
from ivope.ope.trust.model_check import ModelCheck, member_values, rollouts_of
from ivope.ope.trust.routes import Route, beyond_noise, mixed
from ivope.ope.trust.stuck import longer_stays
from ivope.ope.trust.support import Coverage, coverage, logged_visits
from ivope.ope.uncertainty import Uncertainty, Z, effective_rows, start_influence

LARGE_LOG = 10**7  # numbers, from which fits take too much memory to run many at once
ROUGH_ROOM = 3.0  # times the usual room for bias, where the model's error is mostly its own

ALONE = "the policy is known only at logged states, so the value comes from the logged rows alone."
BOTH = "a learned model and a model-free solve were checked on held-out rows, and weighted by their errors."


def is_large(log: Log) -> bool:
    """A fit holds about six numbers for each row, beside its observation."""
    return len(log) * (log.obs.shape[1] + 6) >= LARGE_LOG


def begin_reference(study: Study) -> None:
    """Asks the policy about the log, and starts both routes' fits."""
    if Evidence not in study.kept:
        importlib.import_module("sklearn.tree")  # threads that import one package at once can see it half made
        if not study.policy.logged_only:
            (study.whole.dynamics if is_large(study.log) else study.whole.begin_dynamics)()
        study.once(ModelFree, lambda: Job(ModelFree.posed(study.about(Question()))))


def reference(study: Study, lucky: bool = False) -> Finding:
    """Both routes' answer. `lucky` says that the policy is already known to follow the log's noise."""

    def answers() -> dict[Question, Finding]:
        # All questions are answered at once, since the evidence is too large to keep.
        begin_reference(study)
        evidence = Evidence(study.about(Question()), study.kept.pop(ModelFree), lucky)
        answer = evidence.model_free if study.policy.logged_only else evidence.both
        return {own: answer(own) for own in Question.all_of(study.whole.log)}

    with progress.stage(f"checking {study.policy.name}"):
        return study.once(Evidence, answers)[study.question]


class Evidence:
    """What both routes find about one policy. Each part is computed when first needed."""

    def __init__(self, study: Study, free: Job[ModelFree], lucky: bool) -> None:
        self.study, self.log, self.lucky = study, study.log, lucky
        if not study.policy.logged_only:
            rollouts_of(study)  # while the solve goes on
        self.free = free.result()
        self._weights: dict[int | None, np.ndarray] = {None: self.free.weights}

    def model_free(self, question: Question) -> Finding:
        route, solve = self._free_route(question), self.free.final
        finding = Finding(route.value, diagnostics={"model_free": route.value}, chosen="model-free", why=ALONE)
        memory = markov.memory(self.log, self.free, np.arange(len(solve.rows)), solve.residual[..., question.signal])
        return self._judged(finding, question, route, self._logged_coverage, memory)

    def both(self, question: Question) -> Finding:
        check, signal = self.check, question.signal
        members = member_values(check.rollouts, question)
        simulated, model, free = float(np.median(members)), *self._routes(question)
        mix, share = mixed(model, free)
        # A gap that the check is too noisy to settle is no reason to believe the model-free side of it.
        gap = beyond_noise(free.value - simulated, free.influence)
        unsettled = share * np.sqrt(gap) * model.deviation / np.sqrt(gap + model.deviation**2 + 1e-300)
        mix = replace(mix, bias=float(np.hypot(mix.bias, unsettled / Z)))

        # The model pools more rows than its check does, so a correction counts only as far as it is beyond its noise.
        correction = mix.value - simulated
        real = max(correction**2 - 2 * mix.deviation**2, 0.0) + float(np.var(members, ddof=1))
        route = replace(mix, value=simulated + correction * real / max(real + mix.deviation**2, 1e-300))
        # A policy that was fitted on these rows leads the model in them by luck. So does one that knows more than it.
        suspect = bool(self.log.n_actions) and not signal and correction > Z * mix.deviation
        fitted = suspect and (self.lucky or self._gains_by_quirks)
        if fitted:  # and the model, trained on the same rows, may have learned a third of that luck
            route = Route(simulated, mix.influence, float(np.hypot(mix.bias, correction / 3 / Z)))

        evidence = {"model": simulated, "held_out_bias": model.value - simulated, "model_free": free.value}
        evidence |= {"model_error": model.bias, "model_free_error": free.bias, "model_free_share": share}
        fit = Fit(check.backups.q) if question == Question() else None
        why = flags.FITTED if fitted else BOTH
        finding = Finding(route.value, fit, diagnostics=evidence, chosen="model+model-free", why=why)
        covered = self._model_coverage if share < 0.9 else self._logged_coverage
        going = ~(self.log.terminated | self.log.borrowed)[self.free.final.rows[check.places]]
        memory = (not check.backups.dynamics.errs_beyond_noise) * max(
            markov.memory(self.log, self.free, check.places, check.residual[..., signal]),
            markov.memory(self.log, self.free, check.places[going], check.drift[going, :, signal]),
        )
        lowest = max(simulated, mix.value - optimism.MOST_LUCK * mix.deviation) - mix.deviation if suspect else np.inf
        finding = self._judged(
            finding, question, route, covered, memory, lowest, abs(correction) > (Z + 1) * mix.deviation and share > 0.5
        )
        if check.backups.dynamics.errs_beyond_noise and finding.uncertainty:
            # On such dynamics V is rough, so the model-free value and the correction can err together.
            margin = Z * float(np.hypot(np.std(members, ddof=1), check.rollouts.error[signal]))
            spread = finding.uncertainty.reaching(finding.value, simulated - margin, simulated + margin)
            finding = replace(finding, uncertainty=spread)
        if check.rollouts.unfinished > flags.MOST_UNFINISHED and share < 0.9:
            finding = flags.with_flag(finding, flags.ENDLESS, self.study.about(question).log, 1.0)
        return finding

    @cached_property
    def check(self) -> ModelCheck:
        return ModelCheck.of(self.study, self.free)

    def weights(self, segment: int | None) -> np.ndarray:
        """The model-free route's weights on its rows `[rows, stages]`."""
        if segment not in self._weights:
            self._weights[segment] = self.free.final.weights(self.free.starts(self.log, segment))
        return self._weights[segment]

    def _free_influence(self, question: Question) -> np.ndarray:
        """Of each of the model-free route's rows, on its value."""
        return np.einsum("nk,nk->n", self.weights(question.segment), self.free.final.residual[..., question.signal])

    def _free_route(self, question: Question) -> Route:
        """Its bias is judged by how far the pilot, and the smooth features alone, were from it. Noise hides some."""
        (signal, segment), solve = question, self.free.final
        starts = self.free.starts(self.log, segment)
        value, smooth = (float(solve.start_values(starts, forest)[:, signal].mean()) for forest in (True, False))
        influence = self._free_influence(question)
        signs = value - self.free.pilot[starts, signal].mean(), (value - smooth) / 2, np.linalg.norm(influence) / 2
        return Route(value, self._by_row(influence), float(np.linalg.norm(signs)))

    def _routes(self, question: Question) -> tuple[Route, Route]:
        """The model's value with its held-out correction, and the model-free one."""
        (signal, segment), check, free = question, self.check, self._free_route(question)
        members, weights = member_values(check.rollouts, question), check.weights(segment)
        correction, influence = check.terms(weights, signal)
        other, other_influence = check.terms(self.weights(segment), signal)
        squares = (
            beyond_noise(correction - other, influence - other_influence),
            beyond_noise(correction, influence) / 4,
            beyond_noise(float(np.std(members, ddof=1)), influence),
            check.rollouts.error[signal] ** 2 * (1 if segment is None else len(self.log.segments)),
        )
        # The route whose backups miss the held-out ones by more has that much more room for bias.
        room = check.room(weights, signal)
        if check.backups.dynamics.errs_beyond_noise:  # V is then rough, and the weights and correction rest on its fit
            room, correction = ROUGH_ROOM * room, correction / 2
        bias = float(np.sqrt(sum(squares) + min(room, 0) ** 2))
        model = Route(float(np.median(members)) + correction, self._by_row(influence, check.places), bias)
        return model, replace(free, bias=float(np.hypot(free.bias, max(room, 0))))

    def _judged(
        self,
        finding: Finding,
        question: Question,
        route: Route,
        covered: Coverage,
        memory: float,
        lowest: float = np.inf,
        alone: bool = True,
    ) -> Finding:
        """With its interval, which reaches down to `lowest`, and its flags. It is `alone` if no model bears it out."""
        log, solve, weights = self.study.about(question).log, self.free.final, self.weights(question.segment).sum(1)
        values = solve.start_values(self.free.starts(self.log, question.segment))[:, question.signal]
        starts, own = start_influence(values.clip(*log.likely_bounds), log), np.hypot(route.bias, 1e-6 * log.span)
        stuck = longer_stays(self.study, solve.rows, self.free.ratio, self._free_influence(question))
        down, up = reach(route.influence)
        spread = Uncertainty(route.influence, starts, float(own), down + max(-stuck, 0), up + max(stuck, 0))
        finding = replace(
            finding,
            uncertainty=spread.reaching(route.value, lowest, route.value),
            diagnostics=finding.diagnostics | {"likely_bias": route.bias},
        )
        finding = flags.with_strength(finding, effective_rows(weights), log, alone * weights.sum())
        # What history predicts matters as far as the policy differs from the logger.
        ratio = self.free.ratio[solve.rows]
        distance = np.maximum(ratio - 1, 0).sum() / max(ratio.sum(), 1e-300) if log.n_actions else 1.0
        finding = flags.with_memory(finding, float(abs(weights.sum()) * memory * distance), log)
        if log.returns.patience and weights.sum() > log.returns.patience:
            finding = flags.with_flag(finding, flags.ENDLESS, log, 1.0)
        return flags.with_coverage(finding, covered, log)

    def _by_row(self, values: np.ndarray, places: np.ndarray | slice = slice(None)) -> np.ndarray:
        # Rows whose next state was borrowed from another repeat its luck.
        return np.bincount(self.free.final.rows[places], values, len(self.log)) / np.sqrt(1 - self.log.borrowed.mean())

    @property
    def _logged_coverage(self) -> Coverage:
        def find() -> Coverage:
            solve, rng = self.free.final, np.random.default_rng(self.study.seed)
            visits = logged_visits(self.log, solve.rows, self.weights(None).sum(1), rng)
            return coverage(self.study, solve.value.view, visits)

        return self.study.once(Coverage, find)

    @cached_property
    def _model_coverage(self) -> Coverage:
        return coverage(self.study, self.free.final.value.view, self.check.rollouts.visits, self.check.backups.dynamics)

    @cached_property
    def _gains_by_quirks(self) -> bool:
        check = self.check
        terms = np.einsum("nk,nk->n", check.weights(None)[check.places], check.residual[..., 0])
        return optimism.gains_by_quirks(self.study, self.free.final.rows[check.places], terms)
