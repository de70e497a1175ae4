"""Splits a length into the radices of its passes."""

import itertools
from typing import NamedTuple

LARGEST_FAST_PRIME = 13  # A prime's transform is unrolled, and its code grows with the square.
_MAX_IN_REGISTERS = 32  # Complex values that one thread transforms.


class Radix(NamedTuple):
    """A pass makes two stages of transforms, of these lengths."""

    first: int
    second: int = 1

    @property
    def size(self) -> int:
        return self.first * self.second

    @property
    def is_large_prime(self) -> bool:
        return self.first > LARGEST_FAST_PRIME and len(_prime_factors(self.first)) == 1


def radices_of(length: int) -> list[Radix]:
    """As few passes as will do, with stages of about one size. There is none for a length of 1."""
    primes = _prime_factors(length)
    stages = _stages([prime for prime in primes if prime <= LARGEST_FAST_PRIME])
    fast = [Radix(first, second) for first, second in zip(stages[::2], stages[1::2], strict=True) if first > 1]
    return fast + [Radix(prime) for prime in primes if prime > LARGEST_FAST_PRIME]


def _stages(primes: list[int]) -> list[int]:
    """An even number of products, the largest first. Each prime, from the largest, joins the smallest so far."""
    for count in itertools.count(2, 2):
        stages = [1] * count
        for prime in reversed(primes):
            stages[stages.index(min(stages))] *= prime
        if max(stages) <= _MAX_IN_REGISTERS:
            break
    return sorted(stages, reverse=True)


def _prime_factors(number: int) -> list[int]:
    factors, factor = [], 2
    while factor * factor <= number:
        if number % factor:
            factor += 1
        else:
            factors.append(factor)
            number //= factor
    return [*factors, number] if number > 1 else factors
