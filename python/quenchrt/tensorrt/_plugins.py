"""The registry of plugins, and handles of those that C++ libraries define."""

import os
import threading
from collections import Counter
from collections.abc import Iterable

from .. import _native
from .._arguments import PathLike
from ._enums import PluginFieldType, TensorRTPhase
from ._logging import Log, Logger
from ._plugin_adapters import CreatorAdapter
from ._plugin_interfaces import (
    IPluginCreator,
    IPluginCreatorInterface,
    IPluginCreatorV3One,
    IPluginResource,
    IPluginV2,
    IPluginV3,
    PluginField,
    PluginFieldCollection,
    native_fields,
)


class NativePlugin:
    def __init__(self, native: _native.Plugin) -> None:
        self._native = native
        self.plugin_name, self.plugin_version, self.plugin_namespace = native.key()
        self.plugin_type, self.num_outputs = self.plugin_name, native.output_count()


class _NativeV2(NativePlugin, IPluginV2):
    pass


class _NativeV3(NativePlugin, IPluginV3):
    pass


class _NativeCreator(IPluginCreatorInterface):
    def __init__(self, native: _native.PluginCreator) -> None:
        self._native = native
        self.name, self.plugin_version, self.plugin_namespace = native.key()
        self.field_names = PluginFieldCollection(
            PluginField(name, None, PluginFieldType(type)) for name, type in native.fields()
        )


class _NativeV2Creator(_NativeCreator, IPluginCreator):
    def create_plugin(self, name: str, field_collection: Iterable[PluginField]) -> IPluginV2 | None:
        with Log(Logger()).catching():
            return _NativeV2(self._native.create(name, native_fields(field_collection)))
        return None


class _NativeV3Creator(_NativeCreator, IPluginCreatorV3One):
    def create_plugin(
        self, name: str, field_collection: Iterable[PluginField], phase: TensorRTPhase
    ) -> IPluginV3 | None:
        if TensorRTPhase(phase) is not TensorRTPhase.BUILD:
            raise ValueError("a network takes a plugin of the phase BUILD; engines make their own")
        with Log(Logger()).catching():
            return _NativeV3(self._native.create(name, native_fields(field_collection)))
        return None


class IPluginRegistry:
    """The process has one, which C++ shares: a library that ctypes loads registers its plugins."""

    def __init__(self) -> None:
        self._python_creators: dict[tuple[str, ...], IPluginCreatorInterface] = {}
        self._resources: dict[str, IPluginResource] = {}
        self._holders: Counter[str] = Counter()
        self._resource_lock = threading.RLock()

    def register_creator(
        self, creator: IPluginCreatorInterface, plugin_namespace: str = ""
    ) -> bool:
        adapter = CreatorAdapter(creator, plugin_namespace)
        is_new = _native.register_creator(adapter)
        if is_new:
            self._python_creators[tuple(adapter.key())] = creator
        return is_new

    @property
    def all_creators(self) -> list[IPluginCreatorInterface]:
        return list(map(self._wrap, _native.plugin_creators()))

    @property
    def plugin_creator_list(self) -> list[IPluginCreator]:
        return [each for each in self.all_creators if isinstance(each, IPluginCreator)]

    def get_creator(
        self, name: str, version: str = "1", namespace: str = ""
    ) -> IPluginCreatorInterface | None:
        key = name, version, namespace
        return next(
            (self._wrap(each) for each in _native.plugin_creators() if each.key() == key), None
        )

    def get_plugin_creator(
        self, type: str, version: str, plugin_namespace: str = ""
    ) -> IPluginCreator | None:
        creator = self.get_creator(type, version, plugin_namespace)
        return creator if isinstance(creator, IPluginCreator) else None

    def load_library(self, plugin_path: PathLike) -> int | None:
        with Log(Logger()).catching():
            return _native.load_plugin_library(os.fsencode(plugin_path))
        return None

    def acquire_plugin_resource(self, key: str, resource: IPluginResource) -> IPluginResource:
        """The one that is kept under that key, which at first is a clone of `resource`."""
        with self._resource_lock:
            if key not in self._resources:
                self._resources[key] = resource.clone()
            self._holders[key] += 1
            return self._resources[key]

    def release_plugin_resource(self, key: str) -> int:
        """Gives 0, or -1 if nothing holds it. The last holder's call releases it."""
        with self._resource_lock:
            if key not in self._resources:
                return -1
            self._holders[key] -= 1
            if self._holders[key] == 0:
                self._resources.pop(key).release()
            return 0

    def _wrap(self, native: _native.PluginCreator) -> IPluginCreatorInterface:
        if native.key() in self._python_creators:
            return self._python_creators[native.key()]
        return _NativeV2Creator(native) if native.is_v2() else _NativeV3Creator(native)


_REGISTRY = IPluginRegistry()


def get_plugin_registry() -> IPluginRegistry:
    return _REGISTRY
