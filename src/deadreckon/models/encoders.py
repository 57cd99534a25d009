"""A user's own network in the place of ours: building it, trying it, and feeding it."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from deadreckon import imports
from deadreckon.errors import InputError
from deadreckon.models.observations import Features
from deadreckon.runtime.modules import duplicate
from deadreckon.runtime.nested import Nested

TRIAL_BATCH = 7  # A size that no layer is likely to have.


class OwnEncoder(nn.Module):
    """`encoder(observation_space)`, once it has turned a batch into features [B, width]."""

    def __init__(self, name: str, space: spaces.Space, stack: int) -> None:
        super().__init__()
        self._space = stacked(space, stack)
        self.module = build_module(name, "encoder", self._space)
        with trying(self, f"The encoder {name} cannot take a batch from {self._space}"):
            found = self(example(self._space))
        fits = torch.is_tensor(found) and found.ndim == 2 and len(found) == TRIAL_BATCH
        if not (fits and found.shape[1] and found.dtype == torch.float32):
            raise InputError(
                f"The encoder {name} must give float32 features of shape [batch, F]. For a batch "
                f"of {TRIAL_BATCH}, it gave {described(found)}."
            )
        self.width = found.shape[1]

    def forward(self, observation: Nested) -> torch.Tensor:
        return self.module(shaped(self._space, observation))


def build_encoder(
    name: str | None, space: spaces.Space, stack: int, normalise: bool = False
) -> Features | OwnEncoder:
    """A module from observations [B, stack, ...] to features [B, its `width`]."""
    return OwnEncoder(name, space, stack) if name else Features(space, stack, normalise)


def build_module(name: str, setting: str, *arguments: spaces.Space) -> nn.Module:
    factory = imports.resolve(name, setting)
    call = f"{setting}({', '.join(['observation_space', 'action_space'][: len(arguments)])})"
    if isinstance(factory, nn.Module):
        raise InputError(f"Pass a class or a function, so that {call} makes a new module.")
    new: set[int] = set()
    try:
        with register_module_parameter_registration_hook(lambda _, __, p: new.add(id(p))):
            module = factory(*arguments)
    except Exception as error:
        raise InputError(f"Cannot make {name} as {call}: it raised {error!r}.") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{call} must return a torch module, and {name} gave {module!r:.60}.")
    # Weights that it did not make itself are the caller's, and perhaps another policy's too.
    return module if new.issuperset(map(id, module.parameters())) else duplicate(module)


@contextlib.contextmanager
def trying(module: nn.Module, failure: str) -> Iterator[None]:
    """Around a trial of a new module, which gives lazy layers their shapes and changes no other."""
    try:
        with torch.no_grad():
            module.eval()
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{failure}: it raised {error!r}.") from error


def stacked(space: spaces.Space, stack: int) -> spaces.Space:
    return space if stack == 1 else batch_space(space, stack)


def shaped(space: spaces.Space, batch: Nested) -> Nested:
    """Each tensor as [B, *its space's shape]. Doubles become the floats that layers take."""
    if isinstance(space, spaces.Dict):
        return {key: shaped(inner, batch[key]) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(shaped, space, batch))
    batch = batch.reshape((batch.shape[0], *(space.shape or ())))
    return batch.float() if batch.dtype == torch.float64 else batch


def example(space: spaces.Space) -> Nested:
    """A batch of the values nearest to zero."""
    if isinstance(space, spaces.Dict):
        return {key: example(inner) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(example, space))
    value = np.zeros((TRIAL_BATCH, *(space.shape or ())), space.dtype)
    if isinstance(space, spaces.Box):
        return torch.tensor(value.clip(space.low, space.high))
    return torch.tensor(value + getattr(space, "start", 0))


def described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
