from hypothesis import given, settings
from hypothesis import strategies as st

from ragserve.generation.scheduling.pages import PagePool, Store
from ragserve.generation.scheduling.sequence import Sequence
from ragserve.records import Sampling

SIZES = st.tuples(st.integers(1, 5), st.integers(0, 2), st.integers(0, 3))
ACTIONS = st.tuples(st.sampled_from(["want", "want", "release", "preempt", "resize"]), st.integers(0, 7), SIZES)


@settings(max_examples=150)
@given(SIZES, st.lists(ACTIONS, min_size=20, max_size=80))
def test_a_claimed_page_always_holds_what_its_name_says(sizes, actions):
    pool, contents, held = PagePool(), {}, []
    pool.resize(*sizes)

    def carry_out():
        for move in pool.take_moves():
            assert move.target[1] < dict(zip(Store, sizes, strict=True))[move.target[0]]
            contents[move.target] = contents[move.source]

    for action, number, new_sizes in actions:
        key = bytes([number])
        if action == "want" and pool.available:
            page = pool.claim(key)
            carry_out()
            if page is None:
                page = pool.allocate()
                carry_out()
                contents[Store.DEVICE, page] = key
                pool.name(page, key)
            held.append((page, key))
        elif action == "resize" and all(page < new_sizes[0] for page, _ in held):
            sizes = new_sizes
            pool.resize(*sizes)
            carry_out()
        elif action in ("release", "preempt") and held:
            pool.release([held.pop(number % len(held))[0]], wanted_again=action == "preempt")
        assert all(contents[Store.DEVICE, page] == key and page < sizes[0] for page, key in held)
        assert pool.in_use == len({page for page, _ in held})


def test_only_pages_that_were_reused_are_worth_spilling():
    pool = PagePool()
    pool.resize(2, 4, 0)
    for key in (b"once", b"twice"):
        pool.name(page := pool.allocate(), key)
        pool.release([page])
    pool.release([pool.claim(b"twice")])
    pool.release([pool.allocate(), pool.allocate()])
    assert pool.claim(b"once") is None
    assert pool.claim(b"twice") is not None
    assert [(move.source[0], move.target[0]) for move in pool.take_moves()] == [
        (Store.DEVICE, Store.RAM),
        (Store.RAM, Store.DEVICE),
    ]


def test_guesses_follow_the_longest_match_as_the_sequence_grows():
    sequence = Sequence([1, 9, 5, 6, 2, 9, 7, 8, 3], Sampling(), None)
    assert sequence.copies(2) == []
    sequence.tokens += [2, 9]
    assert [(guess.token, guess.match) for guess in sequence.copies(2)] == [(7, 2), (8, 3)]
    assert [(guess.token, guess.match) for guess in sequence.copies(2, sequence.copies(2))] == [(3, 4), (2, 4)]


def test_the_longest_match_is_found_however_often_its_last_token_occurs():
    others = [token for number in range(40) for token in (100 + number, 9)]
    sequence = Sequence([*others, 200_000, 9, 0xD800, *others, 200_000, 9], Sampling(), None)
    assert [guess.token for guess in sequence.copies(1)] == [0xD800]
