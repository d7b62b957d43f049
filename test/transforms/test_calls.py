"""Calls keep their meaning, whether they share a body or not."""

import pytest
import torch
from xdsl.dialects.builtin import UnitAttr

import transroad
from helpers.engines import ENGINES, Comparison
from transroad.dialects import ge
from transroad.dialects.text import parse, show
from transroad.transforms.calls import inline_unlike_calls

LAYERS = """
!x = tensor<8x64xf32>
!w = tensor<64x64xf32>
ge.variable @a.w : !w
ge.variable @b.w : !w
ge.variable @c.w : !w
ge.variable @a.bias : !x
ge.variable @b.bias : !x
ge.variable @c.bias : !x
func.func @main(%x: !x, %sum: !ge.ref<!x>) -> !x {
  ge.fence
  %0 = ge.call @layer %x, %sum replacing "a." by "a." : (!x, !ge.ref<!x>) -> !x
  %1 = ge.call @layer %0, %sum replacing "a." by "b." : (!x, !ge.ref<!x>) -> !x
  %2 = ge.call @layer %1, %sum replacing "a." by "c." : (!x, !ge.ref<!x>) -> !x
  func.return %2 : !x
}
func.func private @layer(%x: !x, %sum: !ge.ref<!x>) -> !x {
  %w_ref = ge.ref @a.w : !ge.ref<!w>
  %w = ge.read %w_ref : !w
  %product = ge.matmul %x, %w : (!x, !w) -> !x
  %bias_ref = ge.ref @a.bias : !ge.ref<!x>
  %bias = ge.read %bias_ref : !x
  %exp = ge.exp %bias : !x
  %y = ge.add %product, %exp : !x
  %old = ge.read %sum : !x
  %new = ge.add %old, %y : !x
  ge.assign %sum, %new : !x
  func.return %y : !x
}"""


@pytest.mark.parametrize("where", ENGINES)
def test_each_call_has_its_own_variables(where):
    comparison = Comparison(parse(LAYERS), *where)
    for _ in range(2):  # new weights reach what is derived for each layer
        comparison.check(tolerance=1e-4)


@pytest.mark.parametrize("precision", ["int8", {"b.w": "int8"}, {"a.w": "int4", "c.w": "int4"}])
def test_layers_may_differ_in_precision(precision):
    results, x = [], torch.randn(8, 64)
    for engine in ("native", "reference"):
        torch.manual_seed(0)
        session = transroad.Session(engine=engine, precision=precision)
        graph = session.add_graph(parse(LAYERS))
        session.load_state_dict({x: torch.randn(v.shape) / 8 for x, v in session.variables.items()})
        results.append(graph(x, torch.zeros(8, 64))[0])
    torch.testing.assert_close(*results, atol=0.1, rtol=0)


@pytest.mark.parametrize(("odd", "kept"), [("b.w", ["a.", "c."]), ("a.bias", ["a."])])
def test_only_the_calls_that_a_constraint_tells_apart_are_inlined(odd, kept):
    text = LAYERS.replace("@main(", "@main(%b: !ge.ref<!x>, %c: !ge.ref<!x>, ")
    module = parse(text.replace("%0, %sum", "%0, %b").replace("%1, %sum", "%1, %c"))
    ge.declared_variables(module)[odd].fixed = UnitAttr()
    inline_unlike_calls(module)
    assert [call.by.data for call in ge.calls_in(parse(show(module)))] == kept


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("@b.w : !w", "@b.w : !w fixed", "@b.w must be declared like @a.w"),
        ('by "c."', 'by "d."', "@d.w must be declared like"),
        ("ge.fence", "%r = ge.ref @c.w : !ge.ref<!w>", "@c.w may have no other use"),
        ("ge.fence", "%s = ge.read %sum : !x", "only calls may use a ref"),
        ("ge.assign %sum", "ge.assign %bias_ref", "@layer cannot have this ge.assign"),
        ('"a." by "c."', '"b." by "c."', '@a.w does not start with "b."'),
        ("private ", "", "must be private"),
        ("@layer %1", "@layers %1", "did you mean 'layer'"),
        (
            '%1, %sum replacing "a." by "c." : (!x, !ge.ref<!x>)',
            '%1 replacing "a." by "c." : (!x)',
            "@layer is",
        ),
    ],
)
def test_a_call_that_cannot_share_its_body_is_refused(old, new, message):
    with pytest.raises(transroad.Error, match=message):
        transroad.Session().add_graph(parse(LAYERS.replace(old, new)))
