"""A function of tensors that runs on engines: one for each kind of call that it has met."""

import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.meta_utils import disable_inference_mode_for_fake_prop

from .._engine import Engine
from .arguments import Call, Layout, describe, flatten
from .capture import Axes, capture
from .problems import Unsupported, log
from .translation import autocast_state
from .variant import Launch, Variant
from .watch import ModuleWatch

_MOST_VARIANTS = 16
_MOST_ROUTES = 4096
_PLAIN_TYPES = {torch.Tensor}

_TOO_MANY = f"it would need more than {_MOST_VARIANTS} engines. Pass what varies as a tensor"
_SHARED_MEMORY = "it changes a tensor that shares memory with another"

Route = tuple[Variant | None, list[int]]
"""What runs a call, where None is PyTorch, and the positions of its inputs among the leaves."""

# torch.export changes global state, and the module that it traces.
_lock = threading.RLock()
_is_autocast_on = torch._C._is_any_autocast_enabled


@contextmanager
def _compiling() -> Iterator[None]:
    # Outside inference mode, tensors have the versions that show a change in place.
    with (
        _lock,
        torch.inference_mode(False),
        disable_inference_mode_for_fake_prop(),
        torch.no_grad(),
    ):
        yield


def _key(leaves: Sequence[Any], layout: Layout) -> Hashable:
    return layout, _is_autocast_on() and autocast_state(), *map(describe, leaves)


class CompiledFunction:
    """Stands for function(*weights, *args, **kwargs). `signature` is that of args and kwargs."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: inspect.Signature,
        options: Mapping[str, Any],
        dynamic: Axes,
    ) -> None:
        self._function = function
        self._signature = signature
        self._options = options
        self._dynamic = defaultdict(set, {name: set(axes) for name, axes in dynamic.items()})
        self._first_sizes: dict[Hashable, dict[str, tuple[int, ...]]] = {}
        self._variants: list[tuple[Hashable, Variant]] = []
        self._routes: dict[Hashable, Route] = {}
        self._module_watch: ModuleWatch | None = None
        self._warned: set[str] = set()
        self.engine: Engine | None = None
        """The one that was last built or run."""

    def __call__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        weights: Sequence[torch.Tensor] = (),
        launch: Launch | None = None,
    ) -> Any:
        """`launch` is what `launch_early` has given for these arguments."""
        leaves, layout = flatten(args, kwargs)
        key = _key(leaves, layout)
        while True:
            variant, positions = self._routes.get(key) or self._route(key, args, kwargs, weights)
            if variant is None:
                return self.run_in_pytorch(_TOO_MANY, args, kwargs, weights)
            values = [leaves[i] for i in positions]
            values += weights
            values += variant.held
            if variant.writes_shared_memory(values):
                return self.run_in_pytorch(_SHARED_MEMORY, args, kwargs, weights)

            # The engine starts first, so that a GPU works while the weights are checked.
            if launch is None or launch[0] is not variant.built:
                launch = variant.launch(values)
            built, outputs, failure = launch
            is_current = self._is_intact() and built.is_current(values)
            if not is_current and not (self._refresh(variant, values) and variant.built is built):
                continue
            if failure:
                raise failure
            self.engine = built.engine
            needs_gradient = torch.is_grad_enabled() and any(w.requires_grad for w in variant.held)
            return variant.finish(values, outputs, needs_gradient)

    def launch_early(self, args: Sequence[Any]) -> Launch | None:
        """Starts an engine that has served such arguments before, without the weights."""
        if not _PLAIN_TYPES.issuperset(map(type, args)):  # A subclass could run the user's code.
            return None
        variant, positions = self._routes.get(_key(args, ((), (None,) * len(args))), (None, ()))
        if variant is None or not (variant.is_asynchronous and variant.built.takes_only_inputs):
            return None
        return variant.launch([args[i] for i in positions])

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], weights: Sequence[torch.Tensor] = ()
    ) -> Route:
        """Finds or makes what will run such a call."""
        with _compiling():
            if not self._is_intact():
                self._forget()
            call = Call.bind(self._signature, args, kwargs)
            kind, sizes = (call.kind, autocast_state()), call.sizes()
            fitting = (v for k, v in self._variants if k == kind and v.accepts(sizes))
            variant = next(fitting, None)
            if variant is None:
                if len(self._variants) >= _MOST_VARIANTS:
                    return None, []
                self._note_varying_axes(kind, sizes)
                variant = self._compile(call, weights)
                self._variants.append((kind, variant))
            self.engine = variant.built.engine
            return variant, [call.positions[name] for name in variant.inputs]

    def run_in_pytorch(
        self,
        reason: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        weights: Sequence[torch.Tensor] = (),
    ) -> Any:
        if reason not in self._warned:
            self._warned.add(reason)
            log.warning("Quench leaves a call to PyTorch, as %s", reason)
        return self._function(*weights, *args, **kwargs)

    def _route(
        self, key: Hashable, args: Sequence[Any], kwargs: Mapping[str, Any], weights: Sequence[Any]
    ) -> Route:
        with _lock:
            route = self.prepare(args, kwargs, weights)
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            self._routes[key] = route
            return route

    def _note_varying_axes(self, kind: Hashable, sizes: dict[str, tuple[int, ...]]) -> None:
        for name, first in self._first_sizes.setdefault(kind, sizes).items():
            self._dynamic[name] |= {i for i, size in enumerate(sizes[name]) if size != first[i]}

    def _compile(self, call: Call, weights: Sequence[torch.Tensor]) -> Variant:
        sizes = call.sizes()
        dynamic = {name: self._dynamic[name] & set(range(len(sizes[name]))) for name in sizes}
        log.info("Quench is compiling for the sizes %s", sizes)
        try:
            return self._compile_with(dynamic, call, weights)
        except Unsupported as error:
            if not any(dynamic.values()):
                raise
            variant = self._compile_with({}, call, weights)
            log.warning("Quench has compiled for fixed sizes, as with dynamic ones %s", error)
            return variant

    def _compile_with(self, dynamic: Axes, call: Call, weights: Sequence[torch.Tensor]) -> Variant:
        try:
            captured = capture(self._function, call, weights, dynamic)
        finally:
            if isinstance(self._function, torch.nn.Module):
                self._module_watch = ModuleWatch(self._function)
        return Variant(captured, call, weights, self._options)

    def _is_intact(self) -> bool:
        return self._module_watch is None or self._module_watch.is_quiet()

    def _refresh(self, variant: Variant, values: list[Any]) -> bool:
        """Gives whether the variant's trace still holds."""
        with _compiling():
            if not any(variant is known for _, known in self._variants):
                return False
            if not (self._is_intact() and variant.fits(values)):
                self._forget()
                return False
            variant.refresh(values)
            return True

    def _forget(self) -> None:
        log.warning("Quench is compiling a module again, as it has changed")
        self._routes.clear()
        self._variants.clear()
        self._module_watch = None
