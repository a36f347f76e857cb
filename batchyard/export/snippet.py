"""Write the Python example on a model card, which prompts the model as its run did, with Transformers alone."""

import json
from typing import Any

from batchyard.data_tools.chat import MARK
from batchyard.data_tools.examples import Example
from batchyard.data_tools.mixture import Mixture
from batchyard.data_tools.tokenizing import Encoder
from batchyard.spec.spec import PlannedSpec

_LOAD = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # this folder, or the model's name on the Hub
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
"""
_TRANSLATE = """\
prompts = {{
{prompts}}}
ends = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
breaks = [number for number in range(len(tokenizer)) if "\\n" in tokenizer.decode([number])]


def translate(sentence, pair={pair}):
    prompt = {choice}.replace("{{input}}", sentence)
    inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").to(model.device)
    limit = 3 * len(tokenizer.encode(sentence, add_special_tokens=False)) + 32
    output = model.generate(**inputs, max_new_tokens=limit, eos_token_id=ends + breaks, begin_suppress_tokens=breaks)
    text = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return text.split("\\n")[0].strip(){closings}


print(translate("Good morning!"))
"""
_DRAW = """prompts[pair][draw(sentence) % len(prompts[pair])]"""
_DRAWING = """\
import hashlib

{load}

def draw(sentence):  # which of several prompts a sentence got in training and scoring
    return int.from_bytes(hashlib.blake2b(f"{seed} {{sentence}}".encode(), digest_size=8).digest(), "big")


"""
_REPLY = """\
messages = [{system}{{"role": "user", "content": "Hello!"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
"""
_CONTINUE = """inputs = tokenizer("The", return_tensors="pt")\n"""
_GENERATE = """\
output = model.generate(**inputs.to(model.device), max_new_tokens=256)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
"""
# A placeholder for the sentence while a prompt is rendered, in private-use characters that no template contains.
_SENTENCE = "\ue000\ue001"


def snippet_of(spec: PlannedSpec, tokenizer: Any) -> str:
    """Return Python code that loads the model and translates, chats or continues a text, as it was trained to."""
    mixture = Mixture(spec.data)
    if "data" in spec.action.reads and "translation" in mixture.tasks:
        return _translating(spec, tokenizer)
    if "chat" in mixture.tasks or spec.prompt.chat_template:
        system = f"{_literal({'role': 'system', 'content': spec.prompt.system})}, " if spec.prompt.system else ""
        return _LOAD + _REPLY.format(system=system) + _GENERATE
    return _LOAD + _CONTINUE + _GENERATE


def _translating(spec: PlannedSpec, tokenizer: Any) -> str:
    """Return the code for a translation model, with the rendered prompts of each language pair."""
    mixture, prompts, closings, seed = Mixture(spec.data), dict[str, list[str]](), set[str](), spec.prompt.seed
    for origin, part in mixture.parts.items():
        prompt = mixture.prompt_of(origin, spec.prompt)
        for backward in (False, True)[: 1 + part.both_directions] if part.task == "translation" else ():
            example = Example(_SENTENCE, _SENTENCE, backward, origin=origin)
            pair = "-".join(mixture.languages_of(example))
            # A second source in the same languages may have another prompt.
            own = []
            for template in (prompt.backward_templates if backward else prompt.templates) or ():
                one = prompt.model_copy(update={"templates": [template], "backward_templates": [template]})
                encoder = Encoder(tokenizer, one, part, format_version=spec.format_version)
                own.append(_prompt_text(encoder, example._replace(origin="")))
                closings |= encoder.renderers[""].closings()
            prompts[pair if prompts.get(pair, own) == own else f"{pair} {origin}"] = own
            seed = prompt.seed if len(own) > 1 else seed
    is_drawn = any(len(own) > 1 for own in prompts.values())
    text = _TRANSLATE.format(
        prompts="".join(
            f"    {_literal(pair)}: {_literal(own if is_drawn else own[0])},\n" for pair, own in prompts.items()
        ),
        pair=_literal(next(iter(prompts))),
        choice=_DRAW if is_drawn else "prompts[pair]",
        closings="".join(f".removesuffix({_literal(closing)}).rstrip()" for closing in sorted(closings)),
    )
    return (_DRAWING.format(load=_LOAD, seed=seed) if is_drawn else _LOAD) + text


def _prompt_text(encoder: Encoder, example: Example) -> str:
    """Return all that the model sees before its translation, with `{input}` in place of the sentence.

    That includes the BOS token, and any chat template and few-shot examples.
    """
    text, tokenizer = encoder.renderers[""].render(example)[0], encoder.tokenizer
    first, *rest = text.split(MARK)
    text = first + "".join(piece[1:] for piece in rest)
    has_bos = encoder.prompt_ids([example])[0][0] == tokenizer.bos_token_id
    bos = tokenizer.bos_token if has_bos and not text.startswith(tokenizer.bos_token) else ""
    return bos + text.replace(_SENTENCE, "{input}")


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
