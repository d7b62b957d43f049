"""Sessions with `precision="int8"`, `"int4"` and `"fp8"`."""

import copy

import pytest
import safetensors
import torch
from torch import nn

import transroad
from transroad.runtime import SelectedRows

WORDS, WIDTH = 70, 96
ERRORS = {"int8": 0.006, "int4": 0.09, "fp8": 0.027}
"""Of normal weights, a little above what rounding must cost."""


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 100)
        self.down = nn.Parameter(torch.randn(100, WIDTH) / 10)  # summed along its first axis
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.up(self.table(ids)).tanh() @ self.down)


IDS = torch.arange(12).view(2, 6) * 5


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def built(model, *inputs, **options):
    session = transroad.Session(**options)
    return session, session.add_graph(model, example=(inputs, {}))


def loss(model, ids):
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), (ids.flatten() + 1) % WORDS)


@pytest.mark.parametrize("precision", ERRORS)
def test_without_a_master_only_codes_are_held_and_read_dequantizes(precision):
    layer, x = nn.Linear(256, 128, bias=False), torch.randn(5, 256)
    nn.init.normal_(layer.weight)
    session, graph = built(layer, x, precision=precision, keep_master=False)
    variable, (stored,) = session.variables["weight"], graph.explain().storage
    weight = variable.read()
    assert ERRORS[precision] / 2 < error(weight, layer.weight) < ERRORS[precision] * 1.1
    assert stored.error == pytest.approx(error(weight, layer.weight), rel=1e-3)
    assert stored.encoding.startswith(precision) and stored.encoding in str(graph.explain())
    share = 0.15 if precision == "int4" else 0.26
    assert stored.nbytes == session.variable_bytes < share * layer.weight.nbytes
    assert error(graph(x), x @ weight.T) < 0.01
    variable.write(weight)
    assert torch.equal(variable.read(), weight)
    assert torch.equal(variable[3:9].read(), weight[3:9])


def test_fp8_rounds_as_pytorch_does():
    layer = nn.Linear(512, 32, bias=False)
    layer.weight.data = torch.randn(32, 512) * torch.logspace(-6, 0, 512)
    layer.weight.data[:, 0] = 7.0  # so that each scale is 1 / 64
    session, _ = built(layer, torch.ones(1, 512), precision="fp8", keep_master=False)
    expected = (layer.weight * 64).to(torch.float8_e4m3fn).float() / 64
    assert torch.equal(session.variables["weight"].read(), expected)


@pytest.mark.parametrize(("precision", "keep_master"), [("int8", True), ("int4", False)])
def test_after_any_write_a_call_equals_a_fresh_sessions_with_no_build(precision, keep_master):
    options = {"precision": precision, "keep_master": keep_master}
    session, graph = built(Tied(), IDS, **options)
    new, rows = Tied().requires_grad_(False), torch.randn(2, WIDTH)
    session.load_state_dict(new.state_dict())
    session.variables["up.weight"][7:9].write(rows)
    session.variables["head.weight"].write(SelectedRows([10, 5], rows, WORDS))
    new.up.weight[7:9], new.table.weight[[10, 5]] = rows, rows
    if keep_master:
        session.variables["down"][1:3].write(rows)
        new.down[1:3] = rows
        assert all(map(torch.equal, session.state_dict().values(), new.state_dict().values()))
    assert torch.equal(graph(IDS), built(new, IDS, **options)[1](IDS))
    assert graph.explain().builds == 1


def test_a_tied_table_is_stored_once():
    session, graph = built(Tied(), IDS, precision="int8", keep_master=False)
    assert not any(x.derived for x in graph.explain().storage)
    assert session.variable_bytes < 0.4 * sum(x.nbytes for x in Tied().parameters())


def test_a_convolution_in_bfloat16():
    model = nn.Conv2d(12, 40, 3, padding=1).bfloat16()
    x = torch.randn(2, 12, 5, 6).bfloat16()
    session, graph = built(model, x, precision="int8", winograd=True)
    assert session.variables["weight"].encoding.order == (0, 2, 3, 1)
    assert error(graph(x).float(), model(x).float()) < 0.02


def test_the_most_specific_pattern_decides():
    patterns = {"up.weight": "fp8", "*": "int4", "down": None, "head.*": "bf16"}
    session, graph = built(Tied(), IDS, precision=patterns)
    found = {name: x.encoding and x.encoding.precision for name, x in session.variables.items()}
    assert {name: x for name, x in found.items() if x} == {"up.weight": "fp8"}
    derived = {x.name: x.derived for x in graph.explain().storage if x.derived}
    assert [*derived] == ["table.weight"] and "bfloat16" in derived["table.weight"][0][0]


def test_of_patterns_that_overlap_the_widest_precision_wins():
    session, _ = built(Tied(), IDS, precision={"*.weight": "int4", "up.*": None})
    assert session.variables["head.weight"].encoding and not session.variables["up.weight"].encoding


def test_patterns_that_match_nothing():
    with pytest.raises(transroad.Error, match=r"no variable matches 'up'.*\n.*whole name"):
        built(Tied(), IDS, precision={"up": "int8"})
    with pytest.warns(RuntimeWarning, match="no variable matches 'typo'"):
        built(Tied(), IDS, precision={"up.*": "int8", "typo": "int4"})


@pytest.mark.parametrize("precision", ["int2", 8, {"*": "int2"}, {0: "int8"}, ["int8"]])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(transroad.Error, match="the option precision must be"):
        transroad.Session(precision=precision)


def test_torch_compile_points_to_sessions_and_to_torchao():
    with pytest.raises(transroad.Error, match=r"(?s)Session.*torchao"):
        transroad.Backend(precision="int8")


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_refused_and_nothing_changes(bad):
    model = Tied()
    model.up.weight.data[3, 4] = bad
    session = transroad.Session(precision="int4", keep_master=False)
    graph = session.add_graph(model)
    with pytest.raises(transroad.Error, match=r"'up\.weight' cannot be quantized"):
        graph(IDS)
    assert torch.equal(session.variables["down"].read(), model.down)
    session.load_state_dict(Tied().state_dict())
    before = graph(IDS)
    with pytest.raises(transroad.Error, match="NaN or infinity"):
        session.load_state_dict(model.state_dict())
    assert torch.equal(graph(IDS), before)


def test_zero_weights_and_a_row_of_nan():
    layer, x = nn.Linear(64, 64), torch.randn(9, 64)
    layer.weight.data[:8], x[2, 5], x[4] = 0, torch.nan, 0
    y = built(layer, x, precision="int8")[1](x)
    assert torch.equal(y.isnan(), layer(x).isnan())
    assert torch.equal(y[4], layer.bias) and torch.equal(y[0, :8], layer.bias[:8])


def test_a_buffer_that_is_no_weight_is_left_alone():
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("written", torch.randn(64, 64))
            self.register_buffer("mask", torch.full((64, 64), -torch.inf).triu(1))
            self.register_buffer("transient", torch.randn(64, 64), persistent=False)

        def forward(self, x):
            return x @ self.written.add_(1) @ self.transient + self.mask[x[:, 0].long()]

    for precision in ("int8", {"*": "int8"}):
        session, _ = built(Memory(), torch.ones(2, 64), precision=precision)
        assert not any(x.encoding for x in session.variables.values())
    with pytest.raises(transroad.Error, match="'mask' cannot be quantized"):
        built(Memory(), torch.ones(2, 64), precision={"mask": "int8"})


def test_a_module_keeps_the_floats_that_the_session_has_dropped():
    model = Tied().requires_grad_(False)
    floats = copy.deepcopy(model.state_dict())
    session, _ = built(model, IDS, precision="int4", keep_master=False)
    session.add_train_step(model, loss, torch.optim.SGD([model.up.bias.requires_grad_()], 0))(IDS)
    session.load_state_dict(session.state_dict())
    torch.testing.assert_close(model.state_dict(), floats, atol=0, rtol=0)
    session.variables["down"].write(torch.zeros(100, WIDTH))
    assert not model.down.any()


def test_a_step_sees_what_evaluation_sees_and_gradients_go_straight_through():
    model = Tied()
    session, graph = built(model.eval(), IDS, precision={"*": "int4"})
    twin = copy.deepcopy(model)
    twin.load_state_dict(_dequantized(model, precision={"*": "int4"}))
    before = copy.deepcopy(model.state_dict())
    step = session.add_train_step(model.train(), loss, torch.optim.SGD(model.parameters(), 1))
    torch.testing.assert_close(loss(graph, IDS), step(IDS), rtol=1e-3, atol=0)
    loss(twin, IDS).backward()
    for name, parameter in twin.named_parameters():
        assert error(before[name] - model.state_dict()[name], parameter.grad) < 0.05
    fresh = built(copy.deepcopy(model).eval(), IDS, precision={"*": "int4"})[1]
    assert torch.equal(graph(IDS), fresh(IDS))
    with torch.no_grad():
        model.up.weight.zero_()
    assert error(graph(IDS)[0, 0], graph(IDS)[1, 1]) == 0  # the tokens no longer matter


def _dequantized(model, **options):
    return built(model, IDS, keep_master=False, **options)[0].state_dict()


def test_a_sparse_update_encodes_its_rows():
    model = nn.Embedding(WORDS, 64, sparse=True)
    session, graph = built(model.eval(), IDS, precision="int8")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    session.add_train_step(model.train(), lambda f, ids: f(ids).square().sum(), optimizer)(IDS)
    assert torch.equal(graph(IDS), built(copy.deepcopy(model), IDS, precision="int8")[1](IDS))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = Tied().requires_grad_(False)
        self.a, self.b = nn.Embedding(WORDS, 8), nn.Linear(8, WORDS)

    def forward(self, ids):
        return self.base(ids) / 10 + self.b(self.a(ids))


def test_adapters_train_on_a_base_that_has_no_master():
    model, session = Adapted(), transroad.Session(precision="int4", keep_master=False)
    base = copy.deepcopy(model.base.state_dict())
    step = session.add_train_step(model, loss, torch.optim.Adam(model.parameters(), 0.1))
    first = step(IDS)
    for _ in range(20):
        assert torch.equal(model.base.up.weight, base["up.weight"])  # it keeps its floats
        last = step(IDS)
    assert last < first / 10 and session.variables["base.up.weight"].encoding
    assert session.variables["base.up.weight"].version == 0


def test_to_train_a_variable_with_no_master_is_an_error():
    model, session = Tied(), transroad.Session(precision="int8", keep_master=False)
    step = session.add_train_step(model, loss, torch.optim.SGD(model.parameters(), 1))
    with pytest.raises(transroad.Error, match=r"(?s)cannot be trained.*keep_master=True"):
        step(IDS)
    assert not any(x.encoding for x in session.variables.values())


@pytest.mark.parametrize("keep_master", [True, False])
def test_a_saved_file_holds_codes_and_scales(tmp_path, keep_master):
    session, graph = built(Tied(), IDS, precision="int4", keep_master=keep_master)
    session.save(path := tmp_path / "model")
    with safetensors.safe_open(path, "pt") as file:
        keys, version = set(file.keys()), file.metadata()["version"]
    assert version == "2" and {"codes/up.weight", "scales/up.weight"} <= keys
    assert ("variable/up.weight" in keys) == keep_master
    loaded = transroad.load(path)
    assert torch.equal(loaded.graphs["graph0"](IDS)[0], graph(IDS))
    assert loaded.variable_bytes == session.variable_bytes
    assert all(map(torch.equal, loaded.state_dict().values(), session.state_dict().values()))
    other = transroad.load(path, precision="int8")
    other.graphs["graph0"](IDS)
    assert other.variables["up.weight"].encoding.precision == ("int8" if keep_master else "int4")


def test_the_reference_engine_has_the_same_codes():
    model = Tied()
    ours, theirs = (_dequantized(model, precision="int4", engine=x) for x in (None, "reference"))
    assert all(map(torch.equal, ours.values(), theirs.values()))
