"""TRL's GRPO trainer, with rollouts from a Session in 8 bits: `python -m examples.trl_rollouts`."""

import tempfile

import datasets
import torch
import transformers
import trl

import transroad
from examples.grpo import NAME, PROMPTS, with_lora


def rollout_func_for(model, tokenizer):
    session = transroad.Session(precision="int8", keep_master=False)
    lm = session.add_generator(model)

    def rollout_func(prompts: list[str], trainer: trl.GRPOTrainer) -> dict[str, list]:
        """The trainer has repeated each prompt, and the generator computes it once."""
        trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
        session.load_state_dict(trained, strict=False)
        inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
        result = lm.generate(
            **inputs,
            do_sample=True,
            top_k=0,
            temperature=trainer.args.temperature,
            max_new_tokens=trainer.args.max_completion_length,
            pad_token_id=tokenizer.pad_token_id,
            return_dict_in_generate=True,
            output_scores=True,
        )
        tokens = result.sequences[:, inputs["input_ids"].shape[1] :]
        scores = torch.stack(result.scores, 1).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        is_end = tokens == tokenizer.eos_token_id
        is_kept = is_end.cumsum(1) - is_end.long() == 0
        return {
            "prompt_ids": _rows(inputs["input_ids"], inputs["attention_mask"].bool()),
            "completion_ids": _rows(tokens, is_kept),
            "logprobs": _rows(scores, is_kept),
        }

    return rollout_func


def _rows(values: torch.Tensor, is_kept: torch.Tensor) -> list[list]:
    return [row[mask].tolist() for row, mask in zip(values, is_kept, strict=True)]


def digits(completions: list[str], **_) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def train(model, tokenizer, folder: str, steps: int = 20) -> trl.GRPOTrainer:
    model = with_lora(model)
    settings = trl.GRPOConfig(
        folder,
        max_steps=steps,
        learning_rate=1e-3,
        num_generations=4,
        max_completion_length=16,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
    )
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=digits,
        args=settings,
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer,
        rollout_func=rollout_func_for(model, tokenizer),
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    with tempfile.TemporaryDirectory() as folder:
        train(
            transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"),
            tokenizer,
            folder,
        )
