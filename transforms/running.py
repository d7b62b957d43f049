"""Runs passes. If one of them is at fault, it is named, and its input is saved."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from tempfile import NamedTemporaryFile

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects.text import context, show
from transroad.dialects.verify import verify
from transroad.support.errors import Error, InternalError, PassFailed
from transroad.transforms.driver import Rewrite, tracing_patterns


def run_passes(module: ModuleOp, passes: Iterable[ModulePass]) -> None:
    """Applies `passes` in place, and verifies what they leave."""
    ctx = context()
    with blaming(module, passes := list(passes)):
        for each in passes:
            each.apply(ctx, module)
        verify_result(module)


def verify_result(module: ModuleOp) -> None:
    try:
        verify(module)
    except Error as error:
        raise InternalError(f"the IR is invalid: {error}") from None


@contextmanager
def blaming(module: ModuleOp, passes: list[ModulePass]) -> Iterator[None]:
    """Around what runs `passes`. After a fault they run again, with a check after each."""
    spare = module.clone()
    try:
        yield
    except (Error, MemoryError, PassFailed):
        raise
    except Exception:
        verify_result(spare)  # what made the input may be at fault, and no pass
        for each in passes:
            text, rewrites = show(spare, locations=True), list[Rewrite]()
            try:
                with tracing_patterns(rewrites.append):
                    each.apply(context(), spare)
            except Exception as error:
                raise _fault(each, text, error) from error
            try:
                verify_result(spare)
            except InternalError as error:
                raise _fault(each, text, error, rewrites) from error
        raise


def _fault(
    culprit: ModulePass, text: str, error: Exception, rewrites: Iterable[Rewrite] = ()
) -> InternalError:
    kind = "" if isinstance(error, InternalError) else f"{type(error).__name__}: "
    message = f"the pass {culprit.name} failed: {kind}{error}"
    if kind and (frames := traceback.extract_tb(error.__traceback__)[1:]):
        message += f"\n  at {frames[0].filename}:{frames[0].lineno}"
    if patterns := ", ".join(dict.fromkeys(x.pattern for x in rewrites)):
        message += f"\n  its patterns that fired: {patterns}"
    is_ours = type(culprit).__module__.startswith("transroad.")
    with (
        suppress(OSError),
        NamedTemporaryFile(prefix="transroad-", suffix=".mlir", delete=False) as file,
    ):
        file.write(f"// RUN: transroad-opt %s -p '{culprit.spec()}'\n{text}\n".encode())
        advice = "please report this" if is_ours else "try it alone"
        message += f"\n  hint: {advice}, with the reproducer {file.name}"
    return PassFailed(message)
