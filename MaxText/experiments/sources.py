"""How many tokens each source of a run's data has."""

from MaxText import console
from MaxText.data.build.loaders import open_phases
from MaxText.pyconfig import Config
from MaxText.training.job import batch_plan


def tokens_by_source(config: Config, devices: int) -> dict[str, float | None]:
    """Returns the tokens of one epoch, by name. It builds any token cache, and estimates a streamed source.

    A lone source has an empty name, and one whose size nothing tells has None.
    """
    with console.showing_only(lambda line: line.startswith(("tokenizer: none", "data: tokenizing"))):
        (data,) = open_phases([config], [batch_plan(config, devices)])
        sizes = data.sizes() if data.sizes else []
    return {size.name: size.targets if size.is_known else None for size in sizes}
