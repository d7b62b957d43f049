"""IR from text."""

from xdsl.dialects.builtin import ModuleOp

from transroad.dialects.text import parse as parse_text
from transroad.support.errors import Error


def parse(text: str | bytes) -> ModuleOp:
    """A verified module, from any point of the pipeline, which `add_graph` takes.

    `str(module)` is its text again.
    """
    if not isinstance(text, str | bytes):
        hint = "give str(module), or the contents of a file"
        raise Error(f"parse takes text, not a {type(text).__name__}", hint=hint)
    return parse_text(text, keeps_names=True)
