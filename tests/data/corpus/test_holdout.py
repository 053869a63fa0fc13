import pytest

from tests.data import samples
from tests.data.samples import MODES


@MODES
@pytest.mark.parametrize("kind", ["jsonl", "ids.parquet", "megatron"])
def test_the_held_out_share_never_overlaps_training(tmp_path, kind, mode):
    docs = [[1 + n // 100, 20 + n % 100, 5] for n in range(400)]
    keys, documents = samples.write(tmp_path / "data", kind, 3, docs * (1 if kind == "megatron" else 2))

    def sides(seed):
        data = samples.data(
            tmp_path, eval_holdout_fraction=0.25, eval_interval=1, num_epoch=1, data_shuffle_seed=seed, **keys, **mode
        )
        return [samples.pairs(samples.until_the_end(source)) for source in (data.train, data.evaluation)]

    train, held = sides(0)
    names = {tuple(ids[:2]) for ids in docs}
    assert train + held == samples.pairs_of(documents)
    assert not train.keys() & held.keys() & names
    assert 70 < len(held.keys() & names) < 130
    assert sides(1)[1] != held


def test_one_text_file_holds_out_its_end(tmp_path):
    (tmp_path / "book.txt").write_text("a" * 90 + "b" * 10)
    data = samples.data(
        tmp_path,
        grain_train_files=str(tmp_path / "book.txt"),
        tokenizer_type="bytes",
        eval_holdout_fraction=0.1,
        eval_interval=1,
        num_epoch=1,
    )
    train, held = (samples.pairs(samples.until_the_end(source)) for source in (data.train, data.evaluation))
    assert (train.total(), train[97, 97], held.total(), held[98, 98]) == (91, 89, 11, 9)
