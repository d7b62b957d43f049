"""IR as text, in both directions."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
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
from xdsl.ir import Operation, SSAValue, TypeAttribute
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.utils.lexer import Span, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind, StringLiteral

from transroad.dialects.attributes import spec_of, tensor_type
from transroad.dialects.ge import GE
from transroad.dialects.ge.graph import name_attributes
from transroad.dialects.kernel import KERNEL
from transroad.dialects.syntax import summary
from transroad.dialects.task import TASK
from transroad.dialects.verify import verify
from transroad.support import limits
from transroad.support.errors import Error, unknown
from transroad.support.utils.collector import collector_paused

DIALECTS = (GE, KERNEL, TASK)
LONGEST_QUOTED = 200
_BRACKETS = re.compile(r'//.*|"(?:[^"\\\n]|\\.)*"?|(?P<opening>[(\[{])|(?P<closing>[)\]}])')
_GAP, _NEXT_OP = re.compile(r"(?:\s|//.*)*+"), re.compile(r"%[^=\n]*=|[a-z]+\.|return\b|}|\Z")
_REWORDED = {
    " in block definition": "expected an op, or the } that ends this body",
    "Expected suffix identifier after {first_char}": (
        "expected a name after this character\n  hint: a comment starts with //"
    ),
}
"""Messages of xDSL's that are broken."""


def context() -> Context:
    ctx = Context()
    for dialect in (Builtin, func.Func, arith.Arith, math.Math, *DIALECTS):
        ctx.load_dialect(dialect)
    return ctx


class _Lexer(MLIRLexer):
    """xDSL prints an accent as escapes, and then reads such a string as bytes."""

    def _lex_string_literal(self, start_pos: int) -> MLIRToken:
        token = super()._lex_string_literal(start_pos)
        if token.kind is MLIRTokenKind.BYTES_LIT and isinstance(token.span, StringLiteral):
            with suppress(UnicodeDecodeError):
                token.span.bytes_contents.decode()
                return Token(MLIRTokenKind.STRING_LIT, token.span)
        return token


class LocatingParser(Parser):
    """Gives each op the place where it was written, and expands the names of layouts."""

    def __init__(self, ctx: Context, source: str | bytes, name: str | None, first_line: int = 0):
        """Without a `name`, ops have only the locations that the text gives them."""
        try:
            text = source.decode() if isinstance(source, bytes) else source
        except UnicodeDecodeError as error:
            lines = (error.object[: error.start] + b"?").splitlines()
            place = f"{name or '<text>'}:{first_line + len(lines)}:{len(lines[-1].decode())}"
            raise Error(f"not UTF-8 text: {error}", where=place, hint="save it as UTF-8") from None
        text = re.sub("\r\n?", "\n", text.removeprefix("\N{BYTE ORDER MARK}"))
        super().__init__(ctx, text, name or "<text>")
        self.lexer.__class__ = _Lexer
        self.spellings: dict[SSAValue, str] = {}
        """A value's name hint loses a suffix such as `_1`."""
        self._file, self._first_line = name and StringAttr(name), first_line
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        text, depth = self.lexer.input, 0
        for mark in _BRACKETS.finditer(text.content):
            depth = max(depth + bool(mark["opening"]) - bool(mark["closing"]), 0)
            if depth > limits.NESTING:
                message = f"the input is nested too deeply: the limit is {limits.NESTING} brackets"
                self.raise_error(message, Span(mark.start(), mark.end(), text))
        return super().parse_module(allow_implicit_module)

    def _register_ssa_definition(self, name: str, values: Sequence[SSAValue], span: Span) -> None:
        super()._register_ssa_definition(name, values, span)
        if len(values) == 1 and not name.isdigit():
            self.spellings[values[0]] = name

    def parse_operation(self) -> Operation:
        span = self._current_token.span
        try:
            op = super().parse_operation()
        except (DiagnosticException, Error, ValueError, OverflowError) as error:
            self.raise_error(str(error), span)
        except ParseError as error:
            self.raise_error(error.msg, _blamed(span, error.span))
        except RecursionError:
            self.raise_error("the input is nested too deeply", span)
        if isinstance(op.location, UnknownLoc) and isinstance(self._file, StringAttr):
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


def _blamed(op: Span, failure: Span) -> Span:
    """The end of the op, if its fault showed only at the first token of the next."""
    text = op.input.content
    code = text[op.start : failure.start].partition("\n")[0].partition("//")[0].rstrip()
    end = op.start + len(code)
    gap = text[end : failure.start]
    is_next = "\n" in gap and _GAP.fullmatch(gap) and _NEXT_OP.match(text, failure.start)
    return Span(end, end, op.input) if is_next and not code.endswith("{") else failure


def explained(error: ParseError) -> Error:
    """With what the op on that line is, or else which one may have been meant."""
    text = error.span.input.content
    start = text.rfind("\n", 0, error.span.start) + 1
    line, number = text[start:].partition("\n")[0], text.count("\n", 0, start) + 1
    ops = {op.name: op for op in context().loaded_ops}
    hint = "the syntax is MLIR's, as in examples/mlp.mlir"
    if named := re.match(r'(?:[^=]*%[^=(]*=)?\s*"?(\w+\.\w+)', line[:1000]):
        known = ops.get(named[1])
        hint = (
            summary(known) if known else str(unknown("op", named[1], ops).hint).split(" known")[0]
        )
    if not text.strip():
        return Error("the input is empty", where=f"{error.span.input.name}:1:1", hint=hint)
    if "\x1b" in line:
        hint = "it holds a terminal's colour codes: save it again without colours"
    message, _, own_hint = _REWORDED.get(error.msg, error.msg).partition("\n  hint: ")
    column = error.span.start - start
    if len(line) <= LONGEST_QUOTED:
        message += f"\n  {line.expandtabs(1)}\n  {' ' * column}^"
    place = f"{error.span.input.name}:{number}:{column + 1}"
    return Error(message, where=place, hint=own_hint or hint)


@collector_paused()
def parse(source: str | bytes, name: str = "<string>", keeps_names: bool = False) -> ModuleOp:
    """A verified module. With `keeps_names`, inputs and outputs go by their names in the text."""
    try:
        parser = LocatingParser(context(), source, name)
        module = parser.parse_module()
    except ParseError as error:
        raise explained(error) from None
    verify(module)
    for function in module.ops:
        if keeps_names and isinstance(function, func.FuncOp) and function.body.blocks:
            block, names = function.body.block, parser.spellings
            assert block.last_op is not None
            inputs, outputs = map(names.get, block.args), map(names.get, block.last_op.operands)
            function.arg_attrs = function.arg_attrs or name_attributes(list(inputs))
            function.res_attrs = function.res_attrs or name_attributes(list(outputs))
    return module


def show(op: Operation, locations: bool = False) -> str:
    stream = StringIO()
    Printer(stream, print_debuginfo=locations).print_op(op)
    return stream.getvalue()
