"""A transformers Llama model in llama.cpp, by the `llama-cpp-python` and `gguf` packages."""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import torch
import transformers

TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


@llama_cpp.llama_log_callback
def _silent(*_: object) -> None:
    pass


def _paired(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """llama.cpp rotates neighbouring features, and transformers the two halves of a head."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(weight.shape)


def write_float32(model: transformers.LlamaForCausalLM, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if count := heads.get(name.split(".")[-2]):
            weight = _paired(weight, count)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """`float32` quantized to one of `TYPES`, with a cache of `length` tokens."""

    def __init__(self, float32: Path, type: str, length: int):
        llama_cpp.llama_log_set(_silent, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        path, settings = float32.with_stem(type), llama_cpp.llama_model_quantize_default_params()
        settings.ftype = TYPES[type]
        if llama_cpp.llama_model_quantize(bytes(float32), bytes(path), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp cannot quantize to {type}")
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = length
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self.nbytes = llama_cpp.llama_model_size(model)
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._batch = llama_cpp.llama_batch_init(length, 0, 1)
        self._prompt: list[int] | None = None

    def __call__(self, ids: list[int], position: int, all_logits: bool = False) -> torch.Tensor:
        """The logits after the last token, or each. They are valid until the next call."""
        batch, self._prompt = self._batch, None
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, position, -1)
        batch.n_tokens = len(ids)
        for at, token in enumerate(ids):
            batch.token[at], batch.pos[at] = token, position + at
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
            batch.logits[at] = all_logits or at == len(ids) - 1
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp cannot decode")
        rows = len(ids) if all_logits else 1
        address = ctypes.addressof(llama_cpp.llama_get_logits(self._context).contents)
        logits = (ctypes.c_float * (rows * self._words)).from_address(address)
        return torch.frombuffer(logits, dtype=torch.float32).view(rows, -1)

    def greedy(self, prompt: list[int], count: int) -> list[int]:
        """As a generator does, it computes only the last token of a prompt that it holds."""
        if prompt != self._prompt:
            self(prompt, 0)
        tokens = [prompt[-1]]
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            tokens.append(int(self(tokens[-1:], position).argmax()))
        self._prompt = prompt
        return tokens[1:]
