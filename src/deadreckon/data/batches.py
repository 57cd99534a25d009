"""An endless stream of batches whose place in the data fits in two integers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from deadreckon.data.generators import DataGenerators
from deadreckon.errors import InputError
from deadreckon.run.signals import StopsLeftToParent
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.devices import pick_device
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import AnyGenerator, derive_seed, generator, seed_host
from deadreckon.types import StateDict

_Place = tuple[int, int]  # The epoch, and how many of its items all ranks have consumed.
_Job = tuple[int, np.ndarray]  # The epoch, and the indices of one batch.


class Batches:
    """Batches for ever, reshuffled every epoch, which resume exactly and shard across ranks.

    Random augmentation inside a data set may use the global streams of Python, NumPy and torch.
    They are seeded for each item from (seed, epoch, index), so a batch does not depend on the
    number of workers, on what they prefetched, or on where a run was killed. Generators that the
    data set holds, or that are parts of the run, are seeded for each batch.

    Args:
        data: A map-style data set, or arrays of one length: alone, or in a tuple or dict.
        batch_size: Items for each rank. A step's global batch is this times the world size.
        drop_last: Skip an epoch's last, short batch. Otherwise every item comes once an epoch,
            and a remainder too small to give each rank an item joins the batch before it.
        workers: Processes that load items ahead. Arrays need none, and use none.
        collate: Makes a batch of a list of items. The default is torch's.
        device: Where to put each batch.
    """

    def __init__(
        self,
        data: Nested,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        workers: int = 0,
        collate: Callable[[list], Nested] = default_collate,
        device: torch.device | str | None = None,
    ) -> None:
        if batch_size < 1 or workers < 0:
            raise InputError("Batches need batch_size >= 1 and workers >= 0.")
        self._source = _Arrays(data) if _is_fields(data) else _Items(data, seed, collate)
        rank, world = ranks.rank(), ranks.world_size()
        self._order = _Order(self._source.count, batch_size, seed, shuffle, drop_last, rank, world)
        self._workers = workers if isinstance(self._source, _Items) else 0
        self._device = None if device is None else pick_device(device)
        self._place: _Place = (0, 0)
        self._stream: Iterator[Nested] | None = None

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._place[0]

    @property
    def per_epoch(self) -> int:
        """Batches in an epoch."""
        whole, rest = divmod(self._order.count, self._order.batch_size * self._order.world)
        return whole + (rest >= self._order.world and not self._order.drop_last)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Nested:
        stream = self._start() if self._stream is None else self._stream
        self._stream = None
        batch = next(stream)  # If this raises, the next call starts afresh from the same place.
        self._stream, self._place = stream, self._order.span(self._place)[2]
        return batch if self._device is None else nested.to_device(batch, self._device)

    def state_dict(self) -> StateDict:
        return {"place": self._place, "items": self._order.count}

    def load_state_dict(self, state: StateDict) -> None:
        if state["items"] != self._order.count:
            raise InputError(f"The data had {state['items']} items, and has {self._order.count}.")
        self.close()
        self._place = state["place"]
        if self._workers and isinstance(self._source, _Items):
            self._source.generators.warn_unless_forked(None)

    def also_seed(self, generators: Sequence[AnyGenerator]) -> None:
        """`Run.restore` passes the generators among its parts, from which the data may draw."""
        if isinstance(self._source, _Items):
            self.close()
            self._source.generators.parts = generators
            self._source.find_generators()

    def close(self) -> None:
        """Stop the workers. Asking for another batch starts them again."""
        self._stream = None

    def _start(self) -> Iterator[Nested]:
        jobs = self._order.jobs(self._place)
        if isinstance(self._source, _Items):
            self._source.find_generators()
        if not self._workers:
            return map(self._source.__getitem__, jobs)
        source: Any = self._source
        self._stops = StopsLeftToParent()
        loader = DataLoader(
            source,
            batch_size=None,
            sampler=jobs,
            collate_fn=_unchanged,
            worker_init_fn=self._stops,
            num_workers=self._workers,
            pin_memory=self._device is not None and self._device.type == "cuda",
            generator=torch.Generator(),  # Or starting the workers would draw from the global one.
        )
        return iter(loader)


@dataclass(frozen=True)
class _Order:
    """Which items come when: a pure function of the place."""

    count: int
    batch_size: int
    seed: int
    shuffle: bool
    drop_last: bool
    rank: int
    world: int

    def __post_init__(self) -> None:
        if self.count == 0:
            raise InputError("The data set is empty.")
        if self.count < self._fewest:
            why = "one batch, which drop_last would drop" if self.drop_last else "one for each rank"
            raise InputError(f"The data set has {self.count} items, fewer than {why}.")

    @property
    def _fewest(self) -> int:
        return self.world * (self.batch_size if self.drop_last else 1)

    def span(self, place: _Place) -> tuple[int, slice, _Place]:
        """The next global batch's epoch and positions, and the place after it."""
        epoch, start = place
        if self.count - start < self._fewest:  # Only after a change of world size.
            epoch, start = epoch + 1, 0
        stop = start + self.batch_size * self.world
        if self.count - stop >= self._fewest:
            return epoch, slice(start, stop), (epoch, stop)
        return epoch, slice(start, stop if self.drop_last else self.count), (epoch + 1, 0)

    def jobs(self, place: _Place) -> Iterator[_Job]:
        order: range | np.ndarray = range(self.count)
        shuffled_for = None
        while True:
            epoch, positions, place = self.span(place)
            if self.shuffle and epoch != shuffled_for:
                order = generator(self.seed, "order", epoch).permutation(self.count)
                shuffled_for = epoch
            yield epoch, np.array(order[positions][self.rank :: self.world])


class _Arrays:
    def __init__(self, arrays: Nested) -> None:
        self._arrays, self.count = arrays, count_items(arrays)

    def __getitem__(self, job: _Job) -> Nested:
        return nested.apply(
            lambda leaf: (
                leaf[job[1]] if torch.is_tensor(leaf) else nested.to_device(leaf[job[1]], "cpu")
            ),
            self._arrays,
        )


class _Items:
    def __init__(self, data: Any, seed: int, collate: Callable[[list], Nested]) -> None:
        indexable = hasattr(data, "__len__") and hasattr(data, "__getitem__")
        if isinstance(data, IterableDataset) or not indexable:
            raise InputError(f"Cannot batch a {type(data).__name__}: it needs len() and indexing.")
        self._data, self._seed, self._collate, self.count = data, seed, collate, len(data)
        self.generators = DataGenerators()

    def find_generators(self) -> None:
        self.generators.find((self._data, self._collate))

    def __getitem__(self, job: _Job) -> Nested:
        epoch, indices = job
        items = []
        with self.generators.preserved():
            self.generators.seed(self._seed, "batch", epoch, indices[0])
            for index in indices.tolist():
                seed_host(derive_seed(self._seed, "item", epoch, index))
                items.append(self._data[index])
            return self._collate(items)


def count_items(data: Nested) -> int:
    """The items in a data set, or the rows of arrays that stand for one."""
    if not _is_fields(data):
        return len(data)
    leaves = nested.leaves(data)
    if not all(isinstance(leaf, np.ndarray | torch.Tensor) and leaf.ndim for leaf in leaves):
        raise InputError(
            "A tuple or dict of data holds fields, and each must be an array or a tensor. "
            "Convert them with np.array, or pass a list of items."
        )
    if len(lengths := {len(leaf) for leaf in leaves}) > 1:
        raise InputError(f"The arrays have different lengths: {sorted(lengths)}.")
    return max(lengths, default=0)


def _is_fields(data: object) -> bool:
    """Lists are left out: a list is a data set of its items."""
    record = is_dataclass(data) and not hasattr(data, "__getitem__")
    return record or isinstance(data, tuple | Mapping | np.ndarray | torch.Tensor)


def _unchanged(batch: Nested) -> Nested:
    return batch
