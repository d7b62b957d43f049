"""Settings, the cache and the variables of a generator. Most tests share one, and its builds."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import transroad
from helpers.language_models import (
    VOCABULARY,
    assert_generates_alike,
    language_model,
    letter_tokenizer,
    prompts,
)
from transroad.generation import decoding


@pytest.fixture(scope="module")
def shared():
    model = language_model()
    with transroad.Session(strict=True) as session:
        yield session.add_generator(model, name="lm", max_length=600), model, session


@pytest.fixture
def computed(shared, monkeypatch):
    """The shape of the tokens in each run of the graph."""
    shapes, run = [], shared[0]._run_stage

    def spy(trace, tensors):
        shapes.append(tuple(tensors[0].shape))
        return run(trace, tensors)

    monkeypatch.setattr(shared[0], "_run_stage", spy)
    return shapes


class Odd(transformers.LogitsProcessor):
    def __call__(self, ids, scores):
        return scores.masked_fill(torch.arange(VOCABULARY) % 2 == 0, -torch.inf)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
        {"do_sample": True, "num_return_sequences": 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"logits_processor": [Odd()], "use_cache": False},
        {"eos_token_id": [*range(30)], "min_new_tokens": 0},
        {"cache_implementation": "static", "penalty_alpha": 0.0},
        {"stop_strings": [*"abcdefghijklm"], "tokenizer": letter_tokenizer()},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_setting_means_what_it_does_in_transformers(shared, settings):
    lm, model, _ = shared
    assert_generates_alike(lm, model, prompts(5, 8), **settings)


def test_a_generation_config_and_a_streamer(shared):
    lm, model, _ = shared
    streamed = []

    class Streamer:
        put = staticmethod(lambda tokens: streamed.extend(tokens.flatten().tolist()))
        end = staticmethod(lambda: streamed.append("end"))

    config, ids = transformers.GenerationConfig(max_new_tokens=5), prompts(4)["input_ids"]
    sequences = lm.generate(ids, generation_config=config, streamer=Streamer())
    assert torch.equal(sequences, model.generate(ids, generation_config=config))
    assert streamed == [*sequences[0].tolist(), "end"]


def test_the_generation_config_is_the_models(shared, monkeypatch):
    lm, model, _ = shared
    monkeypatch.setattr(model, "generation_config", transformers.GenerationConfig(max_new_tokens=2))
    assert lm.generate(**prompts(3)).shape == (1, 5)
    lm.generation_config = transformers.GenerationConfig(max_new_tokens=4)
    assert lm.generate(**prompts(3)).shape == model.generate(**prompts(3)).shape == (1, 7)


def test_the_error_at_the_limit_has_the_tokens_so_far(shared):
    (lm, model, _), inputs = shared, prompts(597)
    with pytest.raises(transroad.Error, match="holds 600 at most") as caught:
        lm.generate(**inputs, max_new_tokens=4, eos_token_id=None)
    assert caught.value.sequences.equal(
        model.generate(**inputs, max_new_tokens=3, eos_token_id=None)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"output_attentions": True},
        {"prompt_lookup_num_tokens": 3},
        {"guidance_scale": 2.0},
        {"cache_implementation": "paged"},
        {"inputs_embeds": torch.zeros(1, 3, 60)},
        {"max_new_token": 3},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_an_unsupported_setting_is_refused_by_name(shared, settings):
    with pytest.raises(transroad.Error, match=f"does not support {min(settings)}"):
        shared[0].generate(**prompts(3), **settings)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate("a prompt"), "takes tensors, not a str"),
        (lambda lm: lm.generate(torch.tensor([3, 4])), "not a row of tokens"),
        (lambda lm: lm.generate(torch.tensor([[3, VOCABULARY]])), "out of range"),
        (lambda lm: lm.generate(torch.tensor([[3, 4]]), torch.ones(1, 3)), "and its mask"),
        (lambda lm: lm.generate(**prompts(2, 2, 2), adapter_names=["a", "b"]), "3 prompts"),
        (lambda lm: lm(torch.tensor([[3, 4]])), "cannot be called"),
    ],
)
def test_a_bad_call_is_refused_and_spoils_nothing(shared, call, message):
    lm, model, _ = shared
    with pytest.raises(transroad.Error, match=message):
        call(lm)
    assert_generates_alike(lm, model, prompts(4))


def test_the_cache_grows_and_a_long_prompt_goes_in_chunks(shared, computed, monkeypatch):
    lm, model, _ = shared
    monkeypatch.setattr(decoding, "CHUNK", 100)
    assert_generates_alike(lm, model, prompts(253, 40))
    assert computed == [(2, 100), (2, 100), (2, 53), *[(2, 1)] * 7]
    assert lm.explain().builds <= 3


def test_a_prefix_is_computed_once_until_a_weight_is_written(shared, computed):
    lm, model, session = shared
    answer = assert_generates_alike(lm, model, prompts(9))
    longer = {"input_ids": torch.cat([answer, torch.tensor([[5, 6, 7]])], 1)}
    computed.clear()
    assert_generates_alike(lm, model, longer)
    assert computed[0] == (1, 4)

    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight.neg_()
    session.load_state_dict(model.state_dict())
    computed.clear()
    assert_generates_alike(lm, model, longer)
    assert computed[0] == (1, 20)


def test_samples_of_one_prompt_share_its_computation(shared, computed):
    shared[0].generate(**prompts(9, 9), do_sample=True, num_return_sequences=4, max_new_tokens=1)
    assert computed == [(2, 8), (8, 1)]


def test_nan_in_the_cache_goes_with_the_weights_that_made_it(shared):
    lm, model, session = shared
    norm = session.variables["model.layers.0.input_layernorm.weight"]
    norm.write(torch.full([60], torch.nan))
    lm.generate(**prompts(30), max_new_tokens=2)
    session.load_state_dict(model.state_dict())
    assert_generates_alike(lm, model, prompts(3))


def test_threads_do_not_see_each_others_tokens(shared):
    lm, model, _ = shared
    calls = [prompts(length) for length in range(3, 11)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda call: lm.generate(**call, max_new_tokens=20), calls)
    for call, result in zip(calls, results, strict=True):
        assert torch.equal(result, model.generate(**call, max_new_tokens=20))


def test_it_is_a_graph_whose_cache_is_no_state(shared):
    lm, model, session = shared
    assert session.graphs["lm"] is lm
    assert session.state_dict().keys() == model.state_dict().keys()


def test_a_file_generates_alike(shared, tmp_path):
    lm, model, session = shared
    session.save(tmp_path / "lm.transroad")
    with transroad.load(tmp_path / "lm.transroad") as loaded:
        assert loaded.graphs["lm"].max_length == lm.max_length
        for ends in (2, None, [*range(20)]):
            settings = {**prompts(6, 2, 4), "max_new_tokens": 9, "eos_token_id": ends}
            assert loaded.graphs["lm"].generate(**settings).equal(model.generate(**settings))
        assert loaded.graphs["lm"]._model is None, "a greedy search needs no transformers"
        assert_generates_alike(loaded.graphs["lm"], model, prompts(6, 2), do_sample=True)
        loaded.save(tmp_path / "again.transroad")


def test_what_cannot_generate_is_refused():
    session = transroad.Session()
    with pytest.raises(transroad.Error, match="no model of transformers that generates"):
        session.add_generator(language_model().model)
    config = transformers.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1)
    mamba = transformers.MambaForCausalLM(config)
    with pytest.raises(transroad.Error, match="not just keys and values"):
        session.add_generator(mamba)
    assert not session.variables


def test_a_hook_that_collects_is_refused():
    model, seen = language_model(num_hidden_layers=1), []
    model.lm_head.register_forward_hook(lambda module, args, result: seen.append(result))
    with pytest.raises(transroad.Error, match="writes to 'seen'"):
        transroad.Session().add_generator(model).generate(**prompts(3))


def test_a_stretching_rotary_embedding_limits_the_length():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 12, "rope_theta": 1e4}
    rope |= {"short_factor": [1.1] * 5, "long_factor": [3.0] * 5, "factor": 4.0}
    model = language_model(num_hidden_layers=1, rope_parameters=rope, max_position_embeddings=48)
    lm = transroad.Session(engine="reference").add_generator(model)
    assert_generates_alike(lm, model, prompts(4))
    assert lm.max_length == 12
