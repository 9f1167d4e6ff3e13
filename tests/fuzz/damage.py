"""Ways to spoil a good input. Most faults lie a few edits away from one, not in pure noise.

The tests that use these are seeded and quick. `--hypothesis-profile=long` makes them a fuzz run.
"""

import copy

from hypothesis import Phase, settings
from hypothesis import strategies as st

OTHER_TYPES = [None, True, -1, 10**400, 1e308, "", "\ud800", [], [None], [[1]], {}, {"type": []}]
ODD = [
    *OTHER_TYPES,
    *(False, 0, 1, 0.5, 2**31, 2**63, 2**70, -1e308, 5e-324, [[]], ["x"], {"": ""}),
    *(" ", "x", "0", "\0", "\u2028", "é😀", "AAAA", "{}", "../x", "x" * 300),
]
# A seeded `Random`. Building an input with it is many times faster than with nested strategies.
CHANCE = st.randoms(use_true_random=True)
_EDGES = [0, 1, 2, 3, 31, 255, 2**15, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**64 - 1]


def cases(share):
    """Settings for a test whose cases are dear or cheap: this share of the profile's number.

    A failure is reported as it was found, since a seed cannot be made simpler.
    """
    count = max(1, round(settings().max_examples * share))
    return settings(
        max_examples=count, phases=[Phase.explicit, Phase.generate], report_multiple_bugs=False
    )


def variants(value):
    """`value` with each one place in it, in turn, made odd or left out."""
    yield from OTHER_TYPES
    if isinstance(value, dict):
        for key, inner in value.items():
            yield {other: kept for other, kept in value.items() if other != key}
            yield from (value | {key: variant} for variant in variants(inner))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from ([*value[:index], v, *value[index + 1 :]] for v in variants(inner))


def mutate(value, chance):
    """A JSON value with a few places made odd, left out, or filled from another place."""
    root = [copy.deepcopy(value)]
    for _ in range(chance.choice([1, 1, 2, 3, 5])):
        places = list(_places(root))
        (holder, key), (source, other) = chance.choice(places), chance.choice(places)
        match chance.randrange(5):
            case 0 if holder is not root:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(source[other])
            case 2 if isinstance(holder, dict) and isinstance(other, str):
                holder[other] = copy.deepcopy(source[other])
            case 3:
                alike = [odd for odd in ODD if type(odd) is type(holder[key])]
                holder[key] = copy.deepcopy(chance.choice(alike))
            case _:
                holder[key] = copy.deepcopy(chance.choice(ODD))
    return root[0]


def damage(content, chance, within=None):
    """Bytes that are cut short, flipped, shifted or given a wild number, in the first `within`."""
    data = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = chance.randrange(min(within or len(data), len(data)) + 1)
        match chance.randrange(8):
            case 0:
                del data[at:]
            case 1:
                data[at : at + chance.randrange(5)] = chance.randbytes(chance.randrange(5))
            case 2 | 3:
                width = chance.choice([4, 8])
                data[at : at + width] = wild_number(chance, width)
            case _ if at < len(data):
                data[at] ^= 1 << chance.randrange(8)
    return bytes(data)


def wild_number(chance, width):
    return (chance.choice(_EDGES) % 256**width).to_bytes(width, "little")


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
