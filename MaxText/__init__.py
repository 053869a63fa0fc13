"""maxloom: sharded pretraining of language models. The public Python interface is `MaxText.api`."""

__version__ = "0.2.0"
