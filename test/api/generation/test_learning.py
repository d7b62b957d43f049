"""A generator and a training step on the same variables, and peft's adapters."""

import peft
import peft.helpers
import pytest
import torch

import transroad
from helpers.language_models import assert_generates_alike, language_model, prompts


def with_adapters(**options):
    first = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(language_model(), first)
    other = peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model.add_adapter("other", other)
    return model.eval()


def log_probabilities(model, sequences, start):
    logits = model(sequences[:, :-1], use_cache=False).logits[:, start - 1 :]
    return logits.log_softmax(-1).gather(-1, sequences[:, start:, None])[..., 0]


def test_adapters_switch_with_no_build(tmp_path):
    model, inputs, session = with_adapters(), prompts(5, 5, 3), transroad.Session()
    lm = session.add_generator(model, name="lm")
    first = assert_generates_alike(lm, model, inputs)
    builds = lm.explain().builds
    model.set_adapter("other")
    assert not torch.equal(first, assert_generates_alike(lm, model, inputs))
    with model.disable_adapter():
        assert_generates_alike(lm, model, inputs)
    by_row = {"adapter_names": ["default", "__base__", "other"]}
    assert_generates_alike(lm, model, inputs, **by_row)
    assert lm.explain().builds == builds
    with pytest.raises(transroad.Error, match="unknown adapter 'others'"):
        lm.generate(**inputs, adapter_names=["others"])

    with (
        peft.helpers.rescale_adapter_scale(model, 0.3),
        pytest.raises(transroad.Error, match="scaled"),
    ):
        lm.generate(**inputs)
    model.merge_adapter()
    with pytest.raises(transroad.Error, match="have been merged"):
        lm.generate(**inputs)
    model.unmerge_adapter()

    session.save(tmp_path / "lm.transroad")
    loaded = transroad.load(tmp_path / "lm.transroad").graphs["lm"]
    assert_generates_alike(loaded, model, inputs)
    assert_generates_alike(loaded, model, inputs, **by_row)


@pytest.mark.slow
def test_other_adapters_run_as_they_were_and_refuse_a_switch():
    model = with_adapters(use_dora=True)
    lm = transroad.Session(engine="reference").add_generator(model)
    assert_generates_alike(lm, model, prompts(5))
    model.set_adapter("other")
    with pytest.raises(transroad.Error, match=r"cannot switch to \['other'\]"):
        lm.generate(**prompts(5))


@pytest.mark.parametrize(
    ("precision", "tolerance"), [pytest.param(None, 1e-4, marks=pytest.mark.slow), ("int8", 1e-2)]
)
def test_the_next_call_sees_a_step_and_agrees_with_it(precision, tolerance):
    model = language_model(num_hidden_layers=1).train()
    session, inputs = transroad.Session(precision=precision), prompts(4, 4)
    lm = session.add_generator(model)

    def loss_fn(model, sequences):
        each = log_probabilities(model, sequences, 4)
        return each.mean(), each

    step = session.add_train_step(model, loss_fn, torch.optim.SGD(model.parameters(), 1.0))
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True}
    seen = []
    for _ in range(3):
        result = lm.generate(**inputs, **settings, return_dict_in_generate=True)
        logits = torch.stack(result.logits, 1).log_softmax(-1)
        sampled = logits.gather(-1, result.sequences[:, 4:, None])[..., 0]
        torch.testing.assert_close(step(result.sequences)[1], sampled, atol=tolerance, rtol=0)
        seen.append((result.sequences.tolist(), lm.explain().builds + step.explain().builds))
    assert seen[0][0] != seen[1][0]
    assert seen[1][1] == seen[2][1]
