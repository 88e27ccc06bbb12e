"""The work folder: exported models and reference outputs, made once and then reused."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from bench.export import export
from bench.models import WORKLOADS
from bench.pytorch import Reference, references
from bench.workload import Sizes, Workload

_THREADS = 4
"""For each process that fills the store. Several run at once."""


@dataclass(frozen=True)
class Store:
    root: Path
    small: bool
    exporter: str
    device: str

    def workload(self, name: str) -> Workload:
        return WORKLOADS[name](self.small)

    def model_path(self, name: str) -> Path:
        # Over 2 GiB, the exporter puts weights beside the file, under names that others use too.
        return self._folder() / f"{name}-{self.exporter}" / "model.onnx"

    def make_model(self, name: str) -> None:
        torch.set_num_threads(min(_THREADS, torch.get_num_threads()))
        workload = self.workload(name)
        device = self.device if workload.slow_to_trace else "cpu"
        with atomically(self.model_path(name)) as path:
            export(workload, path, self.exporter, device=device)

    def reference_path(self, name: str, sizes: Sizes) -> Path:
        return self._folder() / ("-".join([name, *map(str, sizes.values()), self.device]) + ".pt")

    def make_references(self, name: str, sweep: Sequence[Sizes]) -> None:
        torch.set_num_threads(min(_THREADS, torch.get_num_threads()))
        made = references(self.workload(name), sweep, self.device)
        for sizes, reference in zip(sweep, made, strict=True):
            with atomically(self.reference_path(name, sizes)) as path:
                torch.save(tuple(reference), path)

    def reference(self, name: str, sizes: Sizes) -> Reference:
        return Reference(*torch.load(self.reference_path(name, sizes), mmap=True))

    def cache(self, name: str) -> Path:
        return self.root / "caches" / name

    def _folder(self) -> Path:
        return self.root / f"{'small' if self.small else 'full'}-{_recipe()}"


@cache
def _recipe() -> str:
    """A digest of all that the stored files depend on, so that none is used when out of date."""
    here = Path(__file__).parent
    sources = [here / f"{name}.py" for name in ("workload", "export", "pytorch", "measure")]
    digest = hashlib.sha256(torch.__version__.encode())
    for source in [*sources, *sorted(here.glob("models/*.py"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:8]


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path to write, which becomes `path` only if the writer gets to its end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"partial-{os.getpid()}-{path.name}")
    yield partial
    partial.replace(path)
