"""scikit-build-core, plus NVIDIA's header wheels on machines that have no CUDA 13 toolkit."""

import os
import re
import sysconfig
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

HEADER_WHEELS = [
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cuda-crt==13.0.*",
    "nvidia-cuda-cccl==13.0.*",
    "nvidia-cuda-nvrtc==13.0.*",
    "nvidia-nvtx==13.0.*",
    "nvidia-cublas>=13.0,<13.2",
    "nvidia-cudnn-cu13>=9.14,<10",
]


def _defines(header: Path, macro: str, least: int) -> bool:
    text = header.read_text(errors="replace") if header.is_file() else ""
    found = re.search(rf"#define {macro}\s+(\d+)", text)
    return found is not None and int(found[1]) >= least


def missing_headers() -> list[str]:
    """The wheels that this machine needs. It looks where cmake/dependencies.cmake does."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    toolkit = Path(home, "include")
    system = Path("/usr/include")
    cudnn_folders = toolkit, system, system / (sysconfig.get_config_var("MULTIARCH") or "")
    complete = (
        _defines(toolkit / "cuda.h", "CUDA_VERSION", 13000)
        and all((toolkit / name).exists() for name in ("nvrtc.h", "cublasLt.h", "nvtx3"))
        and any(_defines(folder / "cudnn_version.h", "CUDNN_MAJOR", 9) for folder in cudnn_folders)
    )
    return [] if complete else HEADER_WHEELS


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + missing_headers()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + missing_headers()
