"""Seeded damage, for the tests of every decoder."""

import random

_EXTREMES = [
    b"\x00" * 8,
    b"\xff" * 8,
    b"\xff" * 7 + b"\x7f",
    b"\xdd\xff\xff\xff\xff",
    b"\x91" * 3000,
]


def damaged(data, count=300, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(copy) + 1)
            match rng.randrange(4):
                case 0:
                    del copy[at : rng.choice([at + 1, len(copy)])]
                case 1:
                    copy[at:at] = rng.randbytes(rng.randint(1, 9))
                case 2:
                    copy[at : at + 1] = rng.randbytes(1)
                case 3:
                    copy[at : at + 8] = rng.choice(_EXTREMES)
        yield bytes(copy)
