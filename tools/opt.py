"""`transroad-opt`: `xdsl-opt` with our dialects, passes, back ends and front ends."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import IO

from xdsl.dialects.builtin import ModuleOp
from xdsl.universe import XDSL_UNIVERSE
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException, ParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from transroad.dialects.names import Spellings, keep_names, names_kept
from transroad.dialects.stages import first_of_a_plan
from transroad.dialects.text import LocatingParser, context, decoded, explained
from transroad.dialects.verify import verify
from transroad.support import limits
from transroad.support.errors import Error, InternalError, unknown
from transroad.support.utils.collector import collector_paused
from transroad.support.utils.files import read_bytes, read_stream, write_text
from transroad.tools.arguments import DIFFERS, add_model_arguments, files_read, is_model
from transroad.tools.destinations import check_destinations
from transroad.tools.diagnostics import expectations_in, mismatches
from transroad.tools.targets import TARGETS, FreshTritonSource, TritonSource
from transroad.tools.universe import factory
from transroad.tools.watching import pass_list, run_watched
from transroad.transforms.registry import parse_passes, show_passes

_FLAGS = {
    "--list-passes": "list the passes with their options, and stop",
    "--print-pipeline": "print the passes of -p with compile spelt out, and stop",
    "--print-changed": "show standard error the IR after each pass that changes it",
    "--trace-patterns": "tell standard error which pattern fires where",
    "--bisect": "run the IR after each pass, and name the first pass that changes its results",
}


class Opt(xDSLOptMain):
    version_format = f"transroad-opt {version('transroad')}, on xDSL {{xdsl_version}}"

    def register_all_dialects(self) -> None:
        self.ctx = context()

    def register_all_frontends(self) -> None:
        self.available_frontends = {"mlir": XDSL_UNIVERSE.all_frontends["mlir"]}

    def register_all_passes(self) -> None:
        """`parse_passes` knows them."""

    def register_all_targets(self) -> None:
        self.available_targets = {"mlir": XDSL_UNIVERSE.all_targets["mlir"]}
        self.available_targets |= {kind.name: factory(kind) for kind in TARGETS}

    def register_all_arguments(self, arg_parser: ArgumentParser) -> None:
        super().register_all_arguments(arg_parser)
        arg_parser.prog = "transroad-opt"
        helps = {
            "input_file": "IR, an .onnx or .pt2 file, or a saved Session; by default stdin",
            "passes": "a pipeline, such as 'canonicalize,fuse' or 'compile{target=avx2}'",
            "verify_diagnostics": "check errors against expected-error comments, if there are any",
        }
        for action in arg_parser._actions:
            action.help = helps.get(action.dest, action.help)
        for flag, text in _FLAGS.items():
            arg_parser.add_argument(flag, action="store_true", help=text)
        text = "show standard error the IR after each run of this pass"
        arg_parser.add_argument(
            "--print-after", metavar="PASS", action="append", default=[], help=text
        )
        add_model_arguments(arg_parser)

    def setup_pipeline(self) -> None:
        self._passes = parse_passes(self.args.passes)
        names = [each.name for each in self._passes]
        for name in (x for x in self.args.print_after if x not in names):
            raise unknown("pass of this pipeline", name, names)
        is_given = self.args.input_file not in (None, "-")
        self._path = Path(self.args.input_file) if is_given else None
        self._name = self.args.input_file if is_given else "stdin"

    def run(self) -> None:
        if self.args.list_passes or self.args.print_pipeline:
            return print(pass_list() if self.args.list_passes else show_passes(self._passes))
        model = self._path if self._path and is_model(self._path) else None
        self._check_flags(model)
        self._check_destination(model)
        if model:
            from transroad.tools.opening import ir_of_file  # only this needs torch

            text = self._process(ir_of_file(model, self.args), model)
        else:
            text = self._process_text()
        if self.args.output_file in (None, "-"):
            sys.stdout.write(text)
        else:
            write_text(self.args.output_file, text)
        return None

    def get_input_stream(self) -> tuple[IO[bytes], str]:
        if self._path is None:
            return BytesIO(read_stream(sys.stdin.buffer, limits.TEXT_BYTES, "stdin")), "mlir"
        return BytesIO(read_bytes(self._name, limits.TEXT_BYTES)), "mlir"

    def _process_text(self) -> str:
        args, outputs, problems = self.args, [], []
        chunks = [
            (decoded(x.read(), self._name, line), line) for x, line in self.prepare_input()[0]
        ]
        expected = [
            expectations_in(text, self._name, line) if args.verify_diagnostics else []
            for text, line in chunks
        ]
        for (text, line), expectations in zip(chunks, expected, strict=True):
            output, error, may_fail = "", None, args.verify_diagnostics
            try:
                output = self._process_chunk(text, line)
            except ParseError as fault:
                fault.span = replace(fault.span, line_offset=line)
                error, may_fail = explained(fault), args.parsing_diagnostics
            except Error as fault:
                error = fault
            if any(expected):
                problems += mismatches(expectations, error)
            elif error and may_fail:
                output = f"{error}\n"
            elif error:
                raise error
            outputs.append(output)
        if problems:
            raise Error("\n".join(problems))
        return "// -----\n".join(outputs)

    def _process_chunk(self, text: str, first_line: int) -> str:
        parser = LocatingParser(self.ctx, text, self._name, first_line)
        with collector_paused():
            module = parser.parse_module(not self.args.no_implicit_module)
        if not self.args.disable_verify:
            verify(module)
        if self.args.bisect:
            keep_names(module, parser.spellings)
        return self._process(module, None, parser.spellings)

    def _process(self, module: ModuleOp, model: Path | None, names: Spellings | None = None) -> str:
        source = TritonSource if first_of_a_plan(module) else FreshTritonSource
        self.available_targets[source.name] = factory(source)
        results = run_watched(self.ctx, module, self._passes, self.args)
        if self.args.bisect:
            from transroad.tools.bisecting import keeps_results  # only this needs torch

            if not keeps_results(module, results, self.args, model):
                sys.exit(DIFFERS)
            return ""
        with names_kept(module, names or {}), collector_paused():
            list(results)
        return self.output_resulting_program(module)

    def _check_flags(self, model: Path | None) -> None:
        args = self.args
        if self._path and self._path.suffix.lower() in (".pt", ".pth", ".bin"):
            hint = "torch.export.save writes a .pt2 file, which has the graph too"
            raise Error(f"{self._name} is no model that this reads", hint=hint)
        if args.bisect and args.output_file not in (None, "-"):
            raise Error("--bisect writes no IR", hint="leave out -o")
        if not args.bisect and (args.weights or (not model and (args.input or args.shape))):
            hint = "give --weights, --input and --shape to transroad-run, or add --bisect"
            raise Error("nothing is run here", hint=hint)

    def _check_destination(self, model: Path | None) -> None:
        """IR may be rewritten in place. Code, or what is left after a diagnostic, would lose it."""
        args = self.args
        if args.output_file in (None, "-"):
            return
        drops_faults = args.verify_diagnostics or args.parsing_diagnostics
        sources = [*files_read(model, args)]
        if args.target != "mlir" or drops_faults:
            what = "the input, which only its own IR may replace"
            sources.append((self._path or Path("/dev/stdin"), what))
        check_destinations([Path(args.output_file)], sources)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        Opt("Runs transroad's passes and back ends on IR or on a model.", arguments).run()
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
