"""What a measurement was taken on."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

PACKAGES = ("transroad", "torch", "triton", "llvmlite", "transformers", "onnxruntime", "openvino")


def describe(device: str) -> str:
    hardware = f"{_cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"
    if device == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, {hardware}"
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{hardware}, {torch.get_num_threads()} threads\n{', '.join(versions)}"


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
