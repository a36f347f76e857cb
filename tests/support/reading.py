"""Write small inputs, and read them as a run would."""

from batchyard.data_tools.corpus import Corpus
from batchyard.spec.data import DataSpec

PAIRS = [
    ("The bridge opens at dawn.", "Most se otvara u zoru, čim svane."),
    ("Her sister keeps bees.", "Njezina sestra drži pčele."),
    ("Tomorrow we shall dry the peppers.", "Sutra ćemo sušiti paprike."),
    ("The pupils are late again.", "Đaci opet kasne u školu."),
]


def table(pairs, header=("en", "hr")):
    return "".join("\t".join(row) + "\n" for row in (header, *pairs))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def corpus_of(**keys):
    return Corpus(DataSpec(**{"validation": 0} | keys), "", True)


def pairs_in(corpus):
    return [example[:2] for example in corpus]


def read(**keys):
    return pairs_in(corpus_of(**keys))
