"""A method's name and its checked settings."""

import math
import numbers
import zlib
from dataclasses import Field, dataclass, fields
from types import NoneType
from typing import Any, ClassVar, Literal, get_args, get_origin

import torch

from ivope.errors import InputError
from ivope.numerics.sampling import generator_for


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A method's name and its settings. Numbers are positive, except for shares, which run from 0 to 1.

    A setting that is None is chosen from the data.
    """

    name: ClassVar[str]

    def __post_init__(self) -> None:
        for setting in fields(self):
            if wanted := _fault(getattr(self, setting.name), setting):
                value = getattr(self, setting.name)
                raise InputError(f"{type(self).__name__}'s {setting.name} is {value!r:.80}; give {wanted}")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings by name, as scikit-learn's `clone` asks for them."""
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    def generator(self, seed: int, device: torch.device) -> torch.Generator:
        """Each method draws its own numbers, so that two methods do not share their luck."""
        return generator_for(zlib.crc32(self.name.encode(), seed), device)


def _fault(value: Any, setting: Field[Any]) -> str | None:
    """What a setting should have been, if it is wrong."""
    kinds = get_args(setting.type) or (setting.type,)
    if get_origin(setting.type) is Literal:
        return None if value in kinds else f"one of {', '.join(kinds)}"
    if value is None and NoneType in kinds:
        return None
    whole, share = int in kinds, setting.name.endswith("_share")
    if not (whole or float in kinds):
        return None if isinstance(value, kinds) else f"a {kinds[0].__name__}"
    right_kind = isinstance(value, numbers.Integral if whole else numbers.Real)
    if right_kind and (0 <= value <= 1 if share else 0 < value < math.inf):
        return None
    return "a number from 0 to 1" if share else f"a positive {'whole ' * whole}number"
