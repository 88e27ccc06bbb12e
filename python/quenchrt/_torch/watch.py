"""Notices when what an engine was built from has changed, mostly without reading the weights."""

import ctypes
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter, getitem, is_
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from numpy.typing import NDArray

from .._native import Snapshot
from .arguments import picker
from .problems import log

# Neither counts as a write, as data_ptr() would.
_address = torch._C._data_address  # type: ignore[attr-defined]
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]

_QUICK_TO_COMPARE = 1 << 20

_watches: "WeakSet[WeightWatch]" = WeakSet()


def host_bytes(tensor: torch.Tensor) -> NDArray[Any]:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return copy.view(-1).view(torch.uint8).numpy()


class WeightWatch:
    """A tensor's version misses a write through `.data`, which is how adapters are merged. So its
    storage is also marked copy-on-write, with no other owner: any write then clears the mark, and
    copies nothing. Some reads clear it too, so a digest has the last word. Host memory that others
    can write to, as NumPy's, takes no mark, and is compared instead.

    Asking PyTorch for all that takes a microsecond a tensor. So on a call, most of it is found
    unchanged by comparing the bytes of PyTorch's own records.

    It holds no tensor, so as to keep no module alive. Only `is_quiet` may run in several threads.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        _move_out_of_files(tensors)
        self._digests = list(map(_digest, tensors))
        self._addresses: list[int] = []
        self._suspects: set[int] = set()
        self._has_warned = False
        self._settle(tensors)
        _watches.add(self)

    def is_quiet(self, tensors: Sequence[torch.Tensor]) -> bool:
        snapshot, signs = self._state
        if not snapshot.matches(tensors):
            return False
        for read, pick, readings in signs:
            if list(map(read, pick(tensors))) != readings:
                return False
        return not self._suspects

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
        self._addresses = list(map(_address, tensors))
        signs = []
        for read, _ in _SIGNS:
            positions = [
                i
                for i, tensor in enumerate(tensors)
                if read in stamps[i] and not (read in _IN_SNAPSHOT and _is_self_contained(tensor))
            ]
            if positions:
                signs.append((read, picker(positions), [stamps[i][read] for i in positions]))
        self._state = _snapshot(tensors), signs
        self._suspects = set()
        self._has_warned = self._has_warned or _warn_of([t for t in tensors if not _is_marked(t)])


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


def _content(tensor: torch.Tensor) -> bytes:
    """The host memory from its first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = _address(tensor) + tensor.storage_offset() * tensor.itemsize
    return bytes((ctypes.c_char * ((last + 1) * tensor.itemsize)).from_address(start))


def _sharers(tensor: torch.Tensor) -> int:
    """How many other tensors have its storage. The object that we ask is an owner too."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2


def _is_exposed(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() > 0 and not _is_marked(tensor)


_Reader = Callable[[torch.Tensor], object]

# What a change shows in, and for which tensors that is worth reading on every call.
_SIGNS: list[tuple[_Reader, Callable[[torch.Tensor], bool]]] = [
    (_is_marked, lambda _: True),
    (_address, lambda _: True),
    # These three show that `.data` was set to another view of the same storage.
    (torch.Tensor.numel, lambda _: True),
    (torch.Tensor.stride, lambda t: t.ndim > 1 or t.nbytes != t.untyped_storage().nbytes()),
    (torch.Tensor.storage_offset, lambda t: t.nbytes != t.untyped_storage().nbytes()),
    (attrgetter("_version"), lambda t: not t.is_inference()),
    (_sharers, _is_exposed),  # Once a NumPy view is gone, a mark will do.
    (_content, _is_exposed),
]


_IN_SNAPSHOT = {read for read, _ in _SIGNS[:6]}


def _is_self_contained(tensor: torch.Tensor) -> bool:
    """Whether its TensorImpl holds its sizes and strides itself."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.ndim <= 5


def _snapshot(tensors: Sequence[torch.Tensor]) -> Snapshot:
    """Of each tensor's Python object and TensorImpl, and the storage and version that it owns."""
    blocks: list[int] = []
    for tensor in tensors:
        version = _words(tensor)[_version_word()]  # An inference tensor has none.
        blocks += tensor._cdata, tensor.untyped_storage()._cdata, version
    return Snapshot(tensors, torch._C.TensorBase.__basicsize__, [b for b in blocks if b])


def _words(tensor: torch.Tensor) -> list[int]:
    """The first few of its TensorImpl, after the reference counts."""
    return list((ctypes.c_size_t * 6).from_address(tensor._cdata + 16))


@cache
def _version_word() -> int:
    """Which of them points to the version, which `detach` shares and `data` does not."""
    with torch.inference_mode(False):
        tensor = torch.empty(1, device="cpu")
        views = tensor, tensor.detach(), tensor.data
    columns = zip(*map(_words, views), strict=True)
    (word,) = (i for i, (own, same, other) in enumerate(columns) if 0 != own == same != other != 0)
    return word


def _stamp(tensor: torch.Tensor) -> dict[_Reader, object]:
    return {read: read(tensor) for read, applies in _SIGNS if applies(tensor)}


def _digest(tensor: torch.Tensor) -> tuple[object, ...]:
    return (
        tensor.dtype,
        tensor.device,
        tensor.shape,
        hashlib.sha256(host_bytes(tensor).data).digest(),
    )


def _mark(tensor: torch.Tensor) -> bool:
    # numpy() fixes a storage's size, and the array keeps a tensor of its own.
    if tensor.is_cpu and not tensor.untyped_storage().resizable() and _sharers(tensor):
        return False
    with suppress(RuntimeError):  # The memory is not PyTorch's own.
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


def _move_out_of_files(tensors: Sequence[torch.Tensor]) -> None:
    """A mapped checkpoint takes no mark, and is too large to compare on every call. Where it is
    mapped privately, no write reaches the file, so a copy can take its place."""
    foreign = [t for t in tensors if _is_exposed(t) and not t.untyped_storage().resizable()]
    if not foreign:
        return
    mappings = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
    files = [
        range(*(int(end, 16) for end in span.split(b"-")))
        for span, access, _, _, inode, *_ in mappings
        if access.endswith(b"p") and inode != b"0"
    ]
    copies = {}  # Tied weights stay tied.
    for tensor in foreign:
        storage = tensor.untyped_storage()
        place = _address(tensor), storage.nbytes()
        if any(place[0] in span for span in files):
            if place not in copies:
                copies[place] = storage.clone()
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.detach().new_empty(0).set_(copies[place], *layout)


def _warn_of(unmarked: Sequence[torch.Tensor]) -> bool:
    """Gives whether there was cause to."""
    if (compared := sum(t.nbytes for t in unmarked if t.is_cpu)) > _QUICK_TO_COMPARE:
        log.warning(
            "Quench compares %d MB of weights on every call, as NumPy or another process may write "
            "to them. To spare that, set `weight.data = weight.data.clone()` for each",
            compared >> 20,
        )
    if is_blind := any(t.numel() and not t.is_cpu for t in unmarked):
        log.warning(
            "Quench cannot see writes through `.data` to this module's weights on the GPU. "
            "Write to the weights themselves, under torch.no_grad(), or compile again afterwards"
        )
    return is_blind or compared > _QUICK_TO_COMPARE
