"""`column:NAME`: a policy whose answers for the logged rows are already in the table."""

from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.tables.names import listed, plain, spelled
from ivope.ope.data.observations import Layout
from ivope.ope.data.policies import Declared
from ivope.ope.data.transitions import Transitions

PREFIX = "column:"


class ColumnPolicy(Declared):
    """Its actions are in the kept column NAME, or its probabilities in NAME_LABEL for each action."""

    logged_only = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._labels: dict[str, Any] = {}  # the action that each of its columns is for

    def check(self, data: Transitions) -> None:
        import pandas as pd

        kept = [] if data.kept is None else data.kept.schema.names
        columns = [name for name in kept if name == self.name] or [n for n in kept if plain(n) == plain(self.name)]
        stem = len(self.name) + 1
        columns = columns or [name for name in kept if name[:stem].casefold() in _stems(self.name)]
        if not columns or data.kept is None:
            raise InputError(
                f"{PREFIX}{self.name} needs the column {self.name!r}, or {self.name}_LABEL for each action, among "
                f"those named in {spelled('keep')}; the log keeps {listed(kept)}"
            )
        for name, values in data.kept.schema.restore(data.kept.values, _with_gaps(data, columns)).items():
            raise InputError(
                f"{name!r} is empty at row {pd.isna(values).argmax()}; a policy needs an answer on each row"
            )
        self._labels = dict(zip(columns, _labels([name[stem:] for name in columns], data), strict=True))

    def view(self, layout: Layout, flat: np.ndarray) -> Any:
        return layout.frame(flat, list(self._labels)).rename(columns=self._labels)

    def __call__(self, answers: Any) -> Any:
        if not hasattr(answers, "columns"):
            raise InputError(f"{PREFIX}{self.name} can only be asked about the rows of a log that keeps it")
        return answers if answers.shape[1] > 1 else answers.iloc[:, 0]


def _stems(name: str) -> list[str]:
    return [f"{name}{mark}".casefold() for mark in "_. "]


def _with_gaps(data: Transitions, names: list[str]) -> list[str]:
    assert data.kept is not None
    return [column.name for column in data.kept.schema.columns if column.gaps and column.name in names]


def _labels(suffixes: list[str], data: Transitions) -> list[Any]:
    """The action that each suffix names. A header may differ from a label in letter case and spacing."""
    labels = data.action_labels or []
    if len(suffixes) == 1 or not labels:
        return suffixes
    exact, loose = {str(label): label for label in labels}, {plain(str(label)): label for label in labels}
    found = [exact.get(suffix, loose.get(plain(suffix))) for suffix in suffixes]
    if all(label is None for label in found) and suffixes == [str(place) for place in range(len(labels))]:
        return labels  # a column of lists
    if all(label is None for label in found):
        raise InputError(f"the columns that end in {listed(suffixes)} name none of the actions, {labels!r:.200}")
    return [
        label if label is not None else int(suffix) if suffix.isdigit() else suffix
        for suffix, label in zip(suffixes, found, strict=True)
    ]
