"""The concepts in src/cuda/kernels declare all that the templates read of generated code."""

import re
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[2] / "src" / "cuda" / "kernels"
MEMBER = re.compile(r"(?:\b(?:P|Problem|A|B|Operand)::|\bproblem_?\.)(?=(\w+))")


def members_named_in(*files: Path) -> set[str]:
    code = "".join(re.sub("//.*", "", file.read_text()) for file in files)
    return set(MEMBER.findall(code))


def test_templates_read_only_declared_members():
    contracts = set(KERNELS.glob("*problem.cuh"))
    templates = set(KERNELS.glob("*.cuh")) - contracts
    assert members_named_in(*templates) == members_named_in(*contracts)
