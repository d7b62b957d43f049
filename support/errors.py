"""Errors. An `Error` is caused by input and says what to try; an `InternalError` is our fault."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """An error that input causes. It has a `message`, and perhaps a `where` and a `hint`."""

    def __init__(self, message: str, *, where: str | None = None, hint: str | None = None):
        self.message, self.where, self.hint = message, where, hint
        text = f"{where}: {message}" if where else message
        super().__init__(f"{text}\n  hint: {hint}" if hint else text)


class InputError(Error):
    """A call was refused before anything ran."""


class OverlappingInputs(InputError):
    """An input that a graph writes shares memory with another."""


class StateError(Error, RuntimeError):
    """Values do not fit their variables. PyTorch raises a RuntimeError for this too."""


class UnknownName(Error, KeyError):
    __str__ = Error.__str__  # a KeyError would show its message in quotes


class IndexOutOfRange(Error, IndexError):
    """A gather met an index outside its tensor."""


class DivisionByZero(Error, RuntimeError):
    """An integer was divided by zero. PyTorch raises a RuntimeError for this too."""


class OperatorFailed(Error, RuntimeError):
    """PyTorch refused to run an operator that has no lowering."""


class CollectiveFailed(Error, RuntimeError):
    """Another rank has failed, or did not answer. PyTorch raises a RuntimeError for this too."""


class CaptureFault(Error):
    """PyTorch would trace a graph wrongly, or cannot trace it, though it can run it."""


class InternalError(Exception):
    """A fault of the compiler itself."""


class PassFailed(InternalError):
    """It names the pass, and a file that reproduces the fault."""


def unknown(what: str, name: object, known: Iterable[str]) -> Error:
    """The error for a name that is not one of `known`."""
    choices = list(known)
    listed = ", ".join(choices[:24]) + (", ..." if len(choices) > 24 else "")
    hint = f"known: {listed or 'none'}"
    if close := get_close_matches(str(name), choices, n=1):
        hint = f"did you mean {close[0]!r}? {hint}"
    return UnknownName(f"unknown {what} {name!r}", hint=hint)
