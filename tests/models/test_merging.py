import pytest

from support.tiny_model import tiny

pytestmark = pytest.mark.slow
ADAPTERS = [
    {"target_modules": ["embed_tokens", "q_proj"]},
    {"target_modules": ["lm_head"]},
    {"target_modules": ["embed_tokens", "lm_head"]},
    {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "use_dora": True},
    {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
    {"target_modules": "all-linear", "use_rslora": True},
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("model_type", "is_tied"), [("llama", True), ("llama", False), ("gemma2", True)])
@pytest.mark.parametrize("settings", ADAPTERS, ids=str)
def test_a_merged_model_computes_what_its_adapter_did_also_once_saved(tmp_path, model_type, is_tied, settings):
    import peft
    import torch
    import transformers

    from batchyard.models.loading import merged

    config = tiny(model_type).config
    config.tie_word_embeddings = is_tied
    torch.manual_seed(0)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(config), peft.LoraConfig(**settings))
    ids = torch.arange(2, 40)[None]
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.05 * torch.randn_like(weight)
        expected = model.eval()(input_ids=ids).logits
        merged(model).save_pretrained(tmp_path)
        logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
