"""The tree in tensors, grown by Triton kernels. Growing it never waits for the device."""

import functools
import os

import numpy as np
import torch
from numpy.lib import recfunctions
from torch import Tensor

from deadreckon.errors import InputError, require
from deadreckon.runtime import nested
from deadreckon.search.base import Root, StepFunction
from deadreckon.search.simulation import Store, raise_for, wrong_shape
from deadreckon.search.tree import EDGE, NODE, OK, Rule, Tree

_FIELD_OF_NODE = {name: index for index, name in enumerate(NODE.names or ())}
_FIELD_OF_EDGE = {name: index for index, name in enumerate(EDGE.names or ())}

# As an operator, a launch is seen by whatever watches torch, and is skipped on the meta device.
_OPERATOR = "deadreckon::tree_kernel"
torch.library.define(
    _OPERATOR, "(str name, Tensor(a!)[] written, Tensor[] read, int[] sizes) -> ()"
)
torch.library.register_fake(_OPERATOR, lambda name, written, read, sizes: None)


@torch.library.impl(_OPERATOR, ("cpu", "cuda"))
def _run_kernel(name: str, written: list[Tensor], read: list[Tensor], sizes: list[int]) -> None:
    require("triton", "gpu")
    from deadreckon.search import triton_kernels

    kernel = getattr(triton_kernels, name)[len(written[0]),]
    with torch.cuda.device_of(written[0]):
        # Fused multiply-adds would round otherwise than the host's tree does.
        kernel(*written, *read, *sizes, num_warps=1, enable_fp_fusion=False)


class DeviceTree:
    """B trees of N nodes with A edges each."""

    def __init__(self, batch: int, simulations: int, width: int, rule: Rule) -> None:
        self._rule, self._size, self._width = rule, simulations + 1, width
        self._lanes = max(2, 1 << (width - 1).bit_length())
        self._nodes = rule.weight.new_zeros(batch, self._size, len(_FIELD_OF_NODE))
        self._edges = rule.weight.new_zeros(batch, self._size, len(_FIELD_OF_EDGE), width)
        self.status = rule.weight.new_zeros(batch, dtype=torch.int32)
        """For each root, the first thing that was wrong with the model's output, or OK."""

    def root(self, field: str) -> Tensor:
        """A view [B] of one field of NODE."""
        return self._nodes[:, 0, _FIELD_OF_NODE[field]]

    def root_edges(self, field: str) -> Tensor:
        """A view [B, A] of one field of EDGE."""
        return self._edges[:, 0, _FIELD_OF_EDGE[field]]

    def plant(self, root: Root, legal: Tensor) -> None:
        logits = self._checked("Root.prior_logits", root.prior_logits, legal.shape)
        value = self._checked("Root.value", root.value, legal.shape[:1])
        read = [logits, self._mask("legal", legal), value]
        self._launch("plant", [self._nodes, self._edges, self.status], read)

    @torch.no_grad()
    def grow(self, root: Root, step: StepFunction) -> None:
        """Run every simulation, each with one call of `step` for the whole batch."""
        batch, rule, device = len(self.status), self._rule, self.status.device
        if not all(map(torch.is_tensor, nested.leaves((root.state, root.actions)))):
            raise InputError("A search on the device needs Root.state and .actions in tensors.")
        states = Store("state", root.state, self._size, batch)
        sampled = (
            None if root.actions is None else Store("actions", root.actions, self._size, batch)
        )
        everyone, shape = torch.arange(batch, device=device), (batch, self._width)
        all_legal = torch.ones(shape, dtype=torch.uint8, device=device)
        constant = functools.cache(lambda number: self._nodes.new_full((batch,), number))

        def column(name: str, field: object) -> Tensor:
            if isinstance(field, int | float | np.number):
                return constant(float(field))
            if isinstance(field, Tensor) and not field.ndim:
                field = field.expand(batch)
            return self._checked(f"Step.{name}", field, (batch,))

        def advance(done: int, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
            parents, actions = torch.empty_like(everyone), torch.empty_like(everyone)
            written = [self._nodes, self._edges, self.status, parents, actions]
            self._launch("advance", written, [*outputs, *rule[1:]], (done,), (rule.kind,))
            return parents, actions

        parents, action = advance(0, [constant(0.0)] * 5 + [all_legal])  # Nothing is read yet.
        for new in range(1, self._size):
            if sampled:
                action = sampled.take(parents)[everyone, action]
            result = step(states.take(parents), action)
            states.put(new, result.state)
            if sampled:
                sampled.put(new, result.actions)
            outputs = [
                column("reward", result.reward),
                column("discount", result.discount),
                column("value", result.value),
                column("chance", 0.0 if result.chance is None else result.chance),
                self._checked("Step.prior_logits", result.prior_logits, shape),
                all_legal if result.legal is None else self._mask("Step.legal", result.legal),
            ]
            parents, action = advance(new, outputs)

    def finish_gumbel(self) -> tuple[Tensor, Tensor]:
        """Halving's survivor [B], and the improved policy [B, A]."""
        policy = self._nodes.new_empty(len(self.status), self._width)
        action = torch.empty_like(self.status, dtype=torch.int64)
        rule = self._rule
        read = [self._nodes, self._edges, rule.weight, rule.noise, rule.least_spread]
        self._launch("finish_gumbel", [policy, action], read)
        return action, policy

    def on_host(self) -> Tree:
        """Wait for the search, and raise if the model's output was wrong anywhere in it."""
        codes = self.status.numpy(force=True)
        if len(wrong := np.flatnonzero(codes != OK)):
            raise_for(codes[wrong[0]], f"a state in the tree of root {wrong[0]}")
        # The fields of a record come last.
        nodes, edges = nested.to_numpy((self._nodes, self._edges.transpose(2, 3)))
        pack = recfunctions.unstructured_to_structured
        return Tree(pack(nodes, NODE), pack(edges, EDGE), Rule(*nested.to_numpy(self._rule)))

    def _launch(
        self,
        name: str,
        written: list[Tensor],
        read: list[Tensor],
        first: tuple[int, ...] = (),
        options: tuple[int, ...] = (),
    ) -> None:
        sizes = [*first, self._size, self._width, *options, self._lanes]
        torch.ops.deadreckon.tree_kernel(name, written, read, sizes)

    def _mask(self, name: str, legal: object) -> Tensor:
        shape = len(self.status), self._width
        return self._checked(name, legal, shape, torch.bool).view(torch.uint8)

    def _checked(
        self, name: str, value: object, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """`value` in the one layout that the kernels read."""
        tensor = torch.as_tensor(value, dtype=dtype, device=self.status.device)
        if tensor.shape != shape:
            raise wrong_shape(name, tensor.shape, shape)
        return tensor.contiguous()


def device_of(root: Root) -> torch.device:
    """Where the root is, if the kernels can run there."""
    logits = root.prior_logits
    if isinstance(logits, Tensor):
        interpreted = logits.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
        if logits.is_cuda or logits.is_meta or interpreted:
            return logits.device
    raise InputError("A search on the device needs Root.prior_logits as a CUDA tensor.")
