"""The shapes that are measured. All use AdamW with clipping and float32 weights."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp: int
    vocabulary: int
    rows: int
    length: int
    experts: int = 1

    def keys(self) -> dict[str, Any]:
        """Both maxloom and MaxText read these."""
        keys = {
            "base_num_decoder_layers": self.layers,
            "base_emb_dim": self.width,
            "base_num_query_heads": self.heads,
            "base_num_kv_heads": self.kv_heads,
            "head_dim": self.width // self.heads,
            "base_mlp_dim": self.mlp,
            "vocab_size": self.vocabulary,
            "per_device_batch_size": self.rows,
            "max_target_length": self.length,
        }
        return keys | ({"num_experts": self.experts, "num_experts_per_tok": 2} if self.experts > 1 else {})

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, with causal attention counted as half."""
        projections = 2 * self.width * (self.width + self.width // self.heads * self.kv_heads)
        layer = projections + 3 * self.width * self.mlp * min(self.experts, 2) + self.length * self.width
        return 6 * (self.layers * layer + self.width * self.vocabulary)


SHAPES = {
    "wide": Shape(4, 384, 6, 6, 1024, 32000, 4, 512),
    "deep": Shape(8, 512, 8, 8, 1408, 8192, 2, 1024),
    "odd": Shape(5, 480, 6, 2, 1300, 10000, 5, 330),  # No power of two, and grouped queries.
    "moe": Shape(4, 384, 6, 6, 512, 8192, 4, 512, experts=8),
    "moe-dense": Shape(4, 384, 6, 6, 1024, 8192, 4, 512),  # As many active FLOPs as moe.
    "hybrid": Shape(4, 384, 6, 2, 1024, 8192, 2, 1024),  # Qwen3-Next's block, without experts: see hybrid.py.
    "tiny": Shape(2, 64, 4, 4, 128, 512, 2, 128),
    "shakespeare": Shape(4, 128, 4, 4, 344, 258, 12, 64),
    **{f"text-{width}": Shape(4, width, width // 64, width // 64, 3 * width, 4096, 8, 256) for width in (64, 128, 256)},
    "gpu-small": Shape(12, 768, 12, 12, 2048, 32000, 32, 1024),
    "gpu-moe": Shape(6, 1024, 8, 8, 1024, 32000, 16, 1024, experts=8),
    "rehearsal": Shape(1, 64, 2, 2, 128, 4096, 2, 128),
    "rehearsal-moe": Shape(1, 64, 2, 2, 64, 4096, 2, 128, experts=4),
    "gpu-1b": Shape(16, 2048, 16, 8, 7168, 32000, 8, 2048),
}
HYBRID_FIELDS = {
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
# nanoGPT's CPU budget.
RECIPE = {"steps": 2000, "learning_rate": 1e-3, "warmup_steps": 100, "adam_b2": 0.99}
PACKED_TEXT = {
    "dataset_type": "auto",
    "grain_train_files": "{stdlib}/*.py",
    "tokenizer_path": "assets/tokenizer.demo",
    "enable_tensorboard": False,
}
