"""A fitted scikit-learn model or pipeline as a policy, or any model with the same methods."""

from typing import Any

import numpy as np

from ivope.errors import InputError
from ivope.io.tables.names import listed, spelled
from ivope.ope.data.actions import Labels
from ivope.ope.data.observations import Layout, parts
from ivope.ope.data.policies import Declared
from ivope.ope.data.transitions import Transitions


def is_sklearn_model(source: Any) -> bool:
    return not isinstance(source, type) and all(hasattr(source, method) for method in ("get_params", "fit", "predict"))


class SklearnPolicy(Declared):
    """Takes the action that `predict` gives or, if stochastic, each class with its `predict_proba`."""

    def __init__(self, model: Any, stochastic: bool) -> None:
        if stochastic and not hasattr(model, "predict_proba"):
            raise InputError(f"stochastic needs predict_proba, which this {type(model).__name__} lacks")
        self.model, self.stochastic, self.__name__ = model, stochastic, type(model).__name__
        names = [str(name) for name in getattr(model, "feature_names_in_", ())]
        # LightGBM makes up names when it is fitted on an array.
        unnamed = all(name == f"Column_{place}" for place, name in enumerate(names))
        self._names = None if unnamed else names
        self._labels: list[Any] = []

    def check(self, data: Transitions) -> None:
        self._labels = data.action_labels or []
        if self._names is None or data.schema is None:
            return
        kept = [] if data.kept is None else data.kept.schema.names
        if absent := [name for name in self._names if name not in data.schema.names + kept]:
            raise InputError(
                f"the {self.__name__} was fitted on {listed(absent)}, which the log's observations lack; name them in "
                f"{spelled('obs')} or {spelled('keep')}"
            )
        self.logged_only = not set(self._names) <= set(data.schema.names)

    def view(self, layout: Layout, flat: np.ndarray) -> Any:
        """A frame if it was fitted on one, and else an array."""
        if self._names and layout.schema:
            return layout.frame(flat, self._names)
        return layout.frame(flat).to_numpy() if layout.hands_frames else layout.restore(flat)

    def __call__(self, obs: Any, allowed: np.ndarray | None = None) -> Any:
        import pandas as pd

        if not hasattr(obs, "columns"):
            obs = np.concatenate([part.reshape(len(part), -1) for part in map(np.asarray, parts(obs).values())], axis=1)
            obs = pd.DataFrame(obs, columns=self._names) if self._names else obs
        if not (self.stochastic or (allowed is not None and hasattr(self.model, "predict_proba"))):
            return self.model.predict(obs)
        chances, classes = self.model.predict_proba(obs), self.model.classes_.tolist()
        if self.stochastic or allowed is None:
            named = isinstance(classes[0], str) or not self._labels or Labels(tuple(self._labels), 0).has_numbers
            return pd.DataFrame(chances, columns=classes if named else [self._labels[place] for place in classes])
        places = Labels(tuple(self._labels), 0).places(classes)
        places = np.array(classes) if (places < 0).all() and not isinstance(classes[0], str) else places
        return self.model.classes_[np.where(allowed[:, places] & (places >= 0), chances, -1).argmax(axis=1)]
