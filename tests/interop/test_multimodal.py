"""A multimodal folder trains as its text model, and leaves in the class that it came from."""

import json
import shutil

import pytest

from tests import kit
from tests.interop import folders, test_attention_families, test_families, test_hybrids
from tests.interop.test_against_transformers import TOKENS, their_logits, their_model
from tests.interop.test_peft import EXACT, assert_same, export, tune

pytestmark = pytest.mark.peer

VISION = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 7}
PROJECTOR = {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 36}
QWEN_VISION |= {"num_position_embeddings": 16, "patch_size": 4}
TWO_LAYERS = {"num_hidden_layers": 2}
MODELS = {
    "gemma3": {
        "text_config": test_families.MODELS["gemma3_text"] | TWO_LAYERS | {"final_logit_softcapping": None},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "llama4": {"text_config": test_families.MODELS["llama4_text"] | TWO_LAYERS, "vision_config": VISION | PROJECTOR},
    "gemma4": {
        "text_config": test_attention_families.MODELS["gemma4_text"],
        "vision_config": VISION
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8, "use_clipped_linears": True},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8},
    },
    "mistral3": {
        "text_config": test_attention_families.MODELS["ministral3"] | {"model_type": "ministral3"},
        "vision_config": VISION | {"model_type": "pixtral"},
        "tie_word_embeddings": False,
    },
    "qwen3_5": {"text_config": test_hybrids.MODELS["qwen3_5_text"], "vision_config": QWEN_VISION},
    "qwen3_5_moe": {
        "text_config": test_hybrids.MODELS["qwen3_5_moe_text"],
        "vision_config": QWEN_VISION,
        "tie_word_embeddings": True,
    },
}
KINDS = [kind if kind == "gemma3" else pytest.param(kind, marks=pytest.mark.exhaustive) for kind in MODELS]
PROCESSOR = '{"do_resize": false}'


def random_model(kind, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(MODELS[kind])))
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    test_families.perturbed(model, folder)
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return model


def whole_model(folder):
    import transformers

    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model.eval()


def towers_of(model):
    state = model.state_dict()
    return {name: state[name].numpy() for name in state if "language_model" not in name and "lm_head" not in name}


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_and_its_adapter_leave_in_the_class_that_they_came_from(kind, tmp_path, capsys):
    import peft

    base = random_model(kind, tmp_path / "base")
    assert_same(kit.load(tmp_path / "base", **EXACT).logits(TOKENS), their_logits(base))
    run = tune(tmp_path, tmp_path / "base")
    ours = kit.load(run).logits(TOKENS)
    assert abs(ours - their_logits(base)).max() > 0.05 * abs(ours).max()

    adapter = export(run, tmp_path / "adapter", "export_adapter=true")
    assert_same(their_logits(peft.PeftModel.from_pretrained(whole_model(tmp_path / "base"), adapter).eval()), ours)
    assert_same(kit.load(adapter, **EXACT).logits(TOKENS), ours)

    shutil.rmtree(tmp_path / "base")
    run = run.rename(tmp_path / "moved")
    exported = whole_model(export(run, tmp_path / "whole"))
    assert type(exported) is type(base)
    assert_same(their_logits(exported), ours)
    assert towers_of(base)
    kit.assert_close(towers_of(exported), towers_of(base), 0)
    assert (tmp_path / "whole" / "preprocessor_config.json").read_text() == PROCESSOR

    shutil.rmtree(run / "towers")
    folders.run("export", exit_code=2, load_parameters_path=run, export_path=tmp_path / "refused")
    assert "is gone or has changed" in capsys.readouterr().err
    text = their_model(export(run, tmp_path / "text", "export_towers=false"))
    assert text.config.model_type == base.config.text_config.model_type
    assert_same(their_logits(text), ours)
