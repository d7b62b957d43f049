"""Edited kernels and tasks are refused, if they would give what no pass of ours can."""

import pytest
import torch

import transroad

TEXT = """
ge.symbol "n" typical 8
!t = tensor<?xf32, #ge.sizes<n>>
!buffer = !kernel.buffer<f32, s0>
kernel.func @negate(%a: !buffer) -> (%b: !buffer) pointwise [d0 < s0] sizes [s0 = 8] in_place {
  %0 = kernel.load %a at [d0] : f32
  %1 = arith.negf %0 : f32
  kernel.store %b, %1 at [d0]
}
func.func @main(%x: !t) -> !ge.ref<!t> {
  task.arena [8*n + 64]
  %p = task.alloc offset [0] : !ge.ref<!t>
  %q = task.alloc offset [4*n + 32] : !ge.ref<!t>
  %y = task.alloc : !ge.ref<!t>
  task.launch @negate %x -> %p sizes [n]
  task.launch @negate %p -> %p sizes [n]
  task.launch @negate %p -> %q sizes [n]
  task.launch @negate %q -> %y sizes [n]
  func.return %y : !ge.ref<!t>
}"""
SHORT = "%short = kernel.within at [d0, 50] : i1"
POSITIVE = "%positive = arith.cmpf ogt, %0, %1 : f32"


def test_it_runs_as_it_is(session):
    x = torch.randn(100)
    assert torch.equal(session.add_graph(transroad.parse(TEXT))(x)[0], x)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[4*n + 32]", "[0]", "%q overlaps %p"),
        ("[4*n + 32]", "[64]", "apart from the live ones"),
        ("[8*n + 64]", "[128]", "inside the arena"),
        (
            "task.launch @negate %x -> %p sizes [n]",
            "",
            "uses %p, which nothing is known to write whole",
        ),
        (
            "task.launch @negate %q -> %y sizes [n]",
            "",
            "uses %y, which nothing is known to write whole",
        ),
        ("kernel.store %b, %1 at [d0]", "", "leave some of %p"),
        ("[d0 < s0]", "[d0 < s0 - 1]", "leave some of %p"),
        ("%1 at [d0]", "%1 at [d0 floordiv 2]", "leave some of %p"),
        ("[d0 < s0]", "[d0 < s0 - s0 floordiv 50]", "leave some of %p .* {'s0': 100}"),
        ("kernel.store %b, %1", f"{SHORT}\n kernel.store %b, %1, %short", "leave some of %p"),
        ("kernel.store %b, %1", f"{POSITIVE}\n kernel.store %b, %1, %positive", "leave some of %p"),
        ("%b, %1 at [d0]", "%b, %1 at [d0 + 1]", "its buffer has 8 elements"),
        ("%a at [d0]", "%a at [s0 - 1 - d0]", "may load what another stores"),
        ("%a at [d0]", "%a at [d0 + d0 floordiv 50]", "may load what another stores"),
        ("func.return %y", "func.return %q", "%q is returned"),
    ],
)
def test_a_slip_is_refused(session, old, new, message):
    with pytest.raises(transroad.Error, match=message):
        session.add_graph(transroad.parse(TEXT.replace(old, new)))(torch.randn(100))


HALVES = """
!t = tensor<8xf32>
!buffer = !kernel.buffer<f32, 8>
kernel.func @half(%a: !buffer) -> (%b: !buffer) pointwise [d0 < 4] sizes [s0 = 0] {
  %0 = kernel.load %a at [d0 + s0] : f32
  kernel.store %b, %0 at [d0 + s0]
}
func.func @main(%x: !t, %flag: tensor<i1>) -> !ge.ref<!t> {
  %y = task.alloc : !ge.ref<!t>
  task.if @halves %flag, %x -> %y otherwise @whole outputs 1
  func.return %y : !ge.ref<!t>
}
func.func private @halves(%x: !t, %y: !ge.ref<!t>) {
  task.launch @half %x -> %y sizes [0] partial
  task.launch @half %x -> %y sizes [4] partial
  func.return
}
func.func private @whole(%x: !t, %y: !ge.ref<!t>) {
  task.copy %x -> %y
  func.return
}"""


def test_partial_launches_may_write_a_tensor_between_them(session):
    graph, x = session.add_graph(transroad.parse(HALVES)), torch.randn(8)
    assert all(torch.equal(graph(x, torch.tensor(flag))[0], x) for flag in (True, False))


@pytest.mark.parametrize(("old", "new"), [("sizes [4]", "sizes [3]"), ("task.copy %x -> %y", "")])
def test_each_branch_must_write_its_result_whole(session, old, new):
    with pytest.raises(transroad.Error, match="uses %y, which nothing is known to write whole"):
        session.add_graph(transroad.parse(HALVES.replace(old, new)))


GAPS = """
!spread = tensor<4xf32, #ge.layout<strides [2]>>
kernel.func @copy(%a: !kernel.buffer<f32, 7>) -> (%b: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %a at [2*d0] : f32
  kernel.store %b, %0 at [d0]
}
func.func @main(%x: !spread) -> tensor<4xf32> {
  %y = kernel.call @copy %x : (!spread) -> tensor<4xf32>
  func.return %y : tensor<4xf32>
}"""


def test_the_memory_between_elements_is_not_touched(session):
    x = torch.randn(8)[::2]
    assert torch.equal(session.add_graph(transroad.parse(GAPS))(x)[0], x)
    with pytest.raises(transroad.Error, match="the offset 1, which is padding"):
        session.add_graph(transroad.parse(GAPS.replace("2*d0", "d0")))


def test_an_expanded_tensor_may_have_gaps_too(session):
    text = GAPS.replace("4xf32, #ge.layout<strides [2]>", "4x4xf32, #ge.layout<strides [0, 2]>")
    with pytest.raises(transroad.Error, match="the offset 1, which is padding"):
        session.add_graph(transroad.parse(text.replace("2*d0", "d0")))


def test_a_checked_store_counts_only_where_it_is_inside(session):
    store = """%fits = kernel.check "index" at [d0 - 1, 4] : i1
      kernel.store %b, %0, %fits at [d0 - 1]"""
    with pytest.raises(transroad.Error, match="may leave some of %y"):
        session.add_graph(transroad.parse(GAPS.replace("kernel.store %b, %0 at [d0]", store)))


def test_a_partial_launch_of_any_size_counts_only_if_it_writes_all(session):
    text, x = TEXT.replace("sizes [n]", "sizes [n] partial"), torch.randn(9)
    assert torch.equal(session.add_graph(transroad.parse(text))(x)[0], x)
    with pytest.raises(transroad.Error, match="uses %p, which nothing is known to write whole"):
        session.add_graph(transroad.parse(text.replace("[d0 < s0]", "[d0 < s0 floordiv 2]")))
