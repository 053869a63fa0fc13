"""The parts of a multimodal model that read images and sound. They do not train, and pass unchanged into an export."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict

from MaxText import storage
from MaxText.errors import Refusal
from MaxText.interop import hf_config, hf_files
from MaxText.store.run_store import RunStore

Tensors = Iterable[tuple[str, np.ndarray]]

_FOLDER = "towers"  # In a run.
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


class Towers(BaseModel):
    """Where a model's towers lie, and the config that describes them."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    location: str  # The Hugging Face model, or a run's copy.
    config: dict[str, Any]  # The whole config.json.

    @classmethod
    def of(cls, source: hf_files.Source) -> "Towers | None":
        """Returns None for a model of text alone."""
        if not source.is_multimodal:
            return None
        if source.commit:
            location = f"{source.location.partition('@')[0]}@{source.commit}"
        else:
            location = str(storage.locate(source.location))
        return cls(location=location, config=source.whole_config)

    def kept_in(self, run: RunStore) -> "Towers":
        """Returns the run's own copy, if it has one."""
        folder = run.path / _FOLDER
        if not storage.is_file(str(folder / hf_files.CONFIG)):
            return self
        return self.model_copy(update={"location": str(folder)})

    def copy_to(self, run: RunStore, token: str) -> None:
        """Gives a run its own copy, so that the model that it began from may be deleted."""
        folder = run.path / _FOLDER
        source = self.source(token)
        if source is None or self.location == str(folder):
            return
        storage.remove(folder, first=hf_files.CONFIG)
        files = {"model.safetensors": safetensors.numpy.save(dict(source.towers()), {"format": "pt"})}
        files |= processor_files(source)
        files[hf_files.CONFIG] = json.dumps(self.config, indent=2).encode()  # It comes last, and marks a whole copy.
        for name, content in files.items():
            storage.write(folder / name, content)

    def source(self, token: str) -> hf_files.Source | None:
        """Returns the files. None if they are gone, or are another model's now."""
        source = hf_files.Source(self.location, token)
        return source if source.json(hf_files.CONFIG) == self.config else None

    def check_fit(self, text: dict[str, Any]) -> None:
        """Refuses the config of a text model that the multimodal class cannot hold."""
        before = hf_config.text_model(self.config)
        for field in ("model_type", "hidden_size"):
            if before.get(field, text[field]) != text[field]:
                raise Refusal(
                    f"The multimodal {self.config['model_type']} holds a text model of {field}={before[field]}, but "
                    f"this one has {text[field]}.\nSet export_towers=false to export the text model alone."
                )


def with_towers(text: Tensors, source: hf_files.Source) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the towers' tensors, and then the text model's under the names that the multimodal model gives them."""
    is_nested_whole = False  # The files keep the head inside `language_model`, and the towers outside any `model`.
    for name, tensor in source.towers():
        is_nested_whole = not name.startswith("model.")
        yield name, tensor
    for name, tensor in text:
        yield (
            f"language_model.{name}" if is_nested_whole else re.sub(r"^model\.", "model.language_model.", name),
            tensor,
        )


def processor_files(source: hf_files.Source) -> dict[str, bytes]:
    """Returns the files that say how images and sound are prepared."""
    paths = {name: source.file(name) for name in _PROCESSOR_FILES}
    return {name: storage.read(path) for name, path in paths.items() if path}
