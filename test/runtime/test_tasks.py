"""The life of a task, and what a fault does to those after it."""

from contextlib import nullcontext

import pytest
import torch

import transroad
from helpers.engines import Comparison, main, threads
from helpers.graphs import Graph
from transroad.dialects.ge import compositions
from transroad.runtime.execution import tasks
from transroad.runtime.execution.frame import Frame
from transroad.support.dtypes import DType
from transroad.support.errors import Error, IndexOutOfRange


@pytest.fixture
def binding():
    """Its slots are an input and a result."""
    graph = Graph()
    model = main(graph.finish(-graph.tensor(3)))
    return Frame(model.program, model.device).bind((), [torch.ones(3)])


def kernel_task(binding, **changes):
    (good,) = binding.program.tasks
    fields = {"name": "neg", "kernel": good.kernel, "arity": 2, "reads": [0], "writes": [1]}
    return tasks.KernelTask(**fields | changes)


def assert_refused(task, binding, message):
    with pytest.raises(Error, match=message):
        task.init(binding)
    task.release()
    task.release()
    with pytest.raises(Error, match="is not initialised"):
        task.distribute(None)


def test_a_task_needs_a_model(binding):
    assert_refused(kernel_task(binding), None, "has no model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": None}, "has no kernel"),
        ({"reads": [], "writes": [], "arity": 0}, "has 0 arguments"),
        ({"reads": []}, "has 1 arguments, but its kernel takes 2"),
        ({"writes": [2]}, "none of the model's buffers"),
    ],
)
def test_an_incomplete_kernel_task_is_refused(binding, changes, message):
    assert_refused(kernel_task(binding, **changes), binding, message)


def test_other_incomplete_tasks_are_refused(binding):
    assert_refused(tasks.WaitTask(name="wait", event=0), binding, "names event 0, of 0")
    assert_refused(tasks.CopyTask(name="copy", reads=[0]), binding, "needs a source and a")
    assert_refused(tasks.HostTask(name="host", function=None), binding, "has no function")


def test_a_host_task_runs_and_has_an_id_once_distributed(binding):
    task = tasks.HostTask(name="f", number=7, writes=[1], function=lambda *_: [torch.ones(3)])
    task.init(binding)
    assert task.id == 0
    task.distribute(binding.device.current_stream())
    task.release()
    assert (task.id, binding.tensor(1).tolist()) == (7, [1, 1, 1])


def test_a_copy_leaves_the_padding_of_a_ref_zero():
    graph, form = Graph(), (DType.float32, (3, 5), "FRACTAL_NZ")
    graph.mutable_input("ref", *form).assign(graph.input("x", *form))
    Comparison(graph.finish()).check()


@pytest.mark.parametrize("context", [nullcontext, transroad.profile])
@pytest.mark.parametrize("count", [1, 3])
def test_a_fault_stops_later_native_kernels(context, count):
    graph, variables = Graph(), {"total": torch.zeros(1, 1)}
    rows = compositions.take(graph.tensor(4, 512), 0, graph.tensor(512, dtype=DType.int64))
    graph.variable("total", DType.float32, (1, 1)).assign(rows.max(1).sum(0))
    function = main(graph.finish(), variables=variables)
    table, ids = torch.ones(4, 512), torch.zeros(512, dtype=torch.int64)
    with threads(count), context():
        with pytest.raises(IndexOutOfRange):
            function([table, ids.index_fill(0, torch.tensor(500), 4)])
        assert variables["total"].item() == 0
        function([table, ids])
    assert variables["total"].item() == 512
