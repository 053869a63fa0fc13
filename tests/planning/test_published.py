"""The jobs that Google publishes for MaxText, and our recipes, which are made from them."""

import json
import re

import pytest

from MaxText.pyconfig import Request, load
from tests import kit
from tests.planning.compilers import needs_tpu_compiler

RECIPE_OF = {
    "llama2-7b-v5e": "llama2-7b-v5e-256",
    "llama3.1-8b-v5e": "llama3.1-8b-v5e-256",
    "llama3.1-8b-v6e": "llama3.1-8b-v6e-256",
    "llama3.1-70b-v6e": "llama3.1-70b-v6e-256",
    "llama3.1-70b-tpu7x": "llama3.1-70b-tpu7x-128",
    "llama3.1-70b-fp8-tpu7x": "llama3.1-70b-fp8-tpu7x-128",
    "llama3.1-70b-128k-tpu7x": "llama3.1-70b-128k-tpu7x-512",
    "mixtral-8x7b-dropless-v6e": "mixtral-8x7b-dropless-v6e-256",
    "mixtral-8x7b-dropped-v6e": "mixtral-8x7b-dropped-v6e-256",
    "deepseek3-671b-tpu7x": "deepseek3-671b-tpu7x-256",
    "gemma3-12b-32k-v6e": "gemma3-12b-32k-v6e-256",
    "gpt-oss-120b-tpu7x": "gpt-oss-120b-tpu7x-128",
    "qwen3-235b-tpu7x": "qwen3-235b-a22b-tpu7x-512",
}
FOR_BENCHMARKS = {
    "dataset_type",
    "reuse_example_batch",
    "enable_checkpointing",
    "async_checkpointing",
    "use_random_routing",
}


def arguments_of(job, reference_data):
    published = json.loads((reference_data / "reference" / "published_recipes.json").read_text())[job]
    keys = published["keys"] | {"compile_topology": published["topology"]}
    return [*kit.arguments(keys), f"compile_xla_flags={' '.join(published['flags'])}"]


@pytest.mark.parametrize("job", RECIPE_OF)
def test_a_recipe_is_its_published_job_without_the_keys_for_benchmarks(job, reference_data):
    published = load(Request.parse(arguments_of(job, reference_data)))
    recipe = load(Request(f"recipes/{RECIPE_OF[job]}"))
    without_effect = {hint.split()[0] for hint in published.hints()}
    differing = {key for key, value in published.flat().items() if recipe.flat()[key] != value}
    assert differing <= FOR_BENCHMARKS | without_effect | {"checkpoint_period_seconds", "max_rollbacks"}
    assert not recipe.changed().keys() & FOR_BENCHMARKS
    assert recipe.hints() == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("job", [pytest.param(job, marks=needs_tpu_compiler) for job in RECIPE_OF])
def test_a_published_job_compiles_and_fits(job, reference_data):
    output = kit.finish(kit.start("train_compile", *arguments_of(job, reference_data)), seconds=7200)
    assert re.search(r"Peak memory: [\d.]+ GiB\n$", output)
    assert "involuntary full rematerialization" not in output.lower()
