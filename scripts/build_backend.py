"""scikit-build-core, plus NVIDIA's header wheels for what this machine's CUDA toolkit lacks."""

import os
import re
import sysconfig
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

CUDA_WHEELS = [
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cuda-crt==13.0.*",
    "nvidia-cuda-cccl==13.0.*",
    "nvidia-cuda-nvrtc==13.0.*",
    "nvidia-nvtx==13.0.*",
]
# It has all of cuDNN's headers, and none of its precompiled kernels.
CUDNN_WHEELS = ["nvidia-cudnn-jit-cu13==9.19.*"]


def _defines(header: Path, macro: str, least: int) -> bool:
    text = header.read_text(errors="replace") if header.is_file() else ""
    found = re.search(rf"#define {macro}\s+(\d+)", text)
    return found is not None and int(found[1]) >= least


def missing_headers() -> list[str]:
    """The wheels that this machine needs. It looks where cmake/dependencies.cmake does."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    toolkit = Path(home, "include")
    system = Path("/usr/include")
    has_cuda = _defines(toolkit / "cuda.h", "CUDA_VERSION", 13000) and all(
        (toolkit / name).exists() for name in ("nvrtc.h", "nvtx3")
    )
    has_cudnn = any(
        _defines(folder / "cudnn_version.h", "CUDNN_MAJOR", 9)
        for folder in (toolkit, system, system / (sysconfig.get_config_var("MULTIARCH") or ""))
    )
    return ([] if has_cuda else CUDA_WHEELS) + ([] if has_cudnn else CUDNN_WHEELS)


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + missing_headers()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + missing_headers()
