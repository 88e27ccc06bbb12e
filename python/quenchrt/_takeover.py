"""Makes `import tensorrt` and `import pytrt` give Quench's modules."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def stand_in(name: str) -> None:
    module = sys.modules[name] = import_module(f"quenchrt.{name}")
    if name == "tensorrt":  # Scripts' annotations name NVIDIA's inner module.
        sys.modules["tensorrt.tensorrt"] = module


def stand_in_unless_installed(name: str) -> None:
    """A .pth line comes after its own site folder, but before the system's. NVIDIA's package may
    be there, so look on before taking its place."""
    package = Path(__file__).parent
    folders = [Path(entry) for entry in sys.path]
    own, site = package / "_stand_ins", package.parent
    if own in folders and site in folders[: folders.index(own)]:
        later = [str(folder) for folder in folders[folders.index(own) :] if folder != own]
        spec = PathFinder.find_spec(name, later)
        if spec is not None and spec.loader is not None:
            module = sys.modules[name] = module_from_spec(spec)
            spec.loader.exec_module(module)
            return
    stand_in(name)
