"""Objects that hold a gain, and a model that scales by what it reads, for the tests of guards."""

import dataclasses
import types

from same_as_ddp import Lambda, batch
from torch import nn

X = batch(0, (3, 4))


class Helper:
    gain = 1.0

    def __call__(self):
        return self.gain

    @property
    def doubled(self):
        return 2 * self.gain


class Refusing(dict):
    def update(self, *_):
        raise TypeError

    clear = __setitem__ = __delitem__ = update


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def space():
    return types.SimpleNamespace(gain=1.0)


def scaling(read):
    return Lambda(lambda m, x: m.layer(x) * read(), layer=nn.Linear(4, 4))
