"""Models of about a megabyte with random weights, one for each way of remembering a sequence."""

import gguf
import numpy as np

WIDTH, HEADS, FEED_FORWARD, LAYERS, WINDOW, EXPERTS = 64, 2, 96, 2, 24, 4
# Plain attention, a sliding window, recurrent, hybrid, M-RoPE, and a mixture of experts.
ARCHITECTURES = ("llama", "gemma3", "mamba", "lfm2", "qwen2vl", "qwen3moe")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
_SPECIAL = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
_LETTERS = ["▁", *map(chr, range(33, 127))]
FIRST_LETTER = len(_SPECIAL) + 256
VOCABULARY = FIRST_LETTER + len(_LETTERS)


def write_tiny_model(path, architecture="llama", seed=0, metadata=(), heads=(HEADS, HEADS)):
    """Each printable ASCII character is a token, and left to itself the model writes only those.

    `heads` counts those of the queries and of the keys. Only "llama" may have others.
    """
    writer = gguf.GGUFWriter(path, architecture)
    _describe(writer, architecture, heads)
    for key, value in dict(metadata).items():
        writer.add_float32(key, value)
    random = np.random.default_rng(seed)
    for name, shape in _shapes(architecture).items():
        if name.endswith(("attn_k.weight", "attn_v.weight")):
            shape = (WIDTH * heads[1] // heads[0], WIDTH)
        values = random.normal(0, 1.5 / np.sqrt(shape[-1]), shape)
        if "norm" in name:
            values = np.ones(shape)
        elif name.endswith("ssm_a"):
            values = -np.abs(values) / 10
        elif name == "output.weight":
            values[:FIRST_LETTER] = 0
            values *= 2
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _describe(writer, architecture, heads):
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(0 if architecture == "mamba" else heads[0])
    writer.add_layer_norm_rms_eps(1e-5)
    match architecture:
        case "llama":
            writer.add_head_count_kv(heads[1])
        case "gemma3":
            writer.add_sliding_window(WINDOW)
            writer.add_sliding_window_pattern(2)
        case "mamba":
            writer.add_ssm_conv_kernel(4)
            writer.add_ssm_inner_size(2 * WIDTH)
            writer.add_ssm_state_size(16)
            writer.add_ssm_time_step_rank(8)
        case "lfm2":
            writer.add_head_count_kv([0, HEADS])
            writer.add_shortconv_l_cache(3)
        case "qwen2vl":
            writer.add_rope_dimension_sections([4, 6, 6, 0])
        case "qwen3moe":
            writer.add_expert_count(EXPERTS)
            writer.add_expert_used_count(2)
            writer.add_expert_feed_forward_length(FEED_FORWARD)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *_LETTERS])
    writer.add_token_types(
        [kinds.UNKNOWN] + [kinds.CONTROL] * 3 + [kinds.BYTE] * 256 + [kinds.NORMAL] * len(_LETTERS)
    )
    writer.add_token_scores([0.0] * VOCABULARY)
    writer.add_add_space_prefix(False)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)


def _shapes(architecture):
    final_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    table = (VOCABULARY, WIDTH)
    shapes = {"token_embd.weight": table, "output.weight": table, f"{final_norm}.weight": (WIDTH,)}
    for layer in range(LAYERS):
        for name, shape in _layer(architecture, layer).items():
            whole = name in ("ssm_a", "ssm_d") or name.endswith(".bias")
            shapes[f"blk.{layer}.{name}{'' if whole else '.weight'}"] = shape
    return shapes


def _layer(architecture, layer):
    inner, row, square = 2 * WIDTH, (WIDTH,), (WIDTH, WIDTH)
    if architecture == "mamba":
        return {
            "attn_norm": row,
            "ssm_in": (2 * inner, WIDTH),
            "ssm_conv1d": (inner, 4),
            "ssm_conv1d.bias": (inner,),
            "ssm_x": (8 + 2 * 16, inner),
            "ssm_dt": (inner, 8),
            "ssm_dt.bias": (inner,),
            "ssm_a": (inner, 16),
            "ssm_d": (inner,),
            "ssm_out": (WIDTH, inner),
        }
    up, down = (FEED_FORWARD, WIDTH), (WIDTH, FEED_FORWARD)
    shapes = {"attn_norm": row, "ffn_norm": row}
    if architecture == "qwen3moe":
        shapes |= {f"ffn_{name}_exps": (EXPERTS, *up) for name in ("gate", "up")}
        shapes |= {"ffn_down_exps": (EXPERTS, *down), "ffn_gate_inp": (EXPERTS, WIDTH)}
    else:
        shapes |= {"ffn_gate": up, "ffn_up": up, "ffn_down": down}
    if architecture == "lfm2" and layer == 0:
        return shapes | {
            "shortconv.conv": (WIDTH, 3),
            "shortconv.in_proj": (3 * WIDTH, WIDTH),
            "shortconv.out_proj": square,
        }
    shapes |= {f"attn_{name}": square for name in ("q", "k", "v", "output")}
    if architecture in ("gemma3", "lfm2", "qwen3moe"):
        shapes |= {f"attn_{name}_norm": (WIDTH // HEADS,) for name in "qk"}
    if architecture == "gemma3":
        shapes |= {"post_attention_norm": row, "post_ffw_norm": row}
    return shapes
