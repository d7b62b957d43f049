"""Runs passes. If one of them is at fault, it is named, and its input is saved."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from tempfile import NamedTemporaryFile

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects.text import show
from transroad.dialects.verify import verify
from transroad.support.errors import Error, InternalError, PassFailed


def run_passes(module: ModuleOp, passes: Iterable[ModulePass]) -> None:
    """Applies `passes` in place, and verifies what they leave."""
    with blaming(module, passes := list(passes)):
        for each in passes:
            each.apply(Context(), module)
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
            text = show(spare, locations=True)
            try:
                each.apply(Context(), spare)
                verify_result(spare)
            except Exception as error:
                raise _fault(each, text, error) from error
        raise


def _fault(culprit: ModulePass, text: str, error: Exception) -> InternalError:
    message = f"the pass {culprit.name} failed: {type(error).__name__}: {error}"
    with (
        suppress(OSError),
        NamedTemporaryFile(prefix="transroad-", suffix=".mlir", delete=False) as file,
    ):
        file.write(f"// RUN: transroad-opt %s -p '{culprit.spec()}'\n{text}\n".encode())
        message += f"\n  hint: please report this, with the reproducer {file.name}"
    return PassFailed(message)
