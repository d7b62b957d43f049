"""Each .mlir file under this folder is a test: `lit -v test`, or through pytest."""

import os
import sys
import tempfile
from pathlib import Path

import lit.formats

config, lit_config = globals()["config"], globals()["lit_config"]

config.name = "transroad"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = lit_config.params.get("out") or tempfile.mkdtemp()
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.environment.update(
    {k: v for k, v in os.environ.items() if k.startswith(("PYTHON", "TRANSROAD_"))}
)
config.substitutions.append(("%examples", str(Path(__file__).parents[1] / "examples")))

# For a file that is written as it prints: the custom and the generic form both give it back.
config.substitutions.append(
    (
        "%roundtrip",
        "grep -v -e '^ *//' -e '^$' %s > %t"
        " && transroad-opt %s --print-op-generic | transroad-opt | grep . | diff -u %t -",
    )
)
config.recursiveExpansionLimit = 2
