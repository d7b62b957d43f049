"""A chat with SmolLM2 in 8 bits: `python -m examples.chat`. An empty line ends it."""

from collections.abc import Iterable

import transformers

import transroad

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chat(model, tokenizer, questions: Iterable[str], new_tokens: int = 200) -> list[dict]:
    lm = transroad.Session(precision="int8", keep_master=False).add_generator(model)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        # The earlier turns are in the cache, so only the new one is computed.
        sequences = lm.generate(**inputs, max_new_tokens=new_tokens, streamer=streamer)
        answer = sequences[0, inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(answer, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})
    return messages


if __name__ == "__main__":
    chat(
        transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"),
        transformers.AutoTokenizer.from_pretrained(NAME),
        iter(lambda: input("> "), ""),
    )
