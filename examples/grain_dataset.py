"""A data set made with Grain: every sum of two numbers below 100, written out as text.

python examples/grain_dataset.py steps=100
maxloom inspect_data plugins=examples/grain_dataset.py tokenizer_type=bytes max_target_length=32 steps=1
"""

import sys

import grain

from MaxText import api

SMALL_RUN = {
    "run_name": "sums",
    "tokenizer_type": "bytes",
    "vocab_size": 264,
    "base_emb_dim": 128,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "head_dim": 32,
    "base_mlp_dim": 352,
    "base_num_decoder_layers": 2,
    "max_target_length": 64,
    "learning_rate": 3e-3,
    "steps": 300,
}


def sums(limit: int = 100) -> grain.MapDataset[str]:
    """Returns the documents in a fixed order. maxloom shuffles, repeats and packs them, and keeps the position."""

    def write(index: int) -> str:
        first, second = divmod(index, limit)
        return f"{first}+{second}={first + second}"

    return grain.MapDataset.range(limit**2).map(write)


def register(plugin: api.Plugin) -> None:
    plugin.add_key("sums_below", 100, "The numbers that are added are smaller than this.")
    plugin.set_dataset(lambda keys: sums(keys["sums_below"]))


if __name__ == "__main__":
    keys = SMALL_RUN | dict(argument.split("=", 1) for argument in sys.argv[1:])
    print(api.train(dataset=sums(), **keys))
