"""Layers that know which input each of their parts reads, so that fine-tuning can change inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import nn

WORDS = "(words)"
"""The name of an instruction's vector, which grows at its end as new words are met."""


class PerInput(nn.ModuleList):
    """A module for each of `names`."""

    def __init__(self, names: Sequence[str], modules: Iterable[nn.Module] = ()) -> None:
        super().__init__(modules)
        self.names = [*names]


class JoinedLinear(nn.Linear):
    """A linear layer over vectors that are joined end to end, and have these `widths` by name."""

    def __init__(self, widths: Mapping[str, int], outputs: int, bias: bool = True) -> None:
        super().__init__(sum(widths.values()), outputs, bias)
        self.widths = dict(widths)

    def columns(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.widths, self.weight.split([*self.widths.values()], 1), strict=True))


@torch.no_grad()
def transfer(old: nn.Module, new: nn.Module, former: Mapping[str, str]) -> list[str]:
    """Copy into `new` every weight of `old` that fits. Returns the layers that start afresh.

    `former` has the name that an input had in `old`, where that differs.
    """
    return [*dict.fromkeys(name.strip(".") for name in _transfer(old, new, former, ""))]


def _transfer(
    old: nn.Module | None, new: nn.Module, former: Mapping[str, str], path: str
) -> Iterator[str]:
    if old is None:
        yield from [path] * any(True for _ in new.parameters())
        return
    theirs = {**old._parameters, **old._buffers}
    for name, weight in {**new._parameters, **new._buffers}.items():
        if weight is None or name in new._non_persistent_buffers_set:
            continue
        if name == "weight" and isinstance(old, JoinedLinear) and isinstance(new, JoinedLinear):
            yield from [path] * (not _copy_columns(old, new, former))
        elif (earlier := theirs.get(name)) is not None and earlier.shape == weight.shape:
            weight.copy_(earlier)
        else:
            yield path
    if isinstance(old, PerInput) and isinstance(new, PerInput):
        by_name = dict(zip(old.names, old, strict=True))
        for name, child in zip(new.names, new, strict=True):
            yield from _transfer(
                by_name.get(former.get(name, name)), child, former, f"{path}.{name}"
            )
    else:
        for name, child in new.named_children():
            yield from _transfer(old._modules.get(name), child, former, f"{path}.{name}")


def _copy_columns(old: JoinedLinear, new: JoinedLinear, former: Mapping[str, str]) -> bool:
    """Whether any fitted. A new input beside those starts with no effect."""
    theirs, unfilled = old.columns(), []
    for name, ours in new.columns().items():
        earlier = theirs.get(former.get(name, name))
        if earlier is None or len(earlier) != len(ours):
            unfilled.append(ours)
        elif name == WORDS or earlier.shape == ours.shape:
            ours[:, : earlier.shape[1]] = earlier
        else:
            unfilled.append(ours)
    if len(unfilled) == len(new.widths):
        return False
    for columns in unfilled:
        columns.zero_()
    return True
