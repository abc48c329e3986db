"""Tiny seeded checkpoints of Whisper and the Llama family, laid out as transformers saves them."""

from support.checkpoints import Tensors

WIDTH, VOCABULARY = 32, 50
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# By name: the architecture, and what its config has of its own.
LLAMAS = {
    "llama": ("Llama", {"tie_word_embeddings": True, "rope_theta": 500.0}),
    "llama3": ("Llama", {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 32}}),
    "stretched": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}}),
    "mistral": ("Mistral", {"sliding_window": 4}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {}),
}


def llama(name):
    family, own = LLAMAS[name]
    config = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower(), "vocab_size": VOCABULARY}
    config |= {"hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 256}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": False, **own}
    tensors = Tensors()
    tensors.add("model.embed_tokens.weight", VOCABULARY, WIDTH, scale=1)
    tensors.add("model.norm.weight", WIDTH, centre=1)
    if not config["tie_word_embeddings"]:
        tensors.linear("lm_head", VOCABULARY, WIDTH, bias=False)
    for index in range(2):
        layer = f"model.layers.{index}"
        for part, outputs in (("q", 64), ("k", 32), ("v", 32)):
            tensors.linear(f"{layer}.self_attn.{part}_proj", outputs, WIDTH, bias=family == "Qwen2")
        for part, shape in (("self_attn.o", (WIDTH, 64)), ("mlp.down", (WIDTH, 64))):
            tensors.linear(f"{layer}.{part}_proj", *shape, bias=False)
        for part in ("gate", "up"):
            tensors.linear(f"{layer}.mlp.{part}_proj", 64, WIDTH, bias=False)
        for norm in ("input", "post_attention"):
            tensors.add(f"{layer}.{norm}_layernorm.weight", WIDTH, centre=1)
        if family == "Qwen3":
            for part in "qk":
                tensors.add(f"{layer}.self_attn.{part}_norm.weight", 16, centre=1)
    return config, tensors


def whisper():
    config = {"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper", "d_model": WIDTH}
    config |= {"vocab_size": VOCABULARY, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 24}
    config |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    tensors = Tensors()
    tensors.linear("model.encoder.conv1", WIDTH, 8, 3)
    tensors.linear("model.encoder.conv2", WIDTH, WIDTH, 3)
    tensors.add("model.decoder.embed_tokens.weight", VOCABULARY, WIDTH, scale=1)
    for side, positions, attentions in (("encoder", 10, ["self_attn"]), ("decoder", 24, ["self_attn", "encoder_attn"])):
        config |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 80}
        tensors.add(f"model.{side}.embed_positions.weight", positions, WIDTH)
        tensors.norm(f"model.{side}.layer_norm", WIDTH)
        for index in range(2):
            layer = f"model.{side}.layers.{index}"
            for attention in attentions:
                for part in ("q", "k", "v", "out"):
                    tensors.linear(f"{layer}.{attention}.{part}_proj", WIDTH, WIDTH, bias=part != "k")
                tensors.norm(f"{layer}.{attention}_layer_norm", WIDTH)
            tensors.linear(f"{layer}.fc1", 80, WIDTH)
            tensors.linear(f"{layer}.fc2", WIDTH, 80)
            tensors.norm(f"{layer}.final_layer_norm", WIDTH)
    return config, tensors
