"""The concepts in src/cuda/kernels declare all that the templates read of generated code."""

import re
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[2] / "src" / "cuda" / "kernels"
TYPE = r"\b(?:P|Problem|First|Second|A|B|Operand)::"
OBJECT = r"\b(?:problem_?|first_|second_)\."
MEMBER = re.compile(rf"(?:{TYPE}|{OBJECT})(?=(?:template )?(\w+))")


def members_named_in(*files: Path) -> set[str]:
    code = "".join(re.sub("//.*", "", file.read_text()) for file in files)
    return set(MEMBER.findall(code))


def test_templates_read_only_declared_members():
    contracts = set(KERNELS.glob("*problem.cuh"))
    templates = set(KERNELS.glob("*.cuh")) - contracts
    assert members_named_in(*templates) == members_named_in(*contracts)
