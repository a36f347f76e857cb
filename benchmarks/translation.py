"""Translation speed on NTREX beside Transformers' `generate`, on the GPU if there is one.

PYTHONPATH=tests .venv/bin/python benchmarks/translation.py [--model ID] [--sentences N]

All three ways get the same prompts and stop at the same tokens. It needs the data in ../shared.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from batchyard.data_tools import prompts
from batchyard.data_tools.corpus import Corpus
from batchyard.data_tools.tokenizing import Encoder
from batchyard.evaluation.translator import Translator
from batchyard.hpc_tech import devices
from batchyard.models.fusing import fuse
from batchyard.models.overflow import watch_for_overflow
from batchyard.spec.data import DataSpec, PromptSpec
from batchyard.spec.model import GenerationSpec

from support.user import SHARED_DATA

# One sentence at a time is slow, so it gets a sample that is spread evenly over the lengths.
ALONE_EVERY = 8


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, dict[int, Any]]:
    began = time.perf_counter()
    found = dict(work(*arguments))
    return time.perf_counter() - began, found


def main(options: argparse.Namespace) -> None:
    devices._keep_freed_memory()
    torch.backends.cuda.enable_cudnn_sdp(False)
    sides = [str(SHARED_DATA / f"ntrex/newstest2019-{name}.txt") for name in ("src.eng", "ref.hrv")]
    data = DataSpec(task="translation", source=sides[0], target=sides[1], max_examples=options.sentences)
    place = {"dtype": torch.bfloat16, "device_map": "cuda"} if torch.cuda.is_available() else {"dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, **place).eval()
    # As the evaluation action has it.
    fuse(fused := copy.deepcopy(model), model.device, model.dtype)
    watch_for_overflow(fused)
    encoder = Encoder(
        transformers.AutoTokenizer.from_pretrained(options.model), prompts.resolve(PromptSpec(), data, "."), data
    )
    examples = sorted(Corpus(data, ".", split=False), key=lambda example: -len(encoder.prompt_ids([example])[0]))
    numbered = dict(enumerate(examples))

    def translator(batch_size: int, *, by_generate: bool) -> Translator:
        settings = GenerationSpec(batch_size=batch_size, max_new_tokens=options.max_new_tokens)
        made = Translator(model if by_generate else fused, encoder, settings, graphs=True)
        made.is_plain = not by_generate
        return made

    ways = [translator(32, by_generate=False), translator(32, by_generate=True)]
    ways += [translator(size, by_generate=True) for size in (16, 64)]
    timed(ways[0].translate, dict(list(numbered.items())[-2:]))
    tried = {way._generation.batch_size: timed(way.translate, numbered)[0] for way in ways[1:]}
    print(
        "generate, by batch size:", ", ".join(f"{size}: {len(examples) / tried[size]:.2f}/s" for size in sorted(tried))
    )
    best = min(tried, key=tried.__getitem__)
    peer, rounds = translator(best, by_generate=True), []
    for _ in range(options.repeats):
        (ours, mine), (theirs, other) = timed(ways[0].translate, numbered), timed(peer.translate, numbered)
        rounds.append((ours, theirs))
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratios = sorted(other / own for own, other in rounds)
    print(f"ours {len(examples) / ours:.2f} sentences/s, ", end="")
    print(f"generate on sorted batches of {best} {len(examples) / theirs:.2f}: ", end="")
    print(f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    print(
        f"{sum(mine[index] == other[index] for index in numbered)} of {len(examples)} translations are the same; ",
        end="",
    )
    print(f"{sum(found.cut_short for found in mine.values())} ran to {options.max_new_tokens} tokens")

    sample = dict(list(numbered.items())[ALONE_EVERY // 2 :: ALONE_EVERY])
    alone, _ = timed(translator(1, by_generate=True).translate, sample)
    # Its time goes by the tokens that it writes, so the sample is scaled up by those.
    written = {index: 1 + len(encoder.tokenizer(found.text).input_ids) for index, found in mine.items()}
    alone *= sum(written.values()) / sum(written[index] for index in sample)
    print(f"one at a time {len(examples) / alone:.2f} sentences/s: {alone / ours:.1f} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--sentences", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    main(parser.parse_args())
