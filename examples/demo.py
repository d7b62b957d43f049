"""SmolLM2 generates in 8 bits, beside eager PyTorch: `python -m examples.demo`."""

import time

import transformers

import transroad

NAME, PROMPT, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M", "The capital of France is", 32


def main() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    inputs = tokenizer(PROMPT, return_tensors="pt")

    def show(label: str, generator) -> None:
        start = time.perf_counter()
        ids = generator.generate(**inputs, max_new_tokens=NEW_TOKENS, pad_token_id=0)[0]
        speed = (len(ids) - inputs["input_ids"].shape[1]) / (time.perf_counter() - start)
        print(f"\n{label}, {speed:.0f} tokens a second\n  {tokenizer.decode(ids)!r}", flush=True)

    show("Eager float32", model)
    session = transroad.Session(precision="int8", keep_master=False)
    lm = session.add_generator(model)
    show("transroad int8, with compilation", lm)
    show("transroad int8", lm)

    # The weights are still variables. This one is the embedding and the output head at once.
    france, italy = tokenizer(" France Italy").input_ids
    rows = session.variables["lm_head.weight"]
    rows[france : france + 1].write(rows[italy : italy + 1].read())
    show("After a write that makes ' France' mean ' Italy'", lm)
    print(f"\n{lm.explain().builds} builds in all, and {session.variable_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
