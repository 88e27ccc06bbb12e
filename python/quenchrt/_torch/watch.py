"""Notices when what an engine was built from has changed, without reading the weights."""

import ctypes
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, compress, starmap
from operator import attrgetter, getitem, is_
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from numpy.typing import NDArray

# Neither counts as a write, as data_ptr() would.
_address = torch._C._data_address  # type: ignore[attr-defined]
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_version = attrgetter("_version")

_SAMPLE_BYTES = 256

_watches: "WeakSet[WeightWatch]" = WeakSet()


def host_bytes(tensor: torch.Tensor) -> NDArray[Any]:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return copy.view(-1).view(torch.uint8).numpy()


class WeightWatch:
    """A tensor's version misses a write through `.data`, which is how adapters are merged. So its
    storage is also marked copy-on-write, with no other owner: any write then clears the mark, and
    copies nothing. Some reads clear it too, so a digest has the last word. Memory that takes no
    mark, as that of a mapped checkpoint, is sampled instead.

    It holds no tensor, so as to keep no module alive. Only `is_quiet` may run in several threads.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._digests = list(map(_digest, tensors))
        self._addresses: list[int] = []
        self._suspects: set[int] = set()
        self._settle(tensors)
        _watches.add(self)

    def is_quiet(self, tensors: Sequence[torch.Tensor]) -> bool:
        return (
            list(map(_is_marked, tensors)) == self._marks
            and list(map(_address, tensors)) == self._addresses
            and list(map(_version, compress(tensors, self._has_version))) == self._versions
            and list(starmap(ctypes.string_at, self._sampled)) == self._samples
            and not self._suspects
        )

    def changed(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        """The positions of the tensors that hold other values now. If none does, the watch is
        quiet again."""
        changed = {
            i
            for i, tensor in enumerate(tensors)
            if (self._addresses[i] in self._suspects or _stamp(tensor) != self._stamps[i])
            and _digest(tensor) != self._digests[i]
        }
        if not changed:
            self._settle(tensors)
        return changed

    def _settle(self, tensors: Sequence[torch.Tensor]) -> None:
        marked_now = {_address(t) for t in tensors if not _is_marked(t) and _mark(t)}
        for other in _watches:  # It has missed that those marks were cleared.
            other._suspects |= marked_now.intersection(other._addresses)
        self._stamps = stamps = list(map(_stamp, tensors))
        self._marks = [stamp.is_marked for stamp in stamps]
        self._addresses = [stamp.address for stamp in stamps]
        self._has_version = [stamp.version is not None for stamp in stamps]
        self._versions = [stamp.version for stamp in stamps if stamp.version is not None]
        self._sampled = [span for span in map(_span_to_sample, tensors) if span]
        self._samples = list(starmap(ctypes.string_at, self._sampled))
        self._suspects = set()


class ModuleWatch:
    """Notices train(), and a submodule, parameter, buffer or other tensor that is replaced."""

    def __init__(self, root: torch.nn.Module) -> None:
        modules = list(root.modules())
        tables = (table for m in modules for table in (m._modules, m._parameters, m._buffers))
        self._views = [table.values() for table in tables if table]
        attributes = [
            (vars(module), name)
            for module in modules
            for name, value in vars(module).items()
            if name == "training" or isinstance(value, torch.Tensor)
        ]
        self._owners = [owner for owner, _ in attributes]
        self._names = [name for _, name in attributes]
        self._members = list(self._current())

    def is_quiet(self) -> bool:
        try:
            members = list(self._current())
        except KeyError:
            return False
        return len(members) == len(self._members) and all(map(is_, members, self._members))

    def _current(self) -> Iterator[Any]:
        return chain(chain.from_iterable(self._views), map(getitem, self._owners, self._names))


class _Stamp(NamedTuple):
    is_marked: bool
    address: int
    version: int | None
    sample: bytes | None


def _stamp(tensor: torch.Tensor) -> _Stamp:
    version = None if tensor.is_inference() else tensor._version
    span = _span_to_sample(tensor)
    sample = ctypes.string_at(*span) if span else None
    return _Stamp(_is_marked(tensor), _address(tensor), version, sample)


def _span_to_sample(tensor: torch.Tensor) -> tuple[int, int] | None:
    """An address and a size, in the middle: an embedding's first row is often zeros."""
    if _is_marked(tensor) or not tensor.is_cpu or not tensor.is_contiguous():
        return None
    size = min(tensor.nbytes, _SAMPLE_BYTES)
    return _address(tensor) + (tensor.nbytes - size) // 2, size


def _digest(tensor: torch.Tensor) -> tuple[object, ...]:
    return (
        tensor.dtype,
        tensor.device,
        tensor.shape,
        hashlib.sha256(host_bytes(tensor).data).digest(),
    )


def _mark(tensor: torch.Tensor) -> bool:
    with suppress(RuntimeError):  # The memory is not PyTorch's own, but a file's or NumPy's.
        if _marks_are_free(tensor.device):
            tensor.detach()._lazy_clone()
    return bool(_is_marked(tensor))


@cache
def _marks_are_free(device: torch.device) -> bool:
    """Later releases of PyTorch move a GPU tensor that is written while it is marked."""
    tensor = torch.zeros(1, device=device)
    address = _address(tensor)
    tensor._lazy_clone()
    return bool(_address(tensor.add_(1)) == address)
