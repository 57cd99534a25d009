"""A loader of your own, epoch after epoch, with a place that a checkpoint can hold."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, Self, TypeVar

import torch
from torch.utils.data import DataLoader

from deadreckon.data.generators import DataGenerators
from deadreckon.errors import InexactResumeWarning, InputError
from deadreckon.run.signals import StopsLeftToParent
from deadreckon.runtime import ranks
from deadreckon.runtime.seeds import AnyGenerator, derive_seed, seed_host
from deadreckon.types import StateDict

T = TypeVar("T")


class Cycle(Generic[T]):
    """The batches of a `DataLoader`, or of anything else that can be iterated again, for ever.

    Each epoch's order and augmentations depend only on `seed`, the rank and the epoch: the global
    streams are seeded around the loader, and so are the generators that it holds, those that are
    parts of the run, and its sampler's epoch. Without `seed`, it takes that of the loader's
    generator, or else draws one from torch's global stream. A resume loads the epoch's earlier
    batches again and drops them. `Batches` needs no such wait.
    """

    def __init__(self, loader: Iterable[T], *, seed: int | None = None) -> None:
        if not isinstance(loader, Iterable) or isinstance(loader, Iterator):
            raise InputError(
                f"Cycle needs something to iterate once an epoch, such as a DataLoader, and a "
                f"{type(loader).__name__} cannot start again."
            )
        if seed is None:
            own = (getattr(holder, "generator", None) for holder in _holders(loader))
            seeds = [each.initial_seed() for each in own if isinstance(each, torch.Generator)]
            seed = seeds[0] if seeds else int(torch.randint(2**62, (), device="cpu"))
        self._loader, self._seed = loader, int(seed)
        self._generators = DataGenerators()
        self._epoch, self._taken = 0, 0
        self._stream: Iterator[T] | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch, from 0."""
        return self._epoch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        stream, self._stream = self._stream, None  # After an error, start afresh from this place.
        if stream is None:
            self._find_generators()
        with self._generators.preserved():
            stream = self._start() if stream is None else stream
            try:
                batch = self._draw(stream, self._taken)
            except StopIteration:
                if not self._taken:
                    raise InputError(f"The loader gave no batch in epoch {self._epoch}.") from None
                self._epoch, self._taken = self._epoch + 1, 0
                return next(self)
        self._stream, self._taken = stream, self._taken + 1
        return batch

    def state_dict(self) -> StateDict:
        return {"epoch": self._epoch, "taken": self._taken, "seed": self._seed}

    def load_state_dict(self, state: StateDict) -> None:
        self._epoch, self._taken, self._stream = state["epoch"], state["taken"], None
        self._seed = state.get("seed", self._seed)
        if getattr(self._loader, "persistent_workers", False):
            why = "the loader has persistent workers, whose random streams no checkpoint holds"
            warnings.warn(InexactResumeWarning(why), stacklevel=2)
        elif isinstance(self._loader, DataLoader) and self._loader.num_workers:
            self._generators.warn_unless_forked(self._loader.multiprocessing_context)

    def also_seed(self, generators: Sequence[AnyGenerator]) -> None:
        """`Run.restore` passes the generators among its parts, from which the loader may draw."""
        self._generators.parts = generators
        self._find_generators()

    def _derived(self, *keys: int | str) -> int:
        return derive_seed(self._seed, "cycle", ranks.rank(), self._epoch, *keys)

    def _seed_streams(self, *keys: int) -> None:
        seed_host(self._derived(*keys))
        self._generators.seed(self._seed, "cycle", ranks.rank(), self._epoch, *keys, "data set")

    def _find_generators(self) -> None:
        """All but the `generator` of the loader or its sampler, which is seeded once an epoch."""
        data = getattr(self._loader, "dataset", self._loader)
        holders = (holder for holder in _holders(self._loader) if holder is not data)
        order = [getattr(holder, "generator", None) for holder in holders]
        order = [each for each in order if isinstance(each, torch.Generator)]
        self._generators.find((data, self._loader), but=order)

    def _draw(self, stream: Iterator[T], index: int) -> T:
        self._seed_streams(index)
        return next(stream)

    def _start(self) -> Iterator[T]:
        self._seed_streams()
        for holder in _holders(self._loader):
            if set_epoch := getattr(holder, "set_epoch", None):
                set_epoch(self._epoch)
            if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
                generator.manual_seed(self._derived("generator"))
        with self._workers_ignoring_stops():
            stream = iter(self._loader)
        for index in range(self._taken):
            try:
                self._draw(stream, index)
            except StopIteration:
                raise InputError(
                    f"The loader had given {self._taken} batches of epoch {self._epoch}, and now "
                    f"has only {index}."
                ) from None
        return stream

    @contextlib.contextmanager
    def _workers_ignoring_stops(self) -> Iterator[None]:
        """A scheduler's signal to the whole group must not end the workers before the save."""
        if not isinstance(loader := self._loader, DataLoader) or not loader.num_workers:
            yield
            return
        theirs = loader.worker_init_fn
        loader.worker_init_fn = self._stops = StopsLeftToParent(theirs)
        try:
            yield
        finally:
            loader.worker_init_fn = theirs


def _holders(loader: object) -> list[object]:
    """A loader and its pieces, any of which may have a `generator` or a `set_epoch`."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    holders = [loader, batch_sampler, getattr(batch_sampler, "sampler", None)]
    return holders + [getattr(loader, name, None) for name in ("sampler", "dataset")]
