"""The best-supported answer to each question about a policy, from a learned model and from the logged rows alone.

docs/estimators/auto.md derives the combination.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ivope import progress
from ivope.iv import Fit
from ivope.ope.model.rollouts import Rollouts, roll_out
from ivope.ope.model_free.projection import stage_edges
from ivope.ope.model_free.smooth import effective_rows, weighted_products
from ivope.ope.model_free.solve import ModelFree, choices
from ivope.ope.study import Finding, Question, Study
from ivope.ope.trust import flags, markov
from ivope.ope.trust.model_check import ModelCheck
from ivope.ope.trust.support import Coverage, coverage, logged_visits
from ivope.ope.trust.tails import reach
from ivope.ope.uncertainty import Uncertainty, Z, start_influence

EPISODES = 3600
LAG_ROWS = 30_000
JITTER = 0.25  # of the way to another state


def rollouts_of(study: Study, steps: int | None = None, episodes: int = EPISODES) -> Rollouts:
    whole = study.whole
    return study.once(
        (Rollouts, steps, episodes),
        lambda: roll_out(whole.log, whole.dynamics(steps), study.policy, episodes, whole.seed),
    )


def member_values(rollouts: Rollouts, question: Question) -> np.ndarray:
    signal, segment = question
    return (rollouts.values if segment is None else rollouts.segment_values[:, segment])[:, signal]


def reference(study: Study, thorough: bool) -> Finding:
    """Unless `thorough`, the model is fitted only where the model-free route doubts itself."""
    if (Routes, thorough) not in study.kept:
        with progress.stage(f"checking {study.policy.name}"):
            routes = Routes(study.about(Question()))
            questions = Question.all_of(routes.study.log)
            alone = {question: routes.model_free(question) for question in questions}
            enough = study.policy.logged_only or routes.is_settled(alone[Question()])
            if enough:
                study.kept[Routes, False] = alone
            if thorough or not enough:
                both = (
                    alone if study.policy.logged_only else {question: routes.both(question) for question in questions}
                )
                study.kept[Routes, True] = both
                study.kept.setdefault((Routes, False), both)
    return study.kept[Routes, thorough][study.question]


@dataclass(frozen=True, eq=False)
class Route:
    """An estimate, each row's influence on it, and the likely size of its bias."""

    value: float
    influence: np.ndarray
    bias: float

    @property
    def variance(self) -> float:
        return float(self.influence @ self.influence)


def combined(first: Route, second: Route) -> tuple[float, float]:
    """The share of `second` in their best mix, and the likely size of that mix's bias.

    The biases are taken to be independent, and their stated sizes to be right up to a common factor. That factor is 1
    before the routes are compared, and the gap between them counts as much again.
    """
    difference = first.influence - second.influence
    noise, gap, stated = float(difference @ difference), first.value - second.value, first.bias**2 + second.bias**2
    total = (stated + max(gap**2 - noise, stated * gap**2 / max(stated + noise, 1e-300))) / 2
    weight = first.bias**2 / stated if stated else 0.5
    share = float(np.clip((weight * total + first.influence @ difference) / max(total + noise, 1e-300), 0, 1))
    return share, float(np.sqrt(total * (weight * (1 - share) ** 2 + (1 - weight) * share**2)))


class Routes:
    """What both routes find about one policy. Each part is computed when first needed."""

    def __init__(self, study: Study) -> None:
        self.study, self.log, self.free = study, study.log, ModelFree.fit(study)
        self.solve = self.free.final
        self._weights: dict[int | None, np.ndarray] = {}

    def weights(self, segment: int | None) -> np.ndarray:
        if segment not in self._weights:
            self._weights[segment] = self.solve.weights(self.free.starts(self.log, segment))
        return self._weights[segment]

    @cached_property
    def check(self) -> ModelCheck:
        return ModelCheck.of(self.study, self.free)

    def is_settled(self, finding: Finding) -> bool:
        """Whether the model-free answer can stand alone."""
        spread = finding.uncertainty
        assert spread is not None
        return bool(self.log.n_actions) and spread.own <= max(spread.sampling, 1e-3 * self.log.span)

    def model_free(self, question: Question) -> Finding:
        route = self._free_route(question)
        why = "the policy is known only at logged states, so the value comes from the logged rows alone."
        finding = Finding(route.value, diagnostics={"model_free": route.value}, chosen="model-free", why=why)
        residual = self.solve.residual[:, :, question.signal].mean(1)
        memory = self._memory(np.arange(len(residual)), residual) if self.study.policy.logged_only else 0.0
        return self._judged(finding, question, route, self._logged_coverage, memory)

    def both(self, question: Question) -> Finding:
        (signal, segment), rollouts, check = question, rollouts_of(self.study), self.check
        members = member_values(rollouts, question)
        simulated, free = float(np.median(members)), self._free_route(question)
        weights = self._visit_weights(segment)
        bias, influence = check.terms(weights, signal)
        other_bias, other_influence = check.terms(self.weights(segment), signal)
        variance = float(influence @ influence)

        # A route whose backups miss the held-out ones by more than the other's do has that much more room for bias.
        sizes = np.abs(weights[check.places]) / max(np.abs(weights[check.places]).sum(), 1e-300)
        squares = self.solve.residual[check.places, :, signal] ** 2 - check.residual[..., signal] ** 2
        lead = (sizes * (squares + check.noise[..., signal])).sum(1)
        room = abs(weights.sum()) * np.sqrt(max(abs(lead.sum()) - 2 * np.linalg.norm(lead), 0.0)) / 10
        spread = max(float(np.var(members, ddof=1)) - variance, 0.0)
        unsure = _beyond(bias - other_bias, influence - other_influence) + _beyond(bias, influence) / 4 + spread
        error = float(rollouts.error[signal]) * (1 if segment is None else len(self.log.segments) ** 0.5)
        rows = self._by_row(influence, check.places)
        model = Route(simulated + bias, rows, float(np.sqrt(unsure + error**2 + (room * (lead.sum() < 0)) ** 2)))
        free = replace(free, bias=float(np.hypot(free.bias, room * (lead.sum() > 0))))

        share, likely_bias = combined(model, free)
        influence = (1 - share) * model.influence + share * free.influence
        centre = model.value + share * (free.value - model.value)
        # The model pools more rows than its check does, so a correction counts only as far as it is beyond its noise.
        real = _beyond(centre - simulated, influence) + float(np.var(members, ddof=1))
        value = simulated + (centre - simulated) * real / max(real + float(influence @ influence), 1e-300)
        fitted = self._luck(weights, signal) > Z + 1
        route = Route(min(value, simulated) if fitted else value, influence, likely_bias)

        evidence = {"model": simulated, "held_out_bias": bias, "model_free": free.value, "model_free_share": share}
        evidence |= {"model_error": model.bias, "model_free_error": free.bias}
        evidence |= {
            "_": dict(
                m=simulated,
                members=members.tolist(),
                b2=bias,
                se2=variance**0.5,
                b1=other_bias,
                se1=float(np.linalg.norm(other_influence)),
                se12=float(np.linalg.norm(check.terms(weights, signal)[1] - other_influence)),
                e3=free.value,
                se3=free.variance**0.5,
                cov=float(model.influence @ free.influence),
                room=float(room * np.sign(lead.sum())),
                mc=error,
                luck=self._luck(weights, signal), l2=self._luck2(signal),
                pilot=float(self.free.pilot[:, signal].mean()),
                smooth=float(self.solve.start_values(self.free.starts(self.log, segment), False)[:, signal].mean()),
                rel=len(self.solve.value.view.relevant),
            )
        }
        chosen = "model" if share < 0.1 else "model-free" if share > 0.9 else "model+model-free"
        why = "a learned model and a model-free solve were checked on held-out rows, and weighted by their errors."
        fit = Fit(check.backups.q) if question == Question() else None
        finding = Finding(route.value, fit, diagnostics=evidence, chosen=chosen, why=why)
        covered = self._model_coverage if share < 0.9 else self._logged_coverage
        memory = self._memory(check.places, check.residual[:, :, signal].mean(1))
        finding = self._judged(finding, question, route, covered, memory, centre, fitted)
        if rollouts.unfinished > flags.MOST_UNFINISHED and share < 0.9:
            finding = flags.with_flag(finding, flags.ENDLESS, self.study.about(question).log, 1.0)
        return finding

    def _judged(
        self,
        finding: Finding,
        question: Question,
        route: Route,
        covered: Coverage,
        memory: float,
        centre: float | None = None,
        fitted: bool = False,
    ) -> Finding:
        log, weights = self.study.about(question).log, self.weights(question.segment).sum(1)
        values = self.solve.start_values(self.free.starts(self.log, question.segment))[:, question.signal]
        starts = start_influence(values.clip(*log.likely_bounds), log)
        spread = Uncertainty(
            route.influence, starts, float(np.hypot(route.bias, 1e-6 * log.span)), *reach(route.influence)
        )
        if fitted and centre is not None:
            spread = spread.reaching(route.value, route.value, centre)
            finding = replace(finding, why=flags.FITTED)
        finding = replace(finding, uncertainty=spread, diagnostics=finding.diagnostics | {"likely_bias": route.bias})
        finding = flags.with_strength(finding, effective_rows(weights), log)
        ratio = self.free.ratio[self.solve.rows]
        distance = float(np.mean(np.maximum(1 - 1 / np.maximum(ratio, 1), 0) * ratio) / max(ratio.mean(), 1e-300))
        finding = flags.with_memory(finding, abs(weights.sum()) * memory * (distance if log.n_actions else 1), log)
        if log.returns.patience and weights.sum() > log.returns.patience:
            finding = flags.with_flag(finding, flags.ENDLESS, log, 1.0)
        return flags.with_coverage(finding, covered, log)

    def _free_route(self, question: Question) -> Route:
        """Its bias is judged by how far the pilot, and the smooth features alone, were from it."""
        (signal, segment), solve = question, self.solve
        starts = self.free.starts(self.log, segment)
        value, smooth = (float(solve.start_values(starts, forest)[:, signal].mean()) for forest in (True, False))
        influence = np.einsum("nk,nk->n", self.weights(segment), solve.residual[..., signal])
        bias = np.hypot(value - self.free.pilot[starts, signal].mean(), (value - smooth) / 2)
        return Route(value, self._by_row(influence), float(bias))

    def _by_row(self, values: np.ndarray, places: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.bincount(self.solve.rows[places], values, len(self.log))

    @cached_property
    def _at_visits(self) -> tuple[np.ndarray, np.ndarray]:
        obs, value = rollouts_of(self.study).visits.obs, self.solve.value
        return value.features(
            value.view(obs, self.log.ask(self.study.policy, obs, np.random.default_rng(self.study.seed)))
        )

    def _visit_weights(self, segment: int | None) -> np.ndarray:
        """Row weights that stand for where the model says that the policy goes."""
        visits, edges = rollouts_of(self.study).visits, stage_edges(self.log.returns)
        weight = visits.weight
        if segment is not None:
            weight = weight * (visits.segment == segment) / np.mean(self.log.start_segment == segment)
        stage = np.searchsorted(edges[1:-1], visits.step, side="right")
        return self.solve.weights_at(self._at_visits, weight[:, None] * (stage[:, None] == np.arange(len(edges) - 1)))

    @cached_property
    def _logged_coverage(self) -> Coverage:
        visits = logged_visits(
            self.log, self.solve.rows, self.weights(None).sum(1), np.random.default_rng(self.study.seed)
        )
        return coverage(self.study, self.solve.value.view, visits)

    @cached_property
    def _model_coverage(self) -> Coverage:
        return coverage(self.study, self.solve.value.view, rollouts_of(self.study).visits, self.study.whole.dynamics())

    @cached_property
    def _fragile(self) -> np.ndarray:
        """For each held-out row, how much of the policy's taste for its action is lost when the state is nudged."""
        log, rng, rows = self.log, np.random.default_rng(self.study.seed), self.solve.rows[self.check.places]
        obs = log.obs[rows]
        amounts, whole = (log.layout.levels == 0) & log.layout.features, (obs == obs.round()).all(0)
        amounts &= ~whole | (np.ptp(obs, axis=0) > 4)
        nudged = obs + JITTER * amounts * (log.obs[rng.integers(len(log), size=len(rows))] - obs)
        nudged = np.where(whole, nudged.round(), nudged)
        there, here = (choices(self.study, own, rng)[np.arange(len(rows)), log.action[rows]] for own in (nudged, obs))
        return (1 - there / np.maximum(here, 1e-9)).clip(0, 1)

    def _luck2(self, signal):
        if self.log.n_actions is None or self.study.samples:
            return [0.0,0,0]
        w=self.weights(None)[self.check.places]; f=np.average(self._fragile,weights=np.abs(w.sum(1)))
        terms = np.einsum("nk,nk->n", w, self.solve.residual[self.check.places,:, signal]) * (self._fragile-f)
        return [float(terms.sum() / max(np.linalg.norm(terms), 1e-300)), float(terms.sum()/(1-f+1e-9)), float(f)]

    def _luck(self, weights: np.ndarray, signal: int) -> float:
        """In standard errors, how lucky the rows were whose action the policy takes there, but not nearby."""
        if self.log.n_actions is None or self.study.samples:
            return 0.0
        terms = np.einsum("nk,nk->n", weights[self.check.places], self.check.residual[..., signal]) * self._fragile
        return float(terms.sum() / max(np.linalg.norm(terms), 1e-300))

    def _memory(self, places: np.ndarray, residual: np.ndarray) -> float:
        """The size of the part of a residual that the step before predicts, and the present state does not.

        A fit's own errors also show in the step before. They show more in the present state, and then do not count.
        """
        log, before = self.log, markov.predecessors(self.log)[self.solve.rows[places]]
        kept = np.flatnonzero(before >= 0)[:LAG_ROWS]
        present, before, residual = self.solve.smooth.own[places[kept]], before[kept], residual[kept]
        if len(kept) < 5 * present.shape[1]:
            return 0.0
        view, unit = self.solve.value.view, residual.std() + 1e-300
        scalars = np.column_stack([log.reward[before], log.action[before], self.free.ratio[before].clip(max=3)])
        scalars = (scalars - scalars.mean(0)) / (scalars.std(0) + 1e-300)
        columns = [residual / unit, view.columns(log.obs[before])[:, view.relevant], scalars]
        columns = np.column_stack(columns).astype(np.float32).clip(-6, 6)
        ones = np.ones(len(kept))
        gram, cross = weighted_products(present, ones, present), weighted_products(present, ones, columns)
        fitted = present @ np.linalg.solve(gram + 0.1 * np.eye(len(gram)), cross).astype(np.float32)
        by_present = max(float(fitted[:, 0].var()) - present.shape[1] / len(kept), 0.0)
        left = columns - fitted
        return float(unit * np.sqrt(max(markov.explained(left[:, 0], left[:, 1:]) - by_present, 0.0)))


def _beyond(value: float, influence: np.ndarray) -> float:
    """The square of a measured quantity, less what its noise adds."""
    return max(value**2 - float(influence @ influence), 0.0)
