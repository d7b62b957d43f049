"""IR as text, in both directions."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from io import BytesIO, StringIO, TextIOWrapper
from typing import IO, Any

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
from xdsl.ir import Attribute, Operation, SSAValue, TypeAttribute
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.utils.lexer import Span
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind

from transroad.dialects.attributes import RefType, spec_of, tensor_type
from transroad.dialects.ge import GE
from transroad.dialects.kernel import KERNEL
from transroad.dialects.names import keep_names
from transroad.dialects.plugins import plugin_dialects
from transroad.dialects.summaries import usage
from transroad.dialects.syntax import where
from transroad.dialects.task import TASK
from transroad.dialects.verify import verify
from transroad.dialects.xdsl_patches import REWORDED_ERRORS, cache_of, read_escaped_utf8
from transroad.support import limits
from transroad.support.errors import Error
from transroad.support.utils.collector import collector_paused

DIALECTS = (GE, KERNEL, TASK)
KNOWN_DIALECTS = (Builtin, func.Func, arith.Arith, math.Math, *DIALECTS)
LONGEST_QUOTED = 200
_BRACKETS = re.compile(r'//.*|"(?:[^"\\\n]|\\.)*"?|(?P<opening>[(\[{])|(?P<closing>[)\]}])')
"""It also matches comments and strings, so that brackets inside those are skipped."""
_RESULT_TOKENS = (
    MLIRTokenKind.PERCENT_IDENT,
    MLIRTokenKind.COLON,
    MLIRTokenKind.INTEGER_LIT,
    MLIRTokenKind.COMMA,
    MLIRTokenKind.EQUAL,
)
"""What `%a, %b:2 =` consists of."""


def context() -> Context:
    ctx = _OpenContext()
    for dialect in KNOWN_DIALECTS:
        ctx.load_dialect(dialect)
    return ctx


class _OpenContext(Context):
    """Looks for plugins only when it meets another dialect, since they may be slow to import."""

    def get_optional_op(
        self, name: str, *, dialect_stack: Sequence[str] = ()
    ) -> type[Operation] | None:
        self._look_for(name)
        return super().get_optional_op(name, dialect_stack=dialect_stack)

    def get_optional_attr(self, name: str) -> type[Attribute] | None:
        self._look_for(name)
        return super().get_optional_attr(name)

    def get_optional_type(self, name: str) -> type[TypeAttribute] | None:
        self._look_for(name)
        return super().get_optional_type(name)

    def _look_for(self, name: str) -> None:
        dialect, dot, _ = name.partition(".")
        is_new = dot and dialect not in self.registered_dialect_names
        if is_new and (plugin := plugin_dialects().get(dialect)):
            self.register_dialect(dialect, plugin.load)


@dataclass
class OpParseError(ParseError):
    """A fault in the text of an op, with a hint about the innermost op around it."""

    hint: str | None = None


class LocatingParser(Parser):
    """Gives each op the place where it was written, and each layout its one spelling."""

    def __init__(self, ctx: Context, source: str | bytes, name: str | None, first_line: int = 0):
        """Without a `name`, ops have only the locations that the text gives them."""
        text = decoded(source, name or "<text>", first_line)
        super().__init__(ctx, text, name or "<text>")
        read_escaped_utf8(self)
        self.spellings: dict[SSAValue, str] = {}
        self._file = StringAttr(name) if name else None
        self._first_line = first_line
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        depth = 0
        for mark in _BRACKETS.finditer(self.lexer.input.content):
            if mark["opening"]:
                depth += 1
            elif mark["closing"]:
                depth = max(depth - 1, 0)
            if depth > limits.NESTING:
                message = f"the input is nested too deeply: the limit is {limits.NESTING} brackets"
                self.raise_error(message, mark.start(), mark.end())
        return super().parse_module(allow_implicit_module)

    def parse_operation(self) -> Operation:
        start = self.pos
        try:
            op = super().parse_operation()
        except OpParseError:
            raise
        except ParseError as error:
            raise self._error_in_op(start, error.msg, error.span) from None
        except (DiagnosticException, Error, ValueError, OverflowError) as error:
            raise self._error_in_op(start, str(error), self._span_at(start)) from None
        except RecursionError:
            self.raise_error("the input is nested too deeply", start)
        if isinstance(op.location, UnknownLoc) and self._file is not None:
            line = self._line_of(start)
            column = start - self._line_starts[line - 1] + 1
            op.location = FileLineColLoc(
                self._file, IntAttr(self._first_line + line), IntAttr(column)
            )
        if isinstance(op, func.ReturnOp):  # the function's names go out of scope after it
            for name, values in self.ssa_values.items():
                if len(values) == 1 and not name.isdigit():
                    self.spellings[values[0]] = name
        return op

    def parse_optional_type(self) -> TypeAttribute | None:
        start = self.pos
        type = super().parse_optional_type()
        if not isinstance(type, TensorType):
            return type
        if "#ge." not in self.lexer.input.content[start : self.pos]:
            return type
        try:
            spec = spec_of(type)
        except (DiagnosticException, Error) as error:
            self.raise_error(str(error), start)
        return tensor_type(spec.laid_out(spec.layout))

    def _line_of(self, position: int) -> int:
        return bisect_right(self._line_starts, position)

    def _span_at(self, position: int) -> Span:
        return Span(position, position, self.lexer.input)

    def _error_in_op(self, start: int, message: str, span: Span[Any]) -> OpParseError:
        """With what the op at `start` is, or else which one may have been meant."""
        token = self._op_name_at(start)
        if token is None or message in REWORDED_ERRORS:
            return OpParseError(span, message)
        name = token.text.strip('"')
        try:
            kind = self.ctx.get_optional_op(name, dialect_stack=["builtin", "func"])
        except Error:  # a plugin is broken, which the message says already
            return OpParseError(token.span, message)
        if kind is None:
            return OpParseError(token.span, message, self._hint_for_unknown(name))
        has_regions = issubclass(kind, IRDLOperation) and kind.get_irdl_definition().regions
        if self._line_of(span.start) > self._line_of(start) and not has_regions:
            span = self._span_at(start)  # xDSL points at the next token, which is another op's
        return OpParseError(span, message, usage(kind))

    def _hint_for_unknown(self, name: str) -> str | None:
        close = get_close_matches(name, [op.name for op in self.ctx.loaded_ops], n=1)
        hints = [f"did you mean {x!r}?" for x in close]
        dialect, dot, _ = name.partition(".")
        if dot and dialect not in self.ctx.registered_dialect_names:
            hints.insert(
                0, f"no installed plugin has the dialect {dialect!r}: install its package."
            )
        return " ".join(hints) or None

    def _op_name_at(self, start: int) -> MLIRToken | None:
        """The token after the op's results, if that can be a name."""
        lexer = MLIRLexer(self.lexer.input)
        lexer.pos = start
        try:
            token = lexer.lex()
            while token.kind in _RESULT_TOKENS:
                token = lexer.lex()
        except ParseError:
            return None
        is_name = token.kind in (MLIRTokenKind.BARE_IDENT, MLIRTokenKind.STRING_LIT)
        return token if is_name else None


def decoded(source: str | bytes, name: str, first_line: int) -> str:
    """Without a byte order mark, and with any kind of line end as a newline."""
    if isinstance(source, str):
        return StringIO(source.removeprefix("\N{BYTE ORDER MARK}"), newline=None).read()
    try:
        return TextIOWrapper(BytesIO(source), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        # The `?` stands for the bad byte, so that the last line's length is its column.
        lines = (error.object[: error.start] + b"?").splitlines()
        where = f"{name}:{first_line + len(lines)}:{len(lines[-1].decode())}"
        hint = "save it as UTF-8; a model is read only from a file, by its name"
        raise Error(f"not UTF-8 text: {error}", where=where, hint=hint) from None


def explained(error: ParseError) -> Error:
    """xDSL's message and place, with the line that it points at and a hint."""
    span: Span[Any] = error.span
    text, location = span.input, span.get_location()
    usual_hint = "the syntax is MLIR's, as in examples/mlp.mlir"
    if not text.content.strip():
        return Error("the input is empty", where=f"{text.name}:1:1", hint=usual_hint)
    message, _, hint = error.msg.partition("\n  hint: ")
    message, hint = REWORDED_ERRORS.get(message, (message, hint))
    line = text.content[text.get_start_of_line(span.start) : text.get_end_of_line(span.start)]
    if not hint and "\x1b" in line:
        hint = "it holds a terminal's colour codes: save it again without colours"
    if not hint and isinstance(error, OpParseError):
        hint = error.hint or ""
    if len(line) <= LONGEST_QUOTED:
        message += f"\n  {line.expandtabs(1)}\n  {'^':>{location.col}}"
    return Error(message, where=str(location), hint=hint or usual_hint)


@collector_paused()
def parse(source: str | bytes, name: str = "<string>", keeps_names: bool = False) -> ModuleOp:
    """A verified module. With `keeps_names`, inputs and outputs go by their names in the text."""
    try:
        parser = LocatingParser(context(), source, name)
        module = parser.parse_module()
    except ParseError as error:
        raise explained(error) from None
    verify(module)
    if keeps_names:
        keep_names(module, parser.spellings)
    return module


def packages_for(module: ModuleOp) -> dict[str, str]:
    """Each dialect that a plugin must bring for the module's text to be read, with its package."""
    needed = {op.name.partition(".")[0]: op for op in module.walk()}
    for dialect in KNOWN_DIALECTS:
        needed.pop(dialect.name, None)
    plugins = plugin_dialects() if needed else {}
    for op in (op for dialect, op in needed.items() if dialect not in plugins):
        hint = "register its dialect through the entry point xdsl.universe, and install that"
        raise Error(f"no installed plugin defines {op.name}", where=where(op), hint=hint)
    return {dialect: plugins[dialect].package for dialect in needed}


class CachingPrinter(Printer):
    """Most of the time of printing would go to the same few types."""

    def __init__(self, stream: IO[str], locations: bool = False):
        super().__init__(stream, print_debuginfo=locations)

    def print_attribute(self, attribute: Attribute) -> None:
        if not isinstance(attribute, TensorType | RefType):
            return super().print_attribute(attribute)
        cache = cache_of(attribute)
        if "text" not in cache:
            cache["text"] = str(attribute)
        return self.print_string(cache["text"])


def show(op: Operation, locations: bool = False) -> str:
    stream = StringIO()
    CachingPrinter(stream, locations).print_op(op)
    return stream.getvalue()
