"""The one place where what any reader found is completed into `Transitions`."""

from dataclasses import replace
from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.logs import boundaries
from ivope.io.logs.ends import split_done
from ivope.io.logs.names import extra_columns
from ivope.io.logs.options import Options
from ivope.io.logs.steps import Steps
from ivope.io.spaces import checked_bounds
from ivope.io.tables.names import listed, spelled
from ivope.ope.data.actions import distinct
from ivope.ope.data.neighbours import borrowed_next
from ivope.ope.data.observations import Layout, parts, take
from ivope.ope.data.transitions import ROW_FIELDS, Transitions

_MOST_DONOR_NUMBERS = 10**7
_MOST_DONORS = 100_000
_FEW_ACTIONS = 10


def finish(steps: Steps, options: Options) -> Transitions:
    """Works out the end flags, next observations and start states that a format leaves implicit."""
    if not steps.own:
        steps.check()
    _check_options_were_used(steps, options)
    if options.initial_obs is not None:
        steps.initial_obs = options.initial_obs
    _settle_actions(steps, options)
    if options.one_step:
        _make_one_step(steps)
    else:
        _settle_episodes(steps, options)
    names = (*ROW_FIELDS, "initial_obs", "schema", "discrete", "n_actions", "action_labels", "notes")
    data = Transitions(**{name: getattr(steps, name) for name in names}, checked=steps.checked or not steps.own)
    data.n_actions_declared &= not steps.more_actions
    if options.time_limit and data.runs.lengths.max() == options.time_limit:
        data.time_limit = int(options.time_limit)
    elif options.time_limit:
        data.notes += (f"No episode reaches {spelled('time_limit')}, {options.time_limit:,} steps.",)
    data.notes += tuple(note for note in _hints(data, steps) if note not in data.notes)
    return data


def repaired(data: Transitions) -> Transitions:
    """A caller's own log as it is, unless it holds rows that are no steps."""
    if data.checked:
        return data
    steps = Steps.of(data)
    boundaries.check(steps, Options())
    return data if len(steps.reward) == len(data) else finish(replace(steps, checked=True), Options())


def _check_options_were_used(steps: Steps, options: Options) -> None:
    if steps.own:
        _pick_own_extras(steps, options)
    for option in options.extras.keys() - steps.used:
        raise InputError(f"{spelled(option)} names a column or an info entry, but this kind of log has none")
    for option in ("actions", "categorical", "decimal", "encoding"):
        if getattr(options, option) is not getattr(Options, option) and option not in steps.used:
            steps.notes.append(f"{spelled(option)} does not apply to this kind of log, and was not used.")


def _pick_own_extras(steps: Steps, options: Options) -> None:
    """ivope's own logs hold their extras already, and naming outcomes picks among them."""
    kept = [] if steps.kept is None else steps.kept.schema.names
    for option, held in (("outcomes", list(steps.outcomes)), ("keep", kept)):
        for name in getattr(options, option):
            if not (name in held or (option == "keep" and extra_columns(option, name, held))):
                raise InputError(f"{spelled(option)} names {name!r}, but the log holds {listed(held)} of that kind")
    steps.outcomes = {name: steps.outcomes[name] for name in options.outcomes or steps.outcomes}
    present = [option for option in ("segment", "propensity", "allowed") if getattr(steps, option) is not None]
    steps.used |= {"outcomes", "keep", *present}


def _settle_actions(steps: Steps, options: Options) -> None:
    if options.rescale is not None:
        _rescale(steps, *checked_bounds(spelled("rescale"), options.rescale))
    if options.discrete is not None and not options.discrete:
        steps.n_actions = steps.action_labels = None
    if options.discrete is not None or options.n_actions is not None:
        steps.discrete = options.discrete
    if options.n_actions is not None:
        steps.n_actions, steps.more_actions = options.n_actions, False
    if options.action_labels is not None:
        steps.action_labels, steps.n_actions, steps.more_actions = list(options.action_labels), options.n_actions, False
    action, undeclared = steps.action, steps.n_actions is steps.action_labels is steps.allowed is None
    numbers = options.one_step and undeclared and action.ndim == 1 and action.dtype.kind in "iuf"
    if numbers and steps.discrete in (None, True) and action.min() >= 0 and not (action % 1).any():
        steps.action_labels, steps.more_actions = distinct(action)[0], True  # ids, such as those of items


def _rescale(steps: Steps, low: np.ndarray, high: np.ndarray) -> None:
    action, half = steps.action.reshape(len(steps.action), -1), (high - low) / 2
    if steps.discrete or action.dtype == object or half.size not in (1, action.shape[1]):
        raise InputError(f"{spelled('rescale')} needs continuous actions, and one pair of bounds or one for each")
    steps.action, steps.discrete = (low + high) / 2 + action * half, False
    if steps.propensity is not None:
        steps.propensity = steps.propensity / np.broadcast_to(half, action.shape[1]).prod()


def _hints(data: Transitions, steps: Steps) -> list[str]:
    """Notes on readings that may not be what was meant."""
    hints = []
    if steps.discrete is None and data.n_actions and not data.n_actions_declared and steps.action.dtype.kind in "iuf":
        taken = int(np.count_nonzero(np.bincount(data.action)))
        if steps.action.size > len(steps.action) or taken > _FEW_ACTIONS or steps.action.max() >= 2 * taken + 2:
            hints.append(
                f"The actions are whole numbers, and were read as {taken:,} unordered choices. If they are amounts, "
                "pass discrete=False (--continuous)."
            )
    if "is_success" in data.outcomes and np.bincount(data.episode_index, data.outcomes["is_success"]).max() > 1:
        hints.append("is_success is set on several rows of an episode, so its sum counts steps and is no success rate.")
    return hints


def _make_one_step(steps: Steps) -> None:
    if steps.final_obs is not None:
        steps.keep(~steps.final_obs)
    steps.next_obs, steps.terminated, steps.checked = steps.obs, np.ones(len(steps.reward), bool), True
    steps.truncated = steps.episode = steps.borrowed = None


def _settle_episodes(steps: Steps, options: Options) -> None:
    if steps.next_obs is None or steps.terminated is None or options.time_limit:
        steps.group_episodes()
    boundaries.check(steps, options)
    _settle_ends(steps, options)
    if len(steps.mid_episode) and steps.initial_obs is None:
        _settle_starts(steps)
    if steps.next_obs is None:
        _derive_next_obs(steps)
    if steps.no_next is not None and (lost := steps.no_next & ~steps.terminated).any():
        _borrow_next_obs(steps, lost)


def _settle_ends(steps: Steps, options: Options) -> None:
    """Leaves `terminated` and `truncated` as the only flags."""
    if options.explains_ends and steps.truncated is None and steps.done is None:
        steps.done, steps.terminated = steps.terminated, None
    if steps.terminated is None and steps.truncated is None:
        last = steps.last_rows()
        last[:-1] |= steps.any_of("final_obs")[1:]
        steps.terminated, notes = split_done(steps.done, last, steps.mid_episode, options)
        steps.notes += notes
    elif options.done_means:
        steps.notes.append(f"The log says why its episodes ended, so {spelled('done_means')} was not used.")
    done, cut, truncated = steps.any_of("done"), steps.any_of("cut"), steps.any_of("truncated")
    if steps.terminated is None:
        steps.terminated = done & ~truncated
    steps.truncated = truncated | ((done | np.r_[cut[:-1], False]) & ~steps.terminated)
    steps.done = steps.cut = None


def _settle_starts(steps: Steps) -> None:
    first = np.roll(steps.last_rows(), 1)
    first[steps.mid_episode] = False
    if not first.any():
        raise InputError(f"no episode starts within the log; give the start states with {spelled('initial_obs')}")
    steps.initial_obs = take(steps.obs, first)


def _derive_next_obs(steps: Steps) -> None:
    """A row leads to the next one of its episode. An episode's last row is given its own obs, for now."""
    if steps.initial_obs is not None and not len(steps.mid_episode):
        steps.notes.append("With no next observations in the log, its rows were taken to be in time order.")
    last = steps.last_rows()
    steps.next_obs, steps.no_next = take(steps.obs, np.arange(len(last)) + ~last), last
    if steps.final_obs is not None:
        steps.truncated[:-1] |= steps.final_obs[1:] & ~last[:-1]
        steps.keep(~steps.final_obs)


def _borrow_next_obs(steps: Steps, lost: np.ndarray) -> None:
    """A record's last row still shows a reward, and that the episode went on. Dropping it would overstate the ends."""
    donors = np.flatnonzero(~(steps.no_next | steps.terminated))
    if not len(donors):
        if lost.sum() > 1 or lost.all():
            raise InputError(
                "no row has a next observation or a row after it in its episode; name them with "
                f"{spelled('next_obs')}, or pass one_step=True (--one-step) if each row is a whole episode"
            )
        steps.keep(~lost)
        steps.notes.append("The one unfinished row has no next observation, and was left out.")
        return
    layout, rows = replace(Layout.of(steps.obs), schema=steps.schema), np.flatnonzero(lost)
    most = min(_MOST_DONORS, max(1000, _MOST_DONOR_NUMBERS // layout.size))
    donors = donors if len(donors) <= most else np.sort(np.random.default_rng(0).choice(donors, most, replace=False))
    action = _comparable(steps.action[np.r_[rows, donors]], steps.discrete)
    before, after = (layout.flatten(take(obs, donors)) for obs in (steps.obs, steps.next_obs))
    mine, theirs = action[: len(rows)], action[len(rows) :]
    flat = borrowed_next(layout.flatten(take(steps.obs, rows)), mine, (before, theirs, after), layout.levels)
    for key, part in parts(layout.restore(flat)).items():
        parts(steps.next_obs)[key][rows] = part
    steps.truncated, steps.borrowed = steps.truncated | lost, lost
    steps.notes.append(
        f"Rows that end a truncated or unfinished episode and have no next observation: {len(rows):,}. "
        "Each was given that of a like row."
    )


def _comparable(action: Any, discrete: bool | None) -> np.ndarray:
    """Codes [n] for discrete actions, and amounts [n, k] for continuous ones."""
    if action.dtype != object and (discrete is False or (action % 1).any() if action.dtype != bool else False):
        return action.reshape(len(action), -1)
    return distinct(action.reshape(len(action), -1) if action.size > len(action) else action.ravel())[1]
