"""The builder's layers mean what `torch.nn.functional`'s do."""

import pytest
import torch
from torch.nn import functional

import transroad

IMAGE, ROWS = (2, 6, 9, 8), (3, 5)
ACTIVATIONS = ["relu", "leaky_relu", "gelu", "silu", "sigmoid"]
CASES = [
    *((name, getattr(functional, name), [ROWS], {}) for name in ACTIVATIONS),
    *((name, getattr(torch, name), [ROWS], {}) for name in ("tanh", "exp", "log", "sqrt")),
    ("softmax", lambda x: x.softmax(-1), [ROWS], {}),
    ("linear", functional.linear, [ROWS, (4, 5), (4,)], {}),
    ("layer_norm", lambda x, w, b: functional.layer_norm(x, [5], w, b), [ROWS, (5,), (5,)], {}),
    ("conv", functional.conv1d, [(2, 3, 9), (4, 3, 2)], {"dilation": 2}),
    ("conv", functional.conv2d, [IMAGE, (4, 3, 3, 2), (4,)], {"stride": (2, 1), "groups": 2}),
    ("conv", functional.conv3d, [(1, 2, 4, 4, 4), (3, 2, 3, 3, 3)], {"padding": 1}),
    ("max_pool", lambda x, size: functional.max_pool2d(x, size), [IMAGE], {"size": 2}),
    (
        "avg_pool",
        lambda x, size, **more: functional.avg_pool2d(x, size, **more),
        [IMAGE],
        {"size": 3, "stride": 2, "padding": 1},
    ),
]


@pytest.mark.parametrize(("name", "eager", "shapes", "settings"), CASES, ids=[x[0] for x in CASES])
def test_a_layer(session, name, eager, shapes, settings):
    build, tensors = transroad.GraphBuilder(), [torch.randn(shape) for shape in shapes]
    values = [build.input(f"x{n}", torch.float32, shape) for n, shape in enumerate(shapes)]
    (found,) = session.add_graph(build.finish(getattr(build, name)(*values, **settings)))(*tensors)
    torch.testing.assert_close(found, eager(*tensors, **settings), equal_nan=True)


def test_reshape_takes_sizes_as_torch_does():
    x = transroad.GraphBuilder().input("x", torch.float32, (2, 3, 4))
    shapes = [y.shape for y in (x.reshape(24), x.reshape(-1, 4), x.reshape((4, -1)))]
    assert shapes == [(24,), (6, 4), (4, 6)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda build, x: build.conv(x, x.reshape(6, 2, 9, 8)), "cannot convolve"),
        (lambda build, x: build.max_pool(x, 10), "does not fit"),
        (lambda build, x: build.avg_pool(x, 2, stride=0), "the stride is a whole number"),
    ],
)
def test_bad_arguments(call, message):
    build = transroad.GraphBuilder()
    with pytest.raises(transroad.Error, match=message):
        call(build, build.input("x", torch.float32, IMAGE))
