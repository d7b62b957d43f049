"""The examples that start with torchrun."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def on_two_ranks(name):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [*torchrun, *local, EXAMPLES / name]
    return subprocess.check_output(command, text=True, env=environment, timeout=300)


@pytest.mark.slow
def test_both_ranks_learn_the_same_weights():
    found = re.findall(
        r"loss (\S+) to (\S+), weights (-?\d+\.\d{6})", on_two_ranks("data_parallel.py")
    )
    assert len(found) == 2 and found[0][2] == found[1][2]
    assert all(float(last) < float(first) / 10 for first, last, _ in found)


@pytest.mark.slow
def test_the_server_gets_better_with_one_build():
    first, _, last = map(
        float, re.findall(r"loss (\S+), builds 1", on_two_ranks("push_weights.py"))
    )
    assert last < first
