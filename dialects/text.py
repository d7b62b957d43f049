"""IR as text, in both directions."""

import re
from bisect import bisect_right
from io import StringIO

from xdsl.context import Context
from xdsl.dialects import arith, func, math
from xdsl.dialects.builtin import (
    Builtin,
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    StringAttr,
    TensorType,
    UnknownLoc,
)
from xdsl.ir import Operation, TypeAttribute
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.utils.lexer import Span

from transroad.dialects.attributes import spec_of, tensor_type
from transroad.dialects.ge import GE
from transroad.dialects.kernel import KERNEL
from transroad.dialects.task import TASK
from transroad.dialects.verify import verify
from transroad.support.errors import Error

DIALECTS = (GE, KERNEL, TASK)


def context() -> Context:
    ctx = Context()
    for dialect in (Builtin, func.Func, arith.Arith, math.Math, *DIALECTS):
        ctx.load_dialect(dialect)
    return ctx


class LocatingParser(Parser):
    """Gives each op the place where it was written, and expands the names of layouts."""

    def __init__(self, ctx: Context, source: str | bytes, name: str, first_line: int = 0):
        try:
            text = source.decode() if isinstance(source, bytes) else source
        except UnicodeDecodeError as error:
            raise Error(f"not UTF-8 text: {error}", where=name, hint="save it as UTF-8") from None
        super().__init__(ctx, text.removeprefix("\N{BYTE ORDER MARK}"), name)
        self._file, self._first_line = StringAttr(name), first_line
        text = self.lexer.input.content
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]

    def parse_operation(self) -> Operation:
        span = self._current_token.span
        try:
            op = super().parse_operation()
        except DiagnosticException as error:
            self.raise_error(str(error), span)
        if isinstance(op.location, UnknownLoc):
            line = bisect_right(self._line_starts, span.start)
            column = span.start - self._line_starts[line - 1] + 1
            op.location = FileLineColLoc(
                self._file, IntAttr(self._first_line + line), IntAttr(column)
            )
        return op

    def parse_optional_type(self) -> TypeAttribute | None:
        span = self._current_token.span
        type = super().parse_optional_type()
        if not isinstance(type, TensorType) or "#ge." not in self._text_since(span):
            return type
        try:
            spec = spec_of(type)
        except (DiagnosticException, Error) as error:
            self.raise_error(str(error), span)
        return tensor_type(spec.laid_out(spec.layout))

    def _text_since(self, span: Span) -> str:
        return span.input.content[span.start : self.pos]


def parse(source: str | bytes, name: str = "<string>") -> ModuleOp:
    """A verified module."""
    try:
        module = LocatingParser(context(), source, name).parse_module()
    except ParseError as error:
        raise Error(str(error).strip()) from None
    verify(module)
    return module


def show(op: Operation, locations: bool = False) -> str:
    stream = StringIO()
    Printer(stream, print_debuginfo=locations).print_op(op)
    return stream.getvalue()
