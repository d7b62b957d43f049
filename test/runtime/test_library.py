import math

import pytest
import torch
from torch.testing import assert_close

from transroad.runtime.execution.library import library_function
from transroad.support.errors import Error
from transroad.support.library_call import LibraryCall, Reference

CPU = torch.device("cpu")
FIRST, SECOND, SIZE = Reference("tensor", 0), Reference("tensor", 1), Reference("size", 0)


def test_a_call_survives_json():
    call = LibraryCall([[FIRST, None], -math.inf, True, "mean"], {"n": SIZE}, [1])
    assert LibraryCall.from_json(call.to_json()) == call


def test_tensors_are_found_inside_lists():
    cat = library_function(
        "aten.cat.default", LibraryCall([[SECOND, FIRST, SECOND]]).to_json(), CPU
    )
    [result] = cat([torch.zeros(1), torch.ones(1)], [])
    assert result.tolist() == [1, 0, 1]


def test_sizes_dtypes_and_devices_are_resolved():
    options = {"dtype": Reference("torch", "int8"), "device": Reference("device", "cpu")}
    full = library_function(
        "aten.full.default", LibraryCall([[SIZE, 2], 7], options).to_json(), CPU
    )
    assert_close(full([], [3]), [torch.full((3, 2), 7, dtype=torch.int8)])


@pytest.mark.parametrize(("results", "expected"), [(None, [[1, 5], [1, 0]]), ([1], [[1, 0]])])
def test_results_are_picked_by_position(results, expected):
    sort = library_function(
        "aten.sort.default", LibraryCall([FIRST], results=results).to_json(), CPU
    )
    assert [result.tolist() for result in sort([torch.tensor([5, 1])], [])] == expected


@pytest.mark.parametrize(("results", "message"), [([2], "has 2 results"), (["x"], "cannot read")])
def test_a_result_that_is_not_there_is_an_error(results, message):
    with pytest.raises(Error, match=message):
        library_function("aten.sort.default", LibraryCall([FIRST], results=results).to_json(), CPU)(
            [torch.ones(2)], []
        )


@pytest.mark.parametrize("operator", ["aten.nothing.default", "aten.sort.nothing", "aten"])
def test_an_unknown_operator_is_an_error(operator):
    with pytest.raises(Error, match="PyTorch has no operator"):
        library_function(operator, '{"args": []}', CPU)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"args": [{"tensor": "x"}]}', '{"args": [{}]}'])
def test_malformed_arguments_are_an_error(text):
    with pytest.raises(Error, match="cannot read the arguments"):
        library_function("aten.sort.default", text, CPU)


@pytest.mark.parametrize("saved_on", ["own", "cpu", "cuda:1"])
def test_a_device_is_the_one_that_the_graph_runs_on(saved_on):
    call = LibraryCall([[2]], {"device": Reference("device", saved_on)})
    ones = library_function("aten.ones.default", call.to_json(), torch.device("meta"))
    assert ones([], [])[0].is_meta
