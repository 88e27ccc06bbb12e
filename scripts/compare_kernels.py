"""Shows whether two builds of Quench generate the same kernels for the benchmark models.

It needs NVRTC but no GPU. The exit status is 1 if any machine code differs.
"""

import argparse
import hashlib
import os
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SIDES = ("before", "after")

# Each runs in a process of its own: two builds of one module cannot share a process.
LIST = "from bench.models import WORKLOADS; print(*WORKLOADS)"
EXPORT = """
import json, sys
from pathlib import Path
from bench.export import export
from bench.models import WORKLOADS

name, small, path = sys.argv[1:]
workload = WORKLOADS[name](small == "True")
export(workload, Path(path))
settings = [workload.precision, workload.profile(workload.ranges)]
Path(path + ".json").write_text(json.dumps(settings))
"""
BUILD = """
import json, os, sys
from pathlib import Path
import quenchrt

path, effort, dump = sys.argv[1:]
if not Path(quenchrt.__file__).is_relative_to(os.environ["PYTHONPATH"]):
    sys.exit(f"quenchrt came from {quenchrt.__file__}, not from {os.environ['PYTHONPATH']}")
precision, shapes = json.loads(Path(path + ".json").read_text())
quenchrt.build(path, precision, shapes or None, "cuda", effort=int(effort), dump=dump)
"""


def run_python(code: str, *arguments: object, **variables: object) -> str:
    words = [str(argument) for argument in arguments]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(
        [sys.executable, "-c", code, *words],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        sys.exit(f"failed on {' '.join(words)}:\n{result.stderr}")
    return result.stdout


def sections_of(elf: bytes) -> Iterator[tuple[str, bytes]]:
    """The names and contents of the sections of a 64-bit ELF file."""
    table, entry_bytes, count, names_index = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * entry_bytes) for i in range(count)]
    names = headers[names_index][1]
    for name, offset, size in headers:
        end = elf.index(0, names + name)
        yield elf[names + name : end].decode(), elf[offset : offset + size]


def machine_code_in(cache: Path) -> dict[str, str]:
    """For each generated kernel in a cache folder, its name and a digest of its instructions.

    The name is a digest of the generated source, without the headers that it includes."""
    kernels = {}
    for entry in cache.rglob("*"):
        _, magic, rest = (entry.read_bytes() if entry.is_file() else b"").partition(b"\x7fELF")
        if not magic:
            continue
        for name, code in sections_of(magic + rest):
            if name.startswith(".text.quench_"):
                kernels[name.removeprefix(".text.")] = hashlib.sha256(code).hexdigest()
    return kernels


def compare(model: str, folders: list[Path]) -> bool:
    """Prints what differs, and returns whether the machine code is the same."""
    before, after = (machine_code_in(folder / "cache") for folder in folders)
    if not before or not after:
        sys.exit(f"{model}: a build left no kernels in its cache folder")
    old_code, new_code = set(before.values()), set(after.values())
    new_sources = after.keys() - before.keys()
    changed = {name for name, code in after.items() if code not in old_code}
    print(
        f"{model}: {len(before)} kernels before and {len(after)} after; "
        f"{len(new_sources)} differ in source and {len(changed)} in machine code"
    )
    gone = {name for name, code in before.items() if code not in new_code}
    for mark, names, folder in ("-", gone, folders[0]), ("+", changed, folders[1]):
        for name in sorted(names):
            source = next(folder.rglob(f"{name}.cu"), f"{name} (a candidate that was not chosen)")
            cause = ": same source, so a header changed" if name in before and name in after else ""
            print(f"  {mark} {source}{cause}")
    return old_code == new_code


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for side in SIDES:
        parser.add_argument(side, type=Path, help=f"the folder that holds quenchrt {side} a change")
    parser.add_argument("models", nargs="*", help="names from bench/models; by default, all")
    parser.add_argument("--small", action="store_true", help="use the models' small forms")
    parser.add_argument(
        "--effort", type=int, default=0, help="above 0, the other candidates are compared too"
    )
    parser.add_argument("--architecture", type=int, default=90, help="as in sm_90")
    parser.add_argument(
        "--driver",
        type=Path,
        default=ROOT / "build/dev/null_driver",
        help="the folder with the null driver's libcuda.so.1",
    )
    parser.add_argument(
        "--work",
        type=Path,
        default=ROOT / "build/compare-kernels",
        help="a folder for the dumps, and for the exported models, which later runs reuse",
    )
    arguments = parser.parse_intermixed_args()
    if not (arguments.driver / "libcuda.so.1").exists():
        parser.error(f"{arguments.driver} has no libcuda.so.1. Build the target null_driver")
    for folder in arguments.before, arguments.after:
        if not (folder / "quenchrt").is_dir():
            parser.error(f"{folder} has no quenchrt. Build the target quench_python")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    work = arguments.work.resolve()
    exports = work / ("small-models" if arguments.small else "models")
    exports.mkdir(parents=True, exist_ok=True)
    models = list(dict.fromkeys(arguments.models or run_python(LIST).split()))
    libraries = [str(arguments.driver.resolve()), os.environ.get("LD_LIBRARY_PATH", "")]

    def export(model: str) -> None:
        if not (exports / f"{model}.onnx.json").exists():
            run_python(EXPORT, model, arguments.small, exports / f"{model}.onnx")

    def build(model: str, side: str) -> Path:
        folder: Path = work / side / model
        shutil.rmtree(folder, ignore_errors=True)
        run_python(
            BUILD,
            exports / f"{model}.onnx",
            arguments.effort,
            folder / "dump",
            PYTHONPATH=getattr(arguments, side).resolve(),
            QUENCH_CACHE=folder / "cache",
            LD_LIBRARY_PATH=os.pathsep.join(filter(None, libraries)),
            NULL_DRIVER_ARCHITECTURE=arguments.architecture,
        )
        return folder

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(export, models))
        builds = {model: [pool.submit(build, model, side) for side in SIDES] for model in models}
        same = [compare(model, [job.result() for job in jobs]) for model, jobs in builds.items()]
    print(f"The machine code differs for {same.count(False)} of {len(models)} models.")
    return 0 if all(same) else 1


if __name__ == "__main__":
    sys.exit(main())
