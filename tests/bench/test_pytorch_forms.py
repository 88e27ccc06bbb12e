"""Two of the libraries' models, through both PyTorch forms."""

import subprocess
import sys
from pathlib import Path


def test_library_models_give_eager_results_from_one_engine():
    line = "-m bench.pytorch_forms squeezenet1_1 distilbert --device cpu --batch 2 --burst 1"
    root = Path(__file__).resolve().parents[2]
    printed = subprocess.check_output([sys.executable, *line.split()], cwd=root, text=True)
    assert printed.count("of 2, 2 are right and 2 are one engine") == 2, printed
