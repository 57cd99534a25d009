"""The encoder that a config asks for: ours, or a user's own, which is built, tried and fed here."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from deadreckon import imports
from deadreckon.envs.spaces import actor_space, spaces_of
from deadreckon.errors import InputError
from deadreckon.nn.normalisers import STATISTICS, ObservationNormaliser
from deadreckon.nn.observations import Features
from deadreckon.nn.precision import compute_in, convolutional_parts
from deadreckon.runtime.modules import duplicate
from deadreckon.runtime.nested import Nested
from deadreckon.types import Spec

if TYPE_CHECKING:
    from deadreckon.config.training import RLConfig

TRIAL_BATCH = 7  # A size that no layer is likely to have.


class RawInput(nn.Module):
    """Observations [B, stack, ...] as a user's network gets them: a copy, which it may change.

    With `standardise`, it does the job of an environment's normalising wrapper.
    """

    def __init__(self, space: spaces.Space, stack: int, standardise: bool = False) -> None:
        super().__init__()
        self.space = space if stack == 1 else batch_space(space, stack)
        is_box = standardise and isinstance(space, spaces.Box)
        self.statistics = ObservationNormaliser(space.shape or ()) if is_box else None

    def forward(self, observation: Nested) -> Nested:
        copy = _shaped(self.space, observation)
        return self.statistics(copy) if self.statistics else copy

    def update(self, observation: Nested) -> None:
        """Add single observations [B, ...] to the statistics."""
        if self.statistics:
            self.statistics.update(observation)


class OwnEncoder(nn.Module):
    """`encoder(observation_space)`, once it has turned a batch into features [B, width]."""

    def __init__(
        self, name: str, space: spaces.Space, stack: int, standardise: bool = False
    ) -> None:
        super().__init__()
        self.input = RawInput(space, stack, standardise)
        self.module = build_module(name, "encoder", self.input.space)
        with trying(self, f"The encoder {name} cannot take a batch from {self.input.space}"):
            found = self(example(self.input.space))
        fits = torch.is_tensor(found) and found.ndim == 2 and len(found) == TRIAL_BATCH
        if not (fits and found.shape[1] and found.dtype == torch.float32):
            raise InputError(
                f"The encoder {name} must give float32 features of shape [batch, F]. For a batch "
                f"of {TRIAL_BATCH}, it gave {described(found)}."
            )
        self.width = found.shape[1]

    def forward(self, observation: Nested) -> torch.Tensor:
        return self.module(self.input(observation))


def build_encoder(config: "RLConfig", spec: Spec) -> Features | OwnEncoder:
    """A module from observations [B, stack, ...] to features [B, its `width`].

    It follows the settings `encoder`, `frame_stack`, `normalise_observations`, `symbols` and
    `precision`. It never reads a group of observations that is for a critic alone.
    """
    space = actor_space(spaces_of(spec)[0], spec)
    stack, standardise = config.frame_stack, "standardise" in spec
    encoder: Features | OwnEncoder
    if config.encoder:
        encoder = OwnEncoder(config.encoder, space, stack, standardise)
    else:
        normalise = config.normalise_observations or standardise
        encoder = Features(space, stack, normalise, "goals" in spec, config.symbols)
    compute_in(config.precision, *convolutional_parts(encoder))
    return encoder


def build_privileged(config: "RLConfig", spec: Spec) -> Features | None:
    """An encoder of the groups that `build_encoder` leaves out, if there are any."""
    whole: Any = spaces_of(spec)[0]
    if (seen := actor_space(whole, spec)) is whole:
        return None
    rest = spaces.Dict([item for item in whole.items() if item[0] not in seen.keys()])  # type: ignore[attr-defined]  # noqa: SIM118
    encoder = Features(rest, config.frame_stack, config.normalise_observations)
    compute_in(config.precision, *convolutional_parts(encoder))
    return encoder


class Joined(nn.Module):
    """The actor's features, followed by those of the privileged observations."""

    def __init__(self, seen: Features | OwnEncoder, privileged: Features) -> None:
        super().__init__()
        self.seen, self.privileged, self.width = seen, privileged, seen.width + privileged.width

    def forward(self, observation: Nested) -> torch.Tensor:
        return torch.cat([self.seen(observation), self.privileged(observation)], 1)


def statistics_in(module: nn.Module) -> list[Features | RawInput]:
    """The layers whose `update` takes observations. An averaged copy shares the original's."""
    found = {}
    for layer in module.modules():
        if isinstance(layer, Features | RawInput):
            found[tuple(each for each in layer.modules() if isinstance(each, STATISTICS))] = layer
    return [layer for statistics, layer in found.items() if statistics]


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


def _shaped(space: spaces.Space, batch: Nested) -> Nested:
    """A copy of each tensor as [B, *its space's shape]. Doubles become the layers' floats."""
    if isinstance(space, spaces.Dict):
        return {key: _shaped(inner, batch[key]) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_shaped, space, batch))
    batch = batch.reshape((batch.shape[0], *(space.shape or ())))
    return batch.float() if batch.dtype == torch.float64 else batch.clone()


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
