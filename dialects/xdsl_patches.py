"""All that works around xDSL, or uses its private parts.

Each has a test in test/dialects/test_xdsl_patches.py that fails once xDSL makes it needless.
"""

from contextlib import suppress
from typing import Any

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.parser import Parser
from xdsl.utils.lexer import Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind, StringLiteral

REWORDED_ERRORS = {
    " in block definition": ("expected an op, or the } that ends this body", ""),
    "Expected suffix identifier after {first_char}": (
        "expected a name after this character",
        "a comment starts with //",
    ),
}
"""For each message of xDSL's that is not a whole sentence, a message and a hint."""


class _Utf8Lexer(MLIRLexer):
    def _lex_string_literal(self, start_pos: int) -> MLIRToken:
        token = super()._lex_string_literal(start_pos)
        if token.kind is MLIRTokenKind.BYTES_LIT and isinstance(token.span, StringLiteral):
            with suppress(UnicodeDecodeError):
                token.span.bytes_contents.decode()
                return Token(MLIRTokenKind.STRING_LIT, token.span)
        return token


def read_escaped_utf8(parser: Parser) -> None:
    """xDSL prints an accent as escapes, and then reads such a string back as bytes.

    A parser makes its own lexer, and offers no way to give it another.
    """
    parser.lexer.__class__ = _Utf8Lexer


def cache_of(attribute: Attribute) -> dict[str, Any]:
    """Where to keep what is derived from an attribute, which is frozen.

    A dict keyed by the attribute would be slow, since xDSL hashes it afresh on each lookup.
    """
    return vars(attribute)


def notes_on(op: Operation) -> dict[str, Any]:
    """Where to keep what belongs to this very op, and neither prints nor goes into a clone."""
    return vars(op)


def restore_name_hint(value: SSAValue, hint: str | None) -> None:
    """xDSL's setter drops a suffix such as `_1`, even from a hint that it has accepted before."""
    value._name = hint
