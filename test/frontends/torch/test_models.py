"""A small model with MiniLM's architecture imports with no fallback."""

import pytest
import torch

from helpers.evaluating import Evaluating
from helpers.torch_cases import TOLERANCES
from transroad.dialects import ge

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("dtype", "shapes"), [(torch.float32, [(2, 7), (3, 9), (5, 4)]), (torch.bfloat16, [(2, 7)])]
)
def test_bert(dtype, shapes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model, backend = transformers.BertModel(config).to(dtype).eval(), Evaluating(strict=True)
    compiled = backend.compile(model, fullgraph=True, dynamic=len(shapes) > 1)
    for shape in shapes:
        ids, mask = torch.randint(0, 50, shape), torch.ones(shape, dtype=torch.int64)
        mask[0, -2:] = 0
        with torch.no_grad():
            ours, theirs = (f(ids, mask).to_tuple() for f in (compiled, model))
        torch.testing.assert_close(ours, theirs, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
    [graph] = backend.graphs
    assert sum(isinstance(op, ge.AttentionOp) for op in graph.module.walk()) == 1
