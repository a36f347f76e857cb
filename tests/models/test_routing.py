import pytest

from support.tiny_model import tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_a_mixture_trains_with_the_router_loss_that_each_example_has_alone(model_type):
    import numpy as np
    import torch

    from batchyard.data_tools.tokenizing import Tokenized
    from batchyard.models.likelihood import Likelihood

    model, random = tiny(model_type).train(), np.random.default_rng(0)
    batch = [Tokenized(random.integers(2, 500, size), np.arange(size) >= size // 2) for size in (5, 30, 12)]
    routers = [weight for name, weight in model.named_parameters() if name.endswith("mlp.gate.weight")]

    def alone(example, coefficient):
        ids = torch.tensor(example.ids[None])
        output = model(input_ids=ids[:, :-1], output_router_logits=True)
        losses = torch.nn.functional.cross_entropy(output.logits[0], ids[0, 1:], reduction="none")
        return losses[example.learned[1:]] + coefficient * output.aux_loss

    likelihood = Likelihood(model, model.device, packed=False)
    expected = torch.cat([alone(example, model.config.router_aux_loss_coef) for example in batch])
    plain, found = torch.cat([alone(example, 0) for example in batch]), likelihood.losses(model, batch)
    assert (expected - plain).min() > 1e-3
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(losses.sum(), routers) for losses in (found, expected)))
    torch.testing.assert_close(likelihood.losses(model.eval(), batch), plain)
