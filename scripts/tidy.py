"""Runs clang-tidy on each source of a configured build that has not yet passed as it is."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from includes import ROOT, with_includes

CLANG_TIDY = os.environ.get("CLANG_TIDY", "clang-tidy-22")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def fingerprint(configuration: str, files: list[Path]) -> str:
    digest = hashlib.sha256(configuration.encode())
    for file in files:
        digest.update(bytes(file.relative_to(ROOT)) + file.read_bytes())
    return digest.hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder that is not unity")
    parser.add_argument("passed", type=Path, help="a folder to remember clean files in")
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    arguments.passed.mkdir(parents=True, exist_ok=True)

    configuration = output_of(CLANG_TIDY, "--version") + (ROOT / ".clang-tidy").read_text()
    commands = json.loads((build / "compile_commands.json").read_text())
    current = {Path(command["file"]) for command in commands}
    marks = {
        source: arguments.passed / fingerprint(configuration, with_includes(source))
        for source in sorted(current)
        if source.is_relative_to(ROOT) and not source.is_relative_to(ROOT / "build")
    }
    stale = [source for source, mark in marks.items() if not mark.exists()]

    def check(source: Path) -> bool:
        result = subprocess.run([CLANG_TIDY, "--quiet", "-p", build, source], capture_output=True)
        if result.returncode == 0:
            marks[source].touch()
        else:
            print((result.stdout + result.stderr).decode(errors="replace"), flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(check, stale)).count(False)
    print(f"clang-tidy: {len(marks)} files, {len(stale)} checked anew, {failures} failed")
    return 1 if failures or not marks else 0


if __name__ == "__main__":
    sys.exit(main())
