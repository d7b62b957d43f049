"""Each check holds with all patches, and fails without its own. Otherwise, remove that patch."""

import operator
import warnings

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from transroad.codegen.triton.interpreter_patches import interpreting, patches
from transroad.codegen.triton.loader import LANGUAGE_LOCK

COMBINED = []


@triton.jit
def counting_add(a, b):
    COMBINED.append(None)
    return a + b


def tensor(values, dtype=tl.float32):
    data = np.array(values, dtype=np.float32 if dtype.is_floating() else np.int32)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def calls_the_standard_library():
    try:
        return tl.sum(tensor([1, 2]), 0).handle.data == 3
    except RuntimeError as error:
        assert "Cannot call" in str(error)
        return False


def rounds_to_bfloat16():
    just_below_two = tensor([2 - 2**-12])
    return just_below_two.to(tl.bfloat16).to(tl.float32).handle.data == 2


def rounds_to_fp8():
    """Each code, each tie between two of them, and what lies just beside those."""
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, -ties, ties * 0.999, ties * 1.001, torch.zeros(7)])
    found = tensor(values.tolist()).to(tl.float8e4nv).to(tl.float32).handle.data
    return (found == values.to(torch.float8_e4m3fn).float().numpy()).all()


def multiplies_bfloat16():
    ones = tensor(np.ones((16, 16))).to(tl.bfloat16)
    return (tl.dot(ones, ones).handle.data == 16).all()


def rounds_exp_to_nearest():
    x = np.linspace(-8, 8, 1 << 16, dtype=np.float32)
    return (tl.exp(tensor(x)).handle.data == np.exp(x.astype(np.float64)).astype(np.float32)).all()


def compares_to_booleans():
    return (tensor([1, 2]) < tensor([2, 1])).handle.dtype == tl.int1


def reduces_whole_vectors():
    COMBINED.clear()
    assert tl.reduce(tensor(np.ones(64)), 0, counting_add).handle.data == 64
    return len(COMBINED) <= 6


def adds_integers_once():
    return not interpreter_builder.options.sanitize_overflow


def takes_a_tensor_as_a_bound():
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # before 2.4, NumPy only warns
        try:
            return operator.index(tensor([3], tl.int32)) == 3
        except (TypeError, DeprecationWarning):
            return False


CHECKS = {
    "__call__": calls_the_standard_library,
    "cast_impl": rounds_to_bfloat16,
    "create_fp_to_fp": rounds_to_fp8,
    "create_dot": multiplies_bfloat16,
    "create_exp": rounds_exp_to_nearest,
    "binary_op": compares_to_booleans,
    "apply_impl": reduces_whole_vectors,
    "options": adds_integers_once,
    "__index__": takes_a_tensor_as_a_bound,
}


def holds(name, applied):
    with LANGUAGE_LOCK, interpreting(counting_add, applied):
        return bool(CHECKS[name]())


@pytest.mark.parametrize("name", CHECKS)
def test_the_patched_interpreter_is_right(name):
    assert holds(name, patches())


@pytest.mark.parametrize("name", [patch.name for patch in patches()])
def test_each_patch_is_needed(name):
    assert not holds(name, [patch for patch in patches() if patch.name != name])
