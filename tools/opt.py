"""`transroad-opt`: `xdsl-opt` with our dialects, passes and back ends, and errors of one line."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from io import BytesIO, StringIO
from pathlib import Path
from typing import IO, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.universe import Universe
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException, ParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from transroad.dialects.text import LocatingParser, context, explained
from transroad.dialects.verify import verify
from transroad.support import limits
from transroad.support.errors import Error, InternalError, unknown
from transroad.support.utils.files import read_bytes, read_stream, write_text
from transroad.tools.destinations import check_destinations
from transroad.tools.targets import TARGETS
from transroad.transforms.pipeline import PASSES
from transroad.transforms.running import blaming, verify_result

T = TypeVar("T")


def _factory(kind: T) -> Callable[[], T]:
    return lambda: kind


class _Output(StringIO):
    """Outlives xDSL's `close`, so that a file is written only once all has gone well."""

    def close(self) -> None:
        pass


class Opt(xDSLOptMain):
    version_format = f"transroad-opt {version('transroad')}, on xDSL {{xdsl_version}}"

    def register_all_dialects(self) -> None:
        self.ctx = context()

    def register_all_passes(self) -> None:
        stock = Universe.get_multiverse().all_passes
        self.available_passes = {kind.name: _factory(kind) for kind in PASSES}
        self.available_passes |= {name: stock[name] for name in ("cse", "dce")}

    def register_all_targets(self) -> None:
        self.available_targets = {"mlir": Universe.get_multiverse().all_targets["mlir"]}
        self.available_targets |= {kind.name: _factory(kind) for kind in TARGETS}

    def setup_pipeline(self) -> None:
        for spec in parse_pipeline(self.args.passes):
            if spec.name not in self.available_passes:
                raise unknown("pass", spec.name, self.available_passes)
        super().setup_pipeline()  # type: ignore[no-untyped-call]
        stock = self.pipeline.callback

        def between(before: ModulePass | None, module: ModuleOp, after: ModulePass | None) -> None:
            if before and not self.args.disable_verify:
                verify_result(module)
            if stock:
                stock(before, module, after)

        self.pipeline = replace(self.pipeline, callback=between)

    def get_input_stream(self) -> tuple[IO[bytes], str]:
        if self.args.input_file == "-":
            self.args.input_file = None
        if self.args.input_file is None:
            return BytesIO(read_stream(sys.stdin.buffer, limits.TEXT_BYTES, "stdin")), "mlir"
        return BytesIO(read_bytes(self.args.input_file, limits.TEXT_BYTES)), "mlir"

    def parse_chunk(self, chunk: IO[bytes], file_extension: str, start_offset: int = 0) -> ModuleOp:
        name = self.args.input_file or "stdin"
        parser = LocatingParser(self.ctx, chunk.read(), name, start_offset)
        module = parser.parse_module(not self.args.no_implicit_module)
        if not self.args.disable_verify:
            with self._as_diagnostic():
                verify(module)
        return module

    def apply_passes(self, prog: ModuleOp) -> None:
        suspects = [] if self.args.disable_verify else list(self.pipeline.passes)
        with self._as_diagnostic(), blaming(prog, suspects):
            super().apply_passes(prog)

    @contextmanager
    def _as_diagnostic(self) -> Iterator[None]:
        """`--verify-diagnostics` knows only xDSL's exceptions."""
        try:
            yield
        except Error as error:
            raise DiagnosticException(str(error)) from None

    def prepare_output(self) -> IO[str]:
        self._output = sys.stdout if self.args.output_file in (None, "-") else _Output()
        return self._output

    def _check_destination(self) -> None:
        """IR may be rewritten in place. Code, or what is left after a diagnostic, would lose it."""
        args = self.args
        keeps_ir = args.target == "mlir" and not (
            args.verify_diagnostics or args.parsing_diagnostics
        )
        if args.output_file not in (None, "-") and not keeps_ir:
            source = "/dev/stdin" if args.input_file in (None, "-") else args.input_file
            what = "the input, which only its own IR may replace"
            check_destinations([Path(args.output_file)], [(Path(source), what)])

    def run(self) -> None:
        self._check_destination()
        super().run()  # type: ignore[no-untyped-call]
        if isinstance(self._output, _Output):
            write_text(self.args.output_file, self._output.getvalue())


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        Opt("Runs transroad's passes and back ends on a file of IR.", arguments).run()
    except ParseError as error:
        sys.exit(f"transroad-opt: error: {explained(error)}")
    except (Error, DiagnosticException, ArgSpecParseError, OSError, ValueError) as error:
        sys.exit(f"transroad-opt: error: {str(error).strip()}")
    except RecursionError:
        sys.exit("transroad-opt: error: the input is nested too deeply")
    except InternalError as error:
        sys.exit(f"transroad-opt: internal error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
