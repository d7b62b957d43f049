"""Compares compiled operators with eager PyTorch, on the samples that PyTorch tests itself with."""

import copy
import random
import warnings
from enum import IntEnum
from functools import partial

import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch.utils._pytree import tree_leaves

import transroad

TOLERANCES = {torch.float64: 1e-7, torch.float16: 1e-2, torch.bfloat16: 5e-2}
ARBITRARY = "empty", "dropout", "multi_head_attention_forward"
"""Operators whose elements are undefined, or drawn in our own way."""


class Verdict(IntEnum):
    """An operator gets the highest of those of its samples."""

    SKIPPED = 0
    """Eager PyTorch raises, or `aot_eager` does not agree with it."""
    PASSES = 1
    FALLS_BACK = 2
    """It is right, but only with a library call or a graph break."""
    CRASHED = 3
    WRONG = 4


def operators(dtype=torch.float32):
    # Importing these freezes the flags of `torch.backends` and seeds the generators.
    with torch.backends.__allow_nonbracketed_mutation(), torch.random.fork_rng([]):
        from torch.testing._internal import common_methods_invocations as table
    # Dynamo cannot trace their way of seeding random operators, and `judge` has its own.
    table.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    return {op.full_name: op for op in table.op_db if dtype in op.supported_dtypes("cpu")}


def judge(op, engine, count=None, seed=0, dtype=torch.float32, gradients=False):
    """The verdict on `count` of an operator's samples, or on all of them, and its reason."""
    with warnings.catch_warnings(), torch.set_grad_enabled(gradients):
        warnings.simplefilter("ignore")
        samples = list(enumerate(op.sample_inputs("cpu", dtype, requires_grad=gradients)))
        if count is not None and count < len(samples):
            samples = random.Random(f"{seed} {op.full_name}").sample(samples, count)
        worst = Verdict.SKIPPED, ""
        for number, sample in samples:
            verdict, reason = _judge(op, sample, engine, worst[0] < Verdict.FALLS_BACK)
            if verdict > worst[0]:
                worst = verdict, reason and f"sample {number}: {reason}"
        return worst


def _judge(op, sample, engine, strict):
    function = op.get_op()

    def call(*args, **kwargs):
        return function(*args, **kwargs)

    def observe(**settings):
        torch.compiler.reset()
        args, kwargs = copy.deepcopy(((sample.input, *sample.args), sample.kwargs))
        torch.default_generator.manual_seed(0)
        run = torch.compile(call, dynamic=False, **settings) if settings else call
        results = tree_leaves(run(*args, **kwargs))
        inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        if any(word in op.name for word in ARBITRARY) or kwargs.get("dropout_p"):
            return [torch.zeros_like(x) for x in results]
        return [*results, *inputs, *_gradients(results, inputs)]

    try:
        expected = observe()
    except Exception:
        return Verdict.SKIPPED, ""
    verdict, reason = _compare(partial(_ours, observe, engine, strict), expected)
    if verdict >= Verdict.CRASHED:
        peer, _ = _compare(lambda: (observe(backend="aot_eager"), ""), expected)
        return (verdict, reason) if peer is Verdict.PASSES else (Verdict.SKIPPED, "")
    return verdict, reason


def _gradients(results, inputs):
    results, inputs = (
        [x for x in each if torch.is_tensor(x) and x.requires_grad] for each in (results, inputs)
    )
    torch.default_generator.manual_seed(1)
    slopes = [torch.randn(x.shape, dtype=x.dtype) for x in results]
    return results and torch.autograd.grad(results, inputs, slopes, materialize_grads=True)


def _ours(observe, engine, strict):
    """The results, and why they could not be had from one strict graph."""
    reason = "an earlier sample fell back"
    if strict:
        try:
            backend = transroad.Backend(engine=engine, strict=True)
            return observe(backend=backend, fullgraph=True), " ".join(backend.report().fallbacks)
        except BackendCompilerFailed as failure:
            reason = getattr(failure.inner_exception, "message", "cannot trace")
        except (TorchDynamoException, RuntimeError) as failure:
            reason = f"cannot trace: {type(failure).__name__}"
    return observe(backend=transroad.Backend(engine=engine)), reason


def _compare(run, expected):
    try:
        actual, refusal = run()
    except Exception as error:
        return Verdict.CRASHED, _summary(getattr(error, "inner_exception", error))
    try:
        for ours, theirs in zip(actual, expected, strict=True):
            tolerance = TOLERANCES.get(getattr(theirs, "dtype", None), 1e-4)
            if not torch.is_tensor(theirs) or not (
                theirs.is_floating_point() or theirs.is_complex()
            ):
                tolerance = 1e-4 * isinstance(theirs, float)
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    except (AssertionError, TypeError, ValueError) as error:
        return Verdict.WRONG, _summary(error)
    return Verdict.FALLS_BACK if refusal else Verdict.PASSES, refusal


def _summary(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
