import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from batchyard.data_tools import batching
from batchyard.data_tools.packing import pack
from batchyard.data_tools.tokenizing import Tokenized

# Few kinds of token, so that prefixes are often shared.
EXAMPLES = st.lists(
    st.tuples(st.integers(0, 8), st.lists(st.integers(0, 2), min_size=2, max_size=20)), min_size=1, max_size=30
).map(lambda drawn: [example([9] * prefix + ids) for prefix, ids in drawn])


def example(ids):
    return Tokenized(np.array(ids, np.int32), np.arange(len(ids)) >= len(ids) // 2)


class Listed(list):
    def lengths(self, indices):
        return np.array([len(self[index].ids) for index in indices], int)


def deal(examples, limit, ranks):
    step = np.arange(len(examples))
    shares = [batching.share_of_step(Listed(examples), step, limit, rank, ranks) for rank in range(ranks)]
    passes = max(batching.count_micro_batches(share, limit) for share in shares)
    return [batching.into_micro_batches(share, limit, passes) for share in shares]


@given(EXAMPLES, st.none() | st.integers(1, 60), st.none() | st.integers(1, 9), st.booleans(), st.integers(1, 20))
def test_each_example_goes_to_one_rank_in_equally_many_batches_within_the_limits(examples, tokens, most, packed, ranks):
    limit = batching.MicroBatch(tokens, most, packed, 0.3)
    hands = deal(examples, limit, ranks)
    batches = [batch for hand in hands for batch in hand if batch]
    assert len({len(hand) for hand in hands}) == 1
    assert sorted(id(member) for batch in batches for member in batch) == sorted(map(id, examples))
    for batch in batches:
        size = len(pack(batch).ids) if packed else len(batch) * max(len(member.ids) - 1 for member in batch)
        assert len(batch) <= (most or len(batch))
        assert len(batch) == 1 or size <= (tokens or size)


@given(EXAMPLES)
def test_a_row_spells_out_every_example(examples):
    row = pack(examples)
    for member, path in zip(examples, row.paths, strict=True):
        assert row.ids[path].tolist() == member.ids[:-1].tolist()
        assert row.positions[path].tolist() == list(range(len(path)))
    assert row.labels.tolist() == [token for member in examples for token in member.ids[member.learned]]


def test_ranks_and_their_passes_get_about_equal_tokens():
    random, gaps = np.random.default_rng(0), []
    for lengths in random.integers(20, 200, (20, 16)):
        examples = [example([9] * 14 + random.integers(99, size=length).tolist()) for length in lengths]
        hands = deal(examples, batching.MicroBatch(700), 2)
        sizes = np.array([[len(pack(batch).ids) for batch in hand] for hand in hands])
        gaps.append(1 - sizes.sum(1).mean() / sizes.sum(1).max())
        assert sizes.max() - sizes.min() < 200
    assert max(gaps) < 0.01


def test_one_of_many_ranks_reads_only_its_teams_examples_and_all_get_about_equal_tokens():
    class Counted(Listed):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

        def lengths(self, indices):
            return Listed(self).lengths(indices)

    random, limit = np.random.default_rng(0), batching.MicroBatch(4096)
    lengths = random.lognormal(4, 0.6, 44 * 32).astype(int) + 1
    examples = Counted(example([9] * 14 + random.integers(99, size=length).tolist()) for length in lengths)
    batching.share_of_step(examples, np.arange(len(examples)), limit, 0, 44)
    assert examples.reads == 8 * 32
    tokens = np.array([sum(len(pack(batch).ids) for batch in hand) for hand in deal(examples, limit, 44)])
    assert tokens.max() < 1.02 * tokens.mean()


def test_an_epoch_has_each_example_once_in_an_order_of_its_own():
    first, second = (np.concatenate(batching.steps_of_epoch(10, 4, seed=1, epoch=epoch)).tolist() for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
