"""Damaged files. The only outcomes are a result and a `transroad.Error`."""

import json
import random
import re
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import onnx
import torch

import transroad
from fuzzing.graphs import showing
from helpers import archives, onnx_cases
from helpers.guard_pages import guard_bands
from helpers.random_graphs import RandomGraph
from transroad.dialects.text import parse, show
from transroad.engine.native import NativeEngine
from transroad.support.formats import FORMATS
from transroad.support.index import evaluate, product
from transroad.support.target import AVX2
from transroad.tools.opening import open_file
from transroad.tools.tensor_files import seeded_inputs
from transroad.transforms.pipeline import graph_passes, lowering_passes
from transroad.transforms.running import run_passes

TESTS = Path(__file__).parents[1]
NUMBERS = (0, 1, -1, 2, 3, 7, 16, -5, 1 << 31, 1 << 40, (1 << 63) - 1, -(1 << 63))
TOKEN = re.compile(r'\d+|[%@#!]?[a-wyzA-Z_][\w.]*|%\d+|"[^"\n]*"|\s+|.', re.DOTALL)
MOST_ELEMENTS = 1 << 20


def _choices(seed, steps):
    """A source of choices for each change. Most files get one, so that they get further."""
    return [random.Random(f"{seed} {step}") for step in steps[: random.Random(seed).choice([1, 3])]]


def _kind(token):
    return "0" if token.isdigit() else token[0] if not token[0].isalpha() else "." in token


def damaged_text(text, chance):
    if not (tokens := TOKEN.findall(text)):
        return text
    solid = [at for at, token in enumerate(tokens) if not token.isspace()] or [0]
    at, lines = chance.choice(solid), text.splitlines(keepends=True)
    match chance.randrange(10):
        case 0:
            del tokens[at : at + chance.choice([1, 1, 3, 1 << 20])]
        case 1:
            tokens.insert(at, chance.choice([*tokens, "\0", "é", "-", "?", "1e999", "1" * 30]))
        case 2:
            line = lines.pop(chance.randrange(len(lines)))
            for _ in range(chance.randrange(3)):
                lines.insert(chance.randint(0, len(lines)), line)
            return "".join(lines)
        case 3 | 4 if numbers := [at for at in solid if tokens[at].isdigit()]:
            tokens[chance.choice(numbers)] = str(chance.choice(NUMBERS))
        case 5 | 6:  # everywhere, so that types still agree
            old = tokens[at]
            new = chance.choice(
                [x for x in (*tokens, *map(str, NUMBERS)) if _kind(x) == _kind(old)]
            )
            return "".join(new if token == old else token for token in tokens)
        case _:
            tokens[at] = chance.choice([x for x in tokens if _kind(x) == _kind(tokens[at])])
    return "".join(tokens)


@contextmanager
def _scratch(name):
    with TemporaryDirectory() as folder:
        yield Path(folder, name)


def _modest(engine, functions, compile=NativeEngine.compile_kernels):
    """A damaged size can make a valid graph that would run for days."""
    if any(x.hint(*x.domain) > MOST_ELEMENTS << 8 for x in functions):
        raise transroad.Error("that is too much work for a test")
    return compile(engine, functions)


@mock.patch.object(NativeEngine, "compile_kernels", _modest)
def _run(path, seed, graph=None):
    """As `transroad-run` does, but between guard pages."""
    with suppress(transroad.Error), guard_bands(seed) as guard:
        opened = open_file(path, graph, "cpu")
        with opened.session:
            sizes, specs = opened.expected.size_hints, opened.expected.specs.values()
            if all(evaluate(product(x.shape), sizes) <= MOST_ELEMENTS for x in specs):
                inputs = seeded_inputs([], opened.expected).items()
                opened.run({name: guard(x.flatten()).view(x.shape) for name, x in inputs})


@cache
def _lit_texts():
    texts = (path.read_text() for path in sorted(TESTS.glob("dialects/*.mlir")))
    return [re.sub("//.*", "", part) for text in texts for part in text.split("// -----")]


@cache
def _graph_text(number, is_lowered):
    module = RandomGraph(number).module
    run_passes(module, [*graph_passes(AVX2), *lowering_passes(AVX2, 2)] * is_lowered)
    return show(module)


def check_ir(seed, steps):
    chance = random.Random(seed)
    text = chance.choice(_lit_texts())
    if chance.random() < 0.8:
        text = _graph_text(chance.randrange(400), chance.random() < 0.1)
    for each in _choices(seed, steps):
        text = damaged_text(text, each)
    with showing(lambda: text), suppress(transroad.Error), _scratch("graph.mlir") as path:
        printed = show(parse(text))
        with showing(lambda: "as it is printed"):
            assert _parses(printed)
        path.write_text(text)
        _run(path, seed)


def _parses(text):
    with suppress(transroad.Error):
        return parse(text) is not None
    return False


def check_layout(seed, steps):
    chance = random.Random(seed)
    shape = chance.choices([0, 1, 3, 17], [1, 3, 5, 5], k=chance.choice([1, 2, 4, 4, 5]))
    name = chance.choice([*FORMATS, "d1 floordiv 16, d0, d1 mod 16", "strides [1, 64]"])
    for each in _choices(seed, steps)[1:] or _choices(seed, steps)[: chance.randrange(2)]:
        name = damaged_text(name.replace("C", " C "), each).replace(" C ", "C")
    with showing(lambda: f"{name!r} for {shape}"):
        with suppress(transroad.Error):
            type = f"tensor<{''.join(f'{n}x' for n in shape)}f32, #ge.layout<{name}>>"
            assert _parses(show(parse(f"func.func @f(%x: {type}) {{ func.return }}")))
        with suppress(transroad.Error):
            x = torch.randn(shape)
            packed = transroad.transdata(x, "ND", name)
            assert transroad.transdata(packed, name, "ND", shape=shape).equal(x)


def _damaged_json(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.1:
            del value[key]
        else:
            value[key] = _damaged_json(value[key], chance)
        return value
    names = "", "x", "weight", "bias", "ir/0", "variable/bias"
    return chance.choice([*NUMBERS, *names, None, True, 0.5, [], {}, [value], ["x"], ["weight"]])


def _damaged_bytes(data, chance):
    at, count = chance.randint(0, len(data)), chance.choice([0, 1, 1, 1, 8, 1 << 30])
    return data[:at] + chance.randbytes(chance.choice([0, 1, 1, 1])) + data[at + count :]


@cache
def _saved(is_sparse, accumulate, precision=None):
    """A Session with a graph and a training step: its bytes, manifest and tensors."""
    torch.manual_seed(0)
    model, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    if is_sparse:
        model, x = torch.nn.Embedding(9, 2, sparse=True), torch.arange(4)
    options = {}
    if precision:
        model.weight.requires_grad_(False)
        options = {"precision": {"weight": precision}, "keep_master": False}
    with transroad.Session(**options) as session, _scratch("saved") as path:
        session.add_graph(model, "graph", example=((x,), {}))
        optimizer = torch.optim.Adam(model.parameters())
        session.add_train_step(
            model, lambda model, x: model(x).sum(), optimizer, "step", accumulate=accumulate
        )(x)
        session.save(path)
        manifest, tensors = archives.read(path)
        return path.read_bytes(), json.dumps(manifest), {k: x.clone() for k, x in tensors.items()}


def check_saved(seed, steps):
    """Most changes come with new checksums, as they would from another writer."""
    chance = random.Random(seed)
    data, text, tensors = _saved(
        *chance.choice([(False, 1), (False, 2), (True, 1), (False, 1, "int4")])
    )
    manifest, tensors = json.loads(text), dict(tensors)
    with _scratch("saved") as path, showing(lambda: json.dumps(manifest)):
        for each in _choices(seed, steps):
            key = each.choice(sorted(tensors))
            if each.random() < 0.7:
                part = each.choice([*sorted(manifest), "graphs"])
                manifest[part] = _damaged_json(manifest[part], each)
            elif key.startswith("ir/"):
                ir = damaged_text(bytes(tensors[key].tolist()).decode(), each)
                tensors[key] = torch.tensor(list(ir.encode()), dtype=torch.uint8)
            else:
                tensors[key] = each.choice([tensors[key].double(), tensors[key][None]]).clone()
        archives.write(path, manifest, tensors)
        if chance.random() < 0.3:
            path.write_bytes(_damaged_bytes(data, _choices(seed, steps)[0]))
        _run(path, seed, chance.choice(["graph", "step"]))


def _damage_message(message, chance):
    """Changes one field, somewhere inside a protobuf message."""
    if not (fields := [x for x in message.ListFields() if "doc" not in x[0].name]):
        return
    field, value = chance.choice(fields + [x for x in fields if x[0].message_type] * 2)
    is_list = not isinstance(value, str | bytes) and hasattr(value, "__len__")
    at = chance.randrange(len(value)) if is_list else None
    old = value[at] if is_list else value
    if chance.random() < 0.1:
        value.pop(at) if is_list else message.ClearField(field.name)
    elif field.message_type:
        _damage_message(old, chance)
    else:
        others = {
            int: [*NUMBERS, 4, 5, 6, 9, 10, 11],
            float: [0.0, -1.0, 1e30, float("nan")],
            str: ["", "x", "y", "axis", "Add", "Conv", "Reshape", "Gather", "Slice", "Pad"],
            bytes: [b"", b"\xff", _damaged_bytes(old, chance) if type(old) is bytes else b""],
        }
        with suppress(ValueError):  # out of the field's range
            new = chance.choice(others[type(old)])
            value.__setitem__(at, new) if is_list else setattr(message, field.name, new)


def _with_latin_name(data, chance):
    """A name that is not UTF-8, wherever it stands. Its length comes before it."""
    found = re.findall(rb"([\x01-\x1f])(\w+)", data)
    names = [size + text[: size[0]] for size, text in found if len(text) >= size[0]]
    name = chance.choice(names or [b"\x01x"])
    return data.replace(name, name[:-1] + b"\xe9")


@cache
def _onnx_cases():
    cases = onnx_cases.cases().values()
    return [x for x in cases if len(x.model.graph.node) < 6 and x.model.ByteSize() < 5000]


def check_onnx(seed, steps):
    chance = random.Random(seed)
    case, model = chance.choice(_onnx_cases()), onnx.ModelProto()
    model.CopyFrom(case.model)
    for input, value in list(zip(model.graph.input, case.data_sets[0][0], strict=True))[1:]:
        if chance.random() < 0.7:  # so that shapes, axes and indices can be damaged too
            is_proto = isinstance(value, onnx.TensorProto)
            model.graph.initializer.append(
                value if is_proto else onnx.numpy_helper.from_array(value)
            )
            model.graph.initializer[-1].name = input.name
    for each in _choices(seed, steps):
        _damage_message(model if each.random() < 0.1 else model.graph, each)
    data = model.SerializeToString()
    if chance.random() < 0.1:
        data = _with_latin_name(data, chance)
    with _scratch("model.onnx") as path, showing(lambda: f"{case.name}:\n{str(model)[:3000]}"):
        path.write_bytes(_damaged_bytes(data, chance) if chance.random() < 0.1 else data)
        _run(path, seed)
