"""Small models of transformers, with odd sizes and weights large enough for clear winners."""

import string

import tokenizers
import torch
import transformers

VOCABULARY = 101
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_PLAIN = {"hidden_size": 60, "num_hidden_layers": 2, "num_attention_heads": 6}
_LLAMA = _PLAIN | {"intermediate_size": 70, "num_key_value_heads": 2}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SLIDING |= {"num_hidden_layers": 4, "head_dim": 14}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 36}
_BART = {"d_model": 36, "encoder_layers": 1, "decoder_layers": 2}
_BART |= {"encoder_attention_heads": 3, "decoder_attention_heads": 3}
_BART |= {"encoder_ffn_dim": 50, "decoder_ffn_dim": 50, "decoder_start_token_id": 1}

DECODERS = {
    "llama": _LLAMA,
    "gpt2": _PLAIN,
    "gemma3_text": _LLAMA | _SLIDING,
    "gpt_neo": _PLAIN | {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "mistral": _LLAMA | {"sliding_window": 4},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 18},
    "gemma2": _LLAMA | _SLIDING,
    "phi": _LLAMA | {"partial_rotary_factor": 0.4},
    "phi3": _LLAMA,
    "gpt_neox": _PLAIN | {"intermediate_size": 70, "rotary_pct": 0.4},
    "opt": _PLAIN | {"ffn_dim": 70, "word_embed_proj_dim": 60},
    "bloom": _PLAIN,
    "falcon": _PLAIN,
    "gptj": _PLAIN | {"rotary_dim": 4},
    "mpt": _PLAIN,
    "gpt_bigcode": _PLAIN,
    "olmo2": _LLAMA,
    "starcoder2": _LLAMA | {"sliding_window": 6},
    "cohere": _LLAMA,
    "mixtral": _LLAMA | {"num_local_experts": 3, "intermediate_size": 72},
    "qwen2_moe": _LLAMA | _EXPERTS | {"shared_expert_intermediate_size": 50},
    "qwen3_moe": _LLAMA | _EXPERTS,
}
ENCODER_DECODERS = {
    "t5": {"d_model": 36, "d_kv": 10, "d_ff": 50, "num_layers": 2, "num_heads": 3}
    | {"decoder_start_token_id": 0},
    "bart": _BART,
    "whisper": _BART
    | {"num_mel_bins": 7, "max_source_positions": 15, "begin_suppress_tokens": None},
}


def language_model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    settings = _COMMON | (DECODERS | ENCODER_DECODERS)[kind] | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    auto = transformers.AutoModelForCausalLM
    if kind in ENCODER_DECODERS:
        auto = transformers.AutoModelForSeq2SeqLM
    if kind == "whisper":
        auto = transformers.AutoModelForSpeechSeq2Seq
    model = auto.from_config(config).eval()
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.2)
    return model


def letter_tokenizer():
    """It has a token for each printable character, and a template for chats."""
    tokens = ["<pad>", "<s>", "</s>", *string.printable][:VOCABULARY]
    model = tokenizers.models.BPE({token: number for number, token in enumerate(tokens)}, [])
    inner = tokenizers.Tokenizer(model)
    inner.decoder = tokenizers.decoders.Fuse()
    template = (
        "{% for x in messages %}{{ x.content }}{% if x.role == 'user' %}>{% endif %}{% endfor %}"
    )
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=template, padding_side="left", **special
    )


def prompts(*lengths, side="left"):
    """As a tokenizer gives them."""
    rows = [torch.randint(3, VOCABULARY, (length,)) for length in lengths]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def assert_generates_alike(lm, model, inputs, tolerance=1e-3, **settings):
    """Gives the sequences."""
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, **settings}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    results = []
    for each in (lm, model):
        torch.manual_seed(1)
        results.append(each.generate(**inputs, **settings))
    ours, theirs = results
    assert type(ours) is type(theirs)
    assert ours["sequences"].tolist() == theirs["sequences"].tolist()
    torch.testing.assert_close(ours["logits"], theirs["logits"], atol=tolerance, rtol=tolerance)
    return ours["sequences"]
