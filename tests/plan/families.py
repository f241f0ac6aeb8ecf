"""Configs in the shape of each family of models, cut down to the keys that matter."""

from pdctl.engine.model_config import model_from_config

_BASE = {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 32, "vocab_size": 128000},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "rms_norm_eps": 1e-6},
    **{"max_position_embeddings": 131072, "torch_dtype": "bfloat16"},
}
_VISION = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "patch_size": 14}


def family(architecture, **keys):
    return model_from_config(architecture.lower(), {**_BASE, "architectures": [architecture], **keys})


WINDOW = family("MistralForCausalLM", model_type="mistral", sliding_window=4096)
GEMMA_27B = family(
    "Gemma3ForConditionalGeneration",
    mm_tokens_per_image=256,
    vision_config={**_VISION, "image_size": 896},
    text_config={
        **{"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "head_dim": 128},
        **{"num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16},
        "sliding_window": 1024,
    },
)
GPT_OSS = family("GptOssForCausalLM", model_type="gpt_oss", sliding_window=128)
LATENT = family("DeepseekV2ForCausalLM", kv_lora_rank=512, qk_rope_head_dim=64)
MAMBA2 = family(
    "GraniteMoeHybridForCausalLM",
    layer_types=(["mamba"] * 7 + ["attention"]) * 4,
    mamba_n_heads=64,
    mamba_d_state=128,
)
QWEN3_5_9B = family(
    "Qwen3_5ForCausalLM",
    **{"hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 248320, "tie_word_embeddings": False},
    **{"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "mamba_ssm_dtype": "float32"},
)
SHORT_CONV = family("Lfm2ForCausalLM", conv_L_cache=3, full_attn_idxs=[2, 5, 8, 10, 12, 14])
EMBEDDER = family("BertModel", hidden_size=384, num_hidden_layers=6, max_position_embeddings=512)
RERANKER = family("BertForSequenceClassification", hidden_size=384, max_position_embeddings=512)
