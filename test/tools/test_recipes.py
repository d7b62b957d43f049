"""The examples that generate, on a small model."""

import re
from pathlib import Path

from examples import chat, grpo
from helpers.language_models import language_model, letter_tokenizer

SMALL = {"num_hidden_layers": 1}


def test_examples_import_no_benchmark():
    paths = Path(grpo.__file__).parent.rglob("*.py")
    assert [x.name for x in paths if re.search(r"(from|import) benchmarks", x.read_text())] == []


def test_chat(capsys):
    messages = chat.chat(language_model(**SMALL), letter_tokenizer(), ["Hello", "Why?"], 6)
    assert [x["role"] for x in messages] == ["user", "assistant"] * 2
    assert all(x["content"] in capsys.readouterr().out for x in messages[-1:])


def test_grpo_raises_its_reward_and_stops_building():
    model = grpo.with_lora(language_model(**SMALL))
    prompts = letter_tokenizer()(["ab", "cde"], padding=True, return_tensors="pt")
    lm, step = grpo.in_a_session(model)
    step.optimizer.param_groups[0]["lr"] = 0.02
    rounds = grpo.rounds(lm.generate, step, prompts, lambda ids: (ids < 30).float().mean(1))
    first = next(rounds) + next(rounds)
    builds = lm.explain().builds, step.explain().builds
    rewards = [next(rounds) for _ in range(25)]
    assert sum(rewards[-2:]) > first + 0.1
    assert (lm.explain().builds, step.explain().builds) == builds


def test_trl_trains_on_the_rollouts(tmp_path):
    from examples import trl_rollouts

    trainer = trl_rollouts.train(language_model(**SMALL), letter_tokenizer(), tmp_path, steps=2)
    assert trainer.state.global_step == 2
    assert any(x.any() for name, x in trainer.model.named_parameters() if "lora_B" in name)
