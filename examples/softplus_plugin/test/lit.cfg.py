"""Each .mlir file here is a test. The tools are those beside the Python that runs lit."""

import os
import sys
import tempfile
from pathlib import Path

import lit.formats

config = globals()["config"]

config.name = "softplus"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = tempfile.mkdtemp()
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
