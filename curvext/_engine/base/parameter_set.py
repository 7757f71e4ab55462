"""Sets of parameters, by their indices in one pass."""

from collections.abc import Iterable, Iterator


class ParameterSet:
    """Immutable. Each operation has one, so the members are the bits of a number."""

    __slots__ = ("_bits",)

    def __init__(self, bits: int = 0) -> None:
        self._bits = bits

    @classmethod
    def of(cls, index: int) -> "ParameterSet":
        return cls(1 << index)

    @classmethod
    def union(cls, sets: Iterable["ParameterSet"]) -> "ParameterSet":
        bits = 0
        for each in sets:
            bits |= each._bits
        return cls(bits)

    def __or__(self, other: "ParameterSet") -> "ParameterSet":
        return ParameterSet(self._bits | other._bits)

    def __and__(self, other: "ParameterSet") -> "ParameterSet":
        return ParameterSet(self._bits & other._bits)

    def __sub__(self, other: "ParameterSet") -> "ParameterSet":
        return ParameterSet(self._bits & ~other._bits)

    def __bool__(self) -> bool:
        return self._bits != 0

    def __contains__(self, index: int) -> bool:
        return self._bits >> index & 1 == 1

    def __iter__(self) -> Iterator[int]:
        return filter(self.__contains__, range(self._bits.bit_length()))


NONE = ParameterSet()
