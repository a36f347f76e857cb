"""The fast path against Transformers' own padded computation."""

import copy
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from batchyard.data_tools.tokenizing import Tokenized
from batchyard.models.families import FAMILIES

from support.tiny_model import tiny

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(request.param)


def examples():
    """Two prefixes, a longer one within one of them, a repeat, one that shares nothing, and one learned throughout."""
    random = np.random.default_rng(0)
    first, second, more = (random.integers(2, 500, size) for size in (12, 7, 5))
    parts = [(first, 3), (first, 20), (np.r_[first, more], 4), (np.r_[first, more], 9), (second, 6), (second, 7)]
    found = [np.r_[prefix, random.integers(2, 500, size)] for prefix, size in [*parts, (more[:1], 15)]]
    found = [Tokenized(ids.astype(np.int32), np.arange(len(ids)) >= len(ids) * 2 // 3) for ids in [*found, found[0]]]
    found.append(Tokenized(found[1].ids[:15], np.arange(15) > 0))
    return sorted(found, key=lambda example: example.ids.tobytes())


def plain_loss(model, batch, smoothing=0.0):
    import torch

    def padded(rows, filler):
        tensors = [torch.tensor(row).long() for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, filler).to(model.device)

    labels = padded([np.where(learned, ids, -100) for ids, learned in batch], -100)
    mask = padded([np.ones(len(ids)) for ids, _ in batch], 0)
    output = model(input_ids=padded([ids for ids, _ in batch], 1), attention_mask=mask, labels=labels)
    if not smoothing:
        return output.loss
    return torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:], label_smoothing=smoothing)


def assert_same_as_plain(model, batch, *, packed=True, smoothing=0.0, tolerance=1e-5, prepare=lambda model: None):
    import torch

    from batchyard.models.fusing import fuse
    from batchyard.models.likelihood import Likelihood

    ours = copy.deepcopy(model)
    fuse(ours, model.device, model.dtype)
    prepare(ours)
    expected = plain_loss(model, batch, smoothing)
    expected.backward()
    likelihood = Likelihood(ours, model.device, packed=packed)
    with likelihood.active():
        loss = likelihood.losses(ours, batch, smoothing).mean()
        loss.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=tolerance)
    gradients = [{name: p.grad for name, p in one.named_parameters() if p.requires_grad} for one in (ours, model)]
    assert max(gradient.abs().max() for gradient in gradients[1].values()) > 1e-3
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=0)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_loss_and_gradients_equal_the_padded_ones(model_type, device):
    from batchyard.data_tools.packing import pack

    assert len(pack(examples()).ids) < 0.6 * sum(len(example.ids) for example in examples())
    assert_same_as_plain(tiny(model_type).to(device), examples())


@pytest.mark.parametrize("model_type", FAMILIES)
def test_changing_an_example_leaves_its_neighbours_logits_alone(model_type, device):
    import torch

    from batchyard.models.likelihood import Likelihood

    model, batch = tiny(model_type).to(device), examples()
    likelihood = Likelihood(model, device, packed=True)

    def logits(of):
        with torch.no_grad(), likelihood.active():
            return likelihood.packed_logits(model, of)[0].split([int(example.learned.sum()) for example in of])

    # A token of its own, and then one of a prefix that others share.
    for changed, position in itertools.product(range(len(batch)), (-2, 1)):
        ids = batch[changed].ids.copy()
        ids[position] += 1
        other = [*batch[:changed], batch[changed]._replace(ids=ids), *batch[changed + 1 :]]
        moved = [(one - two).abs().max() > 1e-5 for one, two in zip(logits(batch), logits(other), strict=True)]
        # The prefix may be beyond a sliding window's reach.
        assert moved.pop(changed) or position == 1
        assert not any(moved)


def test_with_recomputation_and_label_smoothing(device):
    def recompute(model):
        model.activation_checkpointing_enable()

    assert_same_as_plain(tiny("mistral").to(device), examples(), smoothing=0.1, prepare=recompute)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_with_lora(model_type, device):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=model_type == "gpt2")
    assert_same_as_plain(peft.get_peft_model(tiny(model_type).to(device), config), examples())


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_blocks_of_text(model_type, device):
    blocks = [Tokenized(ids, np.arange(30) > 0) for ids in np.random.default_rng(0).integers(2, 500, (3, 30))]
    assert_same_as_plain(tiny(model_type).to(device), blocks)


def test_capped_scores_in_several_blocks(device, monkeypatch):
    monkeypatch.setattr("batchyard.models.attention.CAPPED_QUERIES", 4)
    assert_same_as_plain(
        tiny("gemma2").to(device), examples(), prepare=lambda model: model.activation_checkpointing_enable()
    )


def test_no_layer_keeps_capped_scores_for_the_backward_pass():
    import torch

    from batchyard.data_tools.packing import pack
    from batchyard.models.attention import RowLayout, Settings

    row, kept = pack([Tokenized(np.arange(1025), np.arange(1025) > 0)]), {}
    query, key, value = torch.randn(3, 1024, 8, 4, requires_grad=True)

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        RowLayout(row, query.device).attend(query, key, value, Settings(0, None, 0, None, 50.0))
    # The inputs, and the one mask that all heads and layers share.
    assert sum(kept.values()) == 3 * query.nbytes + 4 * 1024**2


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_fused_sdpa_kernel_that_ignores_the_mask_is_found(monkeypatch, is_wrong):
    import torch

    from batchyard.models import kernels

    real = torch.nn.functional.scaled_dot_product_attention

    def attend(*parts, attn_mask=None, **options):
        return real(*parts, None if is_wrong and torch.backends.cuda.flash_sdp_enabled() else attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    cases = kernels._cases(torch.device("cpu"), torch.bfloat16, 16)
    assert [kernels._is_right(kernels.SDPBackend.FLASH_ATTENTION, *case) for case in cases] == [
        True,
        True,
        not is_wrong,
    ]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_fused_norm_that_is_wrong_gives_way(monkeypatch, capsys, is_wrong):
    import torch

    from batchyard.models import fusing, kernels

    real, model = torch.nn.functional.rms_norm, tiny("gemma2")
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda *parts: real(*parts) + is_wrong * parts[0])
    monkeypatch.setattr(fusing, "rms_norm_works", kernels.rms_norm_works.__wrapped__)
    assert_same_as_plain(model, examples())
    assert ("Norms of width 32 are not fused" in capsys.readouterr().out) == is_wrong


def test_a_prefix_shared_by_many_gets_its_whole_gradient_in_16_bits(device):
    import torch

    from batchyard.data_tools.packing import pack
    from batchyard.models.attention import RowLayout, Settings

    row = pack([Tokenized(np.r_[:6, 10 + number, 0], np.arange(8) > 6) for number in range(1000)])
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        query, key, value = (torch.ones(len(row.ids), 2, 8, dtype=dtype, device=device).requires_grad_() for _ in "qkv")
        RowLayout(row, device).attend(query, key, value, Settings(0, None, 0, None, None)).sum().backward()
        gradients.append(value.grad[0].float())
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0)


def test_a_recurrent_model_is_padded():
    from batchyard.models.attention import why_unsuited

    model = tiny("mamba")
    assert "mamba" in why_unsuited(model)
    assert_same_as_plain(model, examples(), packed=False)


def test_flash_attention_gets_the_right_indices_and_is_not_trusted_blindly(monkeypatch):
    """The kernel needs a GPU, so this stands in for it, as its documentation describes it."""
    import torch

    from batchyard.models import attention

    def kernel(
        query,
        key,
        value,
        query_bounds,
        key_bounds,
        most_queries,
        most_keys,
        dropout,
        causal,
        _,
        *,
        scale,
        window_size_left=-1,
        window_size_right=0,
    ):
        assert (dropout, causal, window_size_right) == (0, True, 0)
        outputs, sizes = [], [bounds.diff().tolist() for bounds in (query_bounds, key_bounds, key_bounds)]
        assert (max(sizes[0]), max(sizes[1]), query_bounds.dtype) == (most_queries, most_keys, torch.int32)
        for q, k, v in zip(*map(torch.split, (query, key, value), sizes), strict=True):
            behind = torch.arange(len(q))[:, None] + (len(k) - len(q)) * aligns_at_end - torch.arange(len(k))
            seen = (behind >= 0) & ((behind <= window_size_left) | (window_size_left < 0))
            heads = (states.transpose(0, 1) for states in (q, k, v))
            output = torch.nn.functional.scaled_dot_product_attention(*heads, seen, scale=scale, enable_gqa=True)
            outputs.append(output.transpose(0, 1))
        return [torch.cat(outputs)]

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", kernel)
    for aligns_at_end in (False, True):
        assert attention._flash_works.__wrapped__(torch.device("cpu"), torch.bfloat16, 4, 2, 8) == aligns_at_end
    monkeypatch.setattr(attention.RowLayout, "attend", attention.RowLayout.by_flash)
    assert_same_as_plain(tiny("mistral"), examples())


@pytest.mark.parametrize("way", ["by_flash", "by_groups"])
def test_a_pass_fits_the_real_kernels_and_stays_on_its_device(monkeypatch, way):
    """Meta tensors have shapes and dtypes but no values, and like a GPU's they do not mix with the host's."""
    import torch

    from batchyard.models import attention, likelihood

    monkeypatch.setattr(attention.RowLayout, "attend", getattr(attention.RowLayout, way))
    # Autocast does not know the meta device.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    for by_device in (likelihood._CHUNK, attention._PADDING_ALLOWED):
        monkeypatch.setitem(by_device, "meta", by_device["cuda"])
    model = tiny("mistral").to("meta", torch.bfloat16)
    packed = likelihood.Likelihood(model, model.device, packed=True)
    with packed.active():
        losses = packed.losses(model, examples())
        losses.sum().backward()
    assert (len(losses), losses.dtype) == (sum(example.learned.sum() for example in examples()), torch.float32)
    assert all(weight.grad.is_meta for weight in model.parameters())


@pytest.mark.gpu
def test_flash_attention_on_a_gpu():
    import torch

    from batchyard.models import attention

    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    assert attention._flash_works(torch.device("cuda", 0), torch.bfloat16, 4, 2, 64)
    assert_same_as_plain(tiny("mistral", hidden=256).to("cuda", torch.bfloat16), examples(), tolerance=0.05)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_greedy_decoding_equals_generate_at_any_batch_size(model_type, device, monkeypatch, capsys):
    import torch

    from batchyard.models import decoding

    def decoded(slots):
        return dict(
            decoding.decode_greedily(
                model,
                prompts,
                slots=slots,
                max_new_tokens=dict.fromkeys(prompts, 12),
                ends=ends,
                never_first=ends[:30],
                graphs=True,
            )
        )

    model, ends = tiny(model_type).to(device).eval(), list(range(1, 500, 4))
    prompts = {index: [0, 7, 8, 9, *example.ids.tolist()] for index, example in enumerate(examples())}
    settings = {"max_new_tokens": 12, "eos_token_id": ends, "begin_suppress_tokens": ends[:30], "do_sample": False}
    expected = {
        index: model.generate(ids := torch.tensor([prompt], device=device), attention_mask=ids >= 0, **settings)[0]
        for index, prompt in prompts.items()
    }
    expected = {index: ids[len(prompts[index]) :].tolist() for index, ids in expected.items()}
    assert len(set(map(len, expected.values()))) > 1
    monkeypatch.setattr(decoding, "_KEYS_IN_STEPS_OF", 8)
    assert [decoded(slots) for slots in (1, 4, 32)] == [expected] * 3
    assert "without CUDA graphs" not in capsys.readouterr().out
    # The passes of one shape that a GPU captures, idle slots and all, run as they are.
    monkeypatch.setattr(decoding, "can_capture", lambda model: True)
    monkeypatch.setattr(decoding, "Graphs", lambda: SimpleNamespace(work=True, run=lambda shape, forward: forward()))
    assert decoded(4) == expected


@pytest.mark.gpu
def test_a_pass_that_cannot_be_captured_is_decoded_without_graphs(capsys):
    import torch

    from batchyard.models.decoding import decode_greedily

    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    model, prompts = tiny("llama").cuda().eval(), dict(enumerate(example.ids.tolist() for example in examples()))
    settings = {"slots": 4, "max_new_tokens": dict.fromkeys(prompts, 12), "ends": [], "never_first": [], "graphs": True}
    expected = dict(decode_greedily(model, prompts, **settings))
    model.lm_head.register_forward_hook(lambda head, inputs, logits: logits + 0 * logits.sum().item())
    assert dict(decode_greedily(model, prompts, **settings)) == expected
    assert "without CUDA graphs" in capsys.readouterr().out
    # Ends the capture that the generator believes to be open, for the tests after this one.
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda")


def test_counted_work_is_what_torch_counts():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from batchyard.models.likelihood import Likelihood
    from batchyard.models.work import Work

    model = tiny("llama")
    likelihood, work = Likelihood(model, torch.device("cpu"), packed=True), Work.of(model)
    with FlopCounterMode(display=False) as counter, likelihood.active():
        likelihood.losses(model, examples()).sum().backward()
    in_matrices = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert Work(work.per_token, work.per_learned_token, {}).of_batch(examples(), packed=True) == in_matrices
    # Three inputs see six keys in each of two layers.
    short = [Tokenized(np.arange(4), np.arange(4) > 0)]
    assert Work(0, 0, work.per_pair).of_batch(short, packed=True) == 6 * 2 * 12 * 32
