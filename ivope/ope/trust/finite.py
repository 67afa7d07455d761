"""The answer on a finite problem's counts, with what thin cells, missing cells and a fitted policy add to its error."""

from dataclasses import replace

import numpy as np

from ivope.iv import Fit
from ivope.ope.model_free.counts import Counts
from ivope.ope.model_free.projection import stage_edges, times
from ivope.ope.study import Finding, Study
from ivope.ope.tails import reach
from ivope.ope.trust import flags, markov
from ivope.ope.trust.optimism import PRIOR_ROWS, Advantages
from ivope.ope.trust.support import Coverage
from ivope.ope.uncertainty import Uncertainty, Z, effective_rows, start_influence

# An action is missing from a state by chance if fewer rows than this were to be expected.
EXPECTED_ROWS = 3.0


def counts_of(study: Study, insist: bool = False) -> Counts | None:
    """A policy that is read from a column makes that column a part of the state."""
    log = study.whole.log
    columns = np.flatnonzero(log.layout.features | study.policy.logged_only)
    return study.whole.once((Counts, len(columns), insist), lambda: Counts.of(log, columns, insist))


def finite_finding(study: Study, counts: Counts, allow_for_fit: bool = True) -> Finding:
    log, rng, segment = study.log, np.random.default_rng(study.seed), study.question.segment
    chances = study.once((Counts, "chances"), lambda: _chances(study, counts))
    start = counts.start if segment is None else counts.start[counts.log.start_segment == segment]
    y = np.repeat(log.reward[:, None, None], len(stage_edges(log.returns)) - 1, 1)

    projection = counts.projection(chances, counts.credit)
    values = projection.backward(y)
    value, backups = float(values.now[start, 0].mean()), (y + projection.carried(values.after))[..., 0]
    weights = projection.forward(projection.starting(np.bincount(start, minlength=len(chances)) / len(start)))
    arrivals = projection.inflow(weights.before) + projection.starting(
        np.bincount(start, minlength=len(chances)) / len(start)
    )
    visits, share = arrivals.sum(1), arrivals.sum(0) / arrivals.sum()
    q = [counts.means(stage)[0] for stage in backups.T]
    residual = backups - np.column_stack([own.ravel()[counts.cell] for own in q])
    influence = np.einsum("nk,nk->n", weights.now, residual) / np.sqrt(1 - log.borrowed.mean())
    advantages = Advantages.of(counts, backups @ share)

    # Cells that are missing by chance are like their state's others. Those that the logger avoids may be anything.
    taken, rows = visits[:, None] * chances, counts.rows
    usual = np.minimum(chances, rows.sum(0) / len(log))
    by_chance = (rows == 0) & (rows.sum(1, keepdims=True) * usual < EXPECTED_ROWS) & rows.any(0)
    unlike = np.r_[advantages.spread[:-1], np.sqrt(np.cov(backups @ share, aweights=log.weight, ddof=0))]
    guessed, avoided = (taken * by_chance).sum(1), taken * ((rows == 0) & ~by_chance)
    down, up = (side + float(guessed @ unlike) for side in reach(influence))
    own = np.hypot(_thin_cells(counts, taken, backups @ share), Z * np.linalg.norm(guessed * unlike))
    spread = Uncertainty(influence, start_influence(values.now[start, 0, 0], log), float(own), down, up)

    why = "the log has few distinct states, so the Bellman equation was solved exactly on its counts."
    luck = advantages.luck(chances, rng)
    if luck > 1:
        projections = (
            counts.projection(chances, counts.credit * own) for own in (advantages.real, advantages.unlucky(rng))
        )
        sober, hopeful = sorted(min(float(own.backward(y).now[start, 0].mean()), value) for own in projections)
        if value - sober < spread.deviation / 4 + 1e-6 * log.span:  # as in a deterministic log, whose ties are no luck
            luck = 0.0
        elif luck > Z + 0.5 and allow_for_fit:
            value, why = sober, flags.FITTED
            spread = spread.reaching(value, value, min(hopeful, sober + (Z + 1) * spread.deviation))
        else:
            spread = spread.reaching(value, sober - spread.deviation * (1 + (luck > Z)), value)
    fit = Fit(lambda obs, q=q[0], states=counts.states: q[states(obs)])  # type: ignore[misc]
    missing = float(guessed.sum() / visits.sum())
    finding = Finding(
        value,
        fit,
        spread,
        [],
        {
            "unlogged_steps": float(guessed.sum() + avoided.sum()),
            "extrapolated_steps": float(taken[counts.beyond].sum()),
            "luck": luck,
            "thin": float(own**2 / (spread.deviation**2 or 1)),
        },
        "tabular",
        why,
    )
    finding = replace(finding, diagnostics=finding.diagnostics | {"effective_rows": effective_rows(weights.now.sum(1))})
    distance = visits @ np.abs(chances - rows / np.maximum(rows.sum(1, keepdims=True), 1)).sum(1) / 2
    finding = flags.with_memory(
        finding,
        distance * markov.finite_memory(counts, residual @ share, times(projection.own, values.now)[:, 0, 0]),
        log,
    )
    if log.returns.patience and visits.sum() > log.returns.patience:
        finding = flags.with_flag(finding, flags.ENDLESS, log, 1.0)
    covered = replace(Coverage.of(avoided.sum(0), log), novel=missing, exact=True)
    return flags.with_coverage(finding, covered, log, float(np.ptp(np.r_[q[0][rows > 0], value])))


def _chances(study: Study, counts: Counts) -> np.ndarray:
    """The policy in each state `[states, actions]`. In unseen ones it is taken to act as it does on the whole."""
    chances = study.chances(counts.log.obs[counts.example], np.random.default_rng(study.seed)).astype(np.float64)
    chances = np.vstack([chances, counts.rows.sum(1)[:-1] @ chances])
    return chances / chances.sum(1, keepdims=True)


def _thin_cells(counts: Counts, taken: np.ndarray, backups: np.ndarray) -> float:
    """A standard error from giving each cell one more row, since a cell with few understates its own noise.

    That row is as noisy as the log's usual one. With the chance that it would lead somewhere new, it is instead like a
    row of its state, or of the whole log where the state has few. Both vanish where the log is deterministic.
    """
    cells, states = counts.means(backups)
    rows, seen = counts.rows.sum(1, keepdims=True), counts.rows > 0
    usual = np.sum((backups - cells.ravel()[counts.cell]) ** 2) / max(len(backups) - seen.sum(), 1)
    near = (
        counts.total((backups - states[counts.state]) ** 2).sum(1, keepdims=True)
        + rows * (cells - states[:, None]) ** 2
    )
    far = backups.var() + (cells - backups.mean()) ** 2
    variances = usual + counts.new_outcome * (near + PRIOR_ROWS * far) / (rows + PRIOR_ROWS)
    return float(np.sqrt(np.sum((taken**2 * variances)[seen] / counts.rows[seen] ** 2)))
