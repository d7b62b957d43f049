"""`DenseTensor` and `SelectedRows` in the store, and wherever a user can give a tensor."""

import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import transroad
from helpers.sessions import SIDE, integers, reader
from transroad import Error, transdata
from transroad.runtime import DenseTensor, SelectedRows, TensorMeta, copy
from transroad.support.dtypes import DType
from transroad.support.formats import named_tiling

IMAGE = torch.arange(2.0 * 17 * 3 * 5).view(2, 17, 3, 5)
dense = DenseTensor.from_torch


def image_in(format):
    return transdata(dense(IMAGE.clone(), "NCHW"), format)


def doubler(shape, layout=None, in_place=False):
    builder = transroad.GraphBuilder()
    if in_place:
        x = builder.mutable_input("x", torch.float32, shape, layout)
        x.assign(x.read() * 2)
        return builder.finish()
    return builder.finish(y=builder.input("x", torch.float32, shape, layout).transdata(None) * 2)


@pytest.fixture(params=[False, True], ids=["plain", "packed"])
def variable(request, session):
    session.add_graph(reader(a="FRACTAL_NZ" if request.param else None, b=None))
    assert bool(session.variables["a"].road) == request.param
    session.variables["a"].write(integers(SIDE * SIDE).view(SIDE, SIDE))
    return session.variables["a"]


def test_the_store_holds_dense_tensors_that_know_their_layout(variable):
    storage = variable._stored.storage
    assert storage.meta.is_tiled == bool(variable.road)
    assert storage.tensor is variable._stored.tensor
    assert_close(storage.to_logical(), variable.read())
    assert variable[3:3].read().shape == (0, SIDE)


@pytest.mark.parametrize("format", ["ND", "NHWC", "HWCN", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"])
def test_transdata_keeps_what_a_dense_tensor_means(format):
    converted = image_in(format)
    assert converted.meta.format == format
    assert_close(converted.to_torch(), transdata(IMAGE, "NCHW", format))
    assert_close(converted.to_logical(), IMAGE)
    assert_close(copy(converted).to_logical(), IMAGE)


@pytest.mark.parametrize("matrix", ["FRACTAL_NZ", "FRACTAL_ZZ"])
def test_a_matrix_format_tiles_the_logical_axes(matrix):
    packed = transdata(image_in("NHWC"), matrix)
    assert_close(packed.to_torch(), transdata(IMAGE, "ND", matrix))
    for format in ("NCHW", "NHWC", "NC1HWC0"):
        assert_close(transdata(packed, format).to_logical(), IMAGE)


def test_a_tiled_dense_tensor_needs_no_shape():
    packed = image_in("NC1HWC0")
    assert_close(transdata(packed, destination="NHWC").to_torch(), IMAGE.permute(0, 2, 3, 1))
    assert_close(transdata(packed, "NC1HWC0", "FRACTAL_Z").to_logical(), IMAGE)
    assert_close(packed.slice(1, 2).to_logical(), IMAGE[1:])
    assert_close(transdata(dense(IMAGE[0, 0, 0]), "FRACTAL_ZZ").to_logical(), IMAGE[0, 0, 0])


def test_transdata_takes_selected_rows():
    rows = SelectedRows([1], IMAGE[:1], 2)
    assert_close(transdata(rows, "NCHW", "NHWC"), rows.to_dense().permute(0, 2, 3, 1))


def test_a_graph_takes_them_in_any_format_and_position(session):
    class Sum(nn.Module):
        def forward(self, x, rest):
            rest["seen"] = x + 1
            return x + rest["parts"][0]

    graph = session.add_graph(Sum(), example=((image_in("NHWC"), {"parts": [IMAGE]}), {}))
    rows = SelectedRows([1, 1], IMAGE, 2)
    for format in ("NHWC", "NC1HWC0", "FRACTAL_Z"):
        rest = {"parts": [rows]}
        assert_close(graph(image_in(format), rest=rest), IMAGE + rows.to_dense())
        assert_close(rest["seen"], IMAGE + 1)
    assert graph.explain().builds == 1


def test_an_input_that_is_declared_with_tiles_gets_those(session):
    layout = named_tiling("NC1HWC0", 4, DType.float32)
    graph = session.add_graph(doubler(IMAGE.shape, layout))
    packed = image_in("NC1HWC0")
    for x in (packed, image_in("FRACTAL_Z"), dense(IMAGE), dense(packed.to_torch())):
        assert_close(graph(x=x)["y"], IMAGE * 2)
    with pytest.raises(Error, match=r"logical shape \[2, 18, 3, 5\]"):
        graph(dense(packed.to_torch(), "NC1HWC0", (2, 18, 3, 5)))
    session.add_graph(doubler(IMAGE.shape, layout, in_place=True))(packed)
    assert_close(packed.to_logical(), IMAGE * 2)


@pytest.mark.parametrize("is_module", [False, True])
def test_a_written_input_is_written_or_refused(session, is_module):
    class Double(nn.Module):
        def forward(self, x):
            return x.mul_(2).sum()

    graph = session.add_graph(Double() if is_module else doubler(IMAGE.shape, in_place=True))
    graph(x := image_in("NHWC"))
    assert_close(x.to_logical(), IMAGE * 2)
    for x in (image_in("NC1HWC0"), SelectedRows([0, 1], IMAGE, 2)):
        with pytest.raises(Error, match="writes to input 0, but would get a copy"):
            graph(x)


def test_a_step_takes_them(session):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, y = SelectedRows([2, 0, 2], torch.randn(3, 4), 5), torch.randn(5, 1)
    expected = (model(x.to_dense()) - y).square().mean().detach()
    step = session.add_train_step(model, lambda m, x, y: (m(x) - y).square().mean(), optimizer)
    assert_close(step(x, transdata(dense(y), "FRACTAL_NZ")), expected)


def test_a_dense_tensor_of_a_trained_parameter_stays_up_to_date(session):
    model = nn.Linear(4, 2)
    row = dense(model.weight).slice(1, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = session.add_train_step(model, lambda m, x: m(x).sum(), optimizer)
    step(torch.ones(3, 4)), step(torch.ones(3, 4))
    assert_close(row.to_torch(), session.variables["weight"][1:2].read())


def test_onnx_and_loaded_graphs_take_them(session, tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
        negate (float[N, 17, 3, 5] x) => (float[N, 17, 3, 5] y) { y = Neg(x) }"""
    graph = session.add_graph(onnx.parser.parse_model(text), "negate")
    assert_close(graph(image_in("NC1HWC0"))[0], -IMAGE)
    session.save(tmp_path / "saved")
    with transroad.load(tmp_path / "saved") as loaded:
        assert_close(loaded.graphs["negate"](x=image_in("NHWC"))[0], -IMAGE)


def test_a_dense_tensor_is_written_as_what_it_means(variable):
    value = torch.randn(SIDE, SIDE)
    variable.write(transdata(dense(value), "FRACTAL_ZZ"))
    variable[0:2].write(dense(value).slice(4, 6))
    assert_close(variable.read(), torch.cat([value[4:6], value[2:]]))


def test_selected_rows_replace_only_their_rows(variable):
    expected, value = variable.read(), torch.randn(3, SIDE, dtype=torch.float64)
    variable.write(SelectedRows([5, 1, 5], value, SIDE))
    expected[1], expected[5] = value[1], value[0] + value[2]
    variable[8:12].write(SelectedRows([3, 0], dense(value[:2]), 4))
    expected[11], expected[8] = value[0], value[1]
    variable.write(SelectedRows([], value[:0], SIDE))
    assert_close(variable.read(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "each"), [(torch.bfloat16, 1), (torch.float16, 1024)])
def test_repeated_rows_add_up_in_the_variables_precision(variable, dtype, each):
    variable.write(SelectedRows([2] * 601, torch.full((601, SIDE), each, dtype=dtype), SIDE))
    assert variable.read()[2].eq(601 * each).all()


def test_a_state_dict_of_them_is_loaded_whole_or_not_at_all(session, variable):
    before, ones = session.state_dict(), torch.ones(SIDE, SIDE)
    rows = SelectedRows([2], ones[:1], SIDE)
    with pytest.raises(Error, match="not rows of float32"):
        session.load_state_dict({"a": rows, "b": SelectedRows([0], ones[:1], SIDE + 1)})
    assert_close(session.state_dict(), before)
    session.load_state_dict({"a": rows, "b": transdata(dense(ones), "FRACTAL_NZ")})
    before["a"][2], before["b"] = 1, ones
    assert_close(session.state_dict(), before)


def test_tied_names_must_select_the_same_rows(session):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    session.add_graph(model)
    value = torch.randn(2, 2)
    first = SelectedRows([0, 1], value, 2)
    session.load_state_dict({"0.weight": first, "1.weight": SelectedRows([1, 0], value.flip(0), 2)})
    with pytest.raises(Error, match="one variable, with two values"):
        session.load_state_dict({"0.weight": first, "1.weight": SelectedRows([1, 0], value, 2)})


def changed_ids():
    rows = SelectedRows([0], torch.ones(1, SIDE), SIDE)
    rows.rows += SIDE
    return rows


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: dense(torch.ones(2, 2, 16, 16), "FRACTAL_NZ"), "hides the tensor's own sizes"),
        (lambda: dense(torch.ones(SIDE, SIDE), "NHWC"), "rank 4, not 2"),
        (lambda: DenseTensor(None, TensorMeta(torch.float32, (SIDE, SIDE))), "no memory yet"),
        (lambda: SelectedRows([0], torch.ones(1, 3), SIDE), "not rows of"),
        (lambda: SelectedRows([0], torch.ones(1, SIDE).long(), SIDE), "convert it with"),
        (changed_ids, "lies outside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_refused(session, value, message):
    session.add_graph(reader(a=None))
    with pytest.raises(Error, match=message):
        session.variables["a"].write(value())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: transdata(IMAGE, "NHWC"), "does not know its format"),
        (lambda: transdata(dense(IMAGE)), "needs a format"),
        (lambda: transdata(dense(IMAGE, "NCHW"), "NHWC", "ND"), "is in NCHW, not NHWC"),
        (lambda: transdata(image_in("NC1HWC0"), "NCHW", shape=(2, 18, 3, 5)), "omit shape"),
        (lambda: dense(torch.ones(1, 1, 2, 2, 16), "NC1HWC0", (1, 17, 2, 2)), r"is \[1, 2, 2, 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(mistake, message):
    with pytest.raises(Error, match=message):
        mistake()
