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


def test_it_runs_as_it_is(session):
    x = torch.randn(100)
    assert torch.equal(session.add_graph(transroad.parse(TEXT))(x)[0], x)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[4*n + 32]", "[0]", "%q overlaps %p"),
        ("[4*n + 32]", "[64]", "apart from the live ones"),
        ("[8*n + 64]", "[128]", "inside the arena"),
        ("task.launch @negate %x -> %p sizes [n]", "", "uses %p, which nothing has written"),
        ("task.launch @negate %q -> %y sizes [n]", "", "uses %y, which nothing has written"),
        ("kernel.store %b, %1 at [d0]", "", "leaves some of %p"),
        ("[d0 < s0]", "[d0 < s0 - 1]", "leaves some of %p"),
        ("%1 at [d0]", "%1 at [d0 floordiv 2]", "leaves some of %p"),
        ("%a at [d0]", "%a at [s0 - 1 - d0]", "may load what another stores"),
        ("%a at [d0]", "%a at [d0 + d0 floordiv 50]", "may load what another stores"),
        ("func.return %y", "func.return %q", "%q is returned"),
    ],
)
def test_a_slip_is_refused(session, old, new, message):
    with pytest.raises(transroad.Error, match=message):
        session.add_graph(transroad.parse(TEXT.replace(old, new)))(torch.randn(100))
