"""An amount of memory on the host and on the GPU. Imports no torch."""

import math
import re
from dataclasses import dataclass

GIB = 2**30
_UNITS = {"m": 2**20, "g": GIB, "t": 2**40}


@dataclass(frozen=True)
class Memory:
    host: float = 0.0
    gpu: float = 0.0

    def __add__(self, other: "Memory") -> "Memory":
        return Memory(self.host + other.host, self.gpu + other.gpu)

    def __mul__(self, factor: float) -> "Memory":
        return Memory(self.host * factor, self.gpu * factor)

    def fits(self, limit: "Memory") -> bool:
        return self.host <= limit.host and self.gpu <= limit.gpu

    def at_most(self, limit: "Memory") -> "Memory":
        return Memory(min(self.host, limit.host), min(self.gpu, limit.gpu))

    def or_else(self, default: "Memory") -> "Memory":
        """With `default` in each place that has no limit."""
        return Memory(
            default.host if self.host == math.inf else self.host, default.gpu if self.gpu == math.inf else self.gpu
        )

    def __str__(self) -> str:
        places = (("host", self.host), ("GPU", self.gpu))
        return " and ".join(f"{size / GIB:.3g} GiB on the {place}" for place, size in places if 0 < size < math.inf)

    @classmethod
    def parse(cls, text: str) -> "Memory":
        """`24G` limits both, and `host=32G,gpu=16G` each. The units are binary. Raises `ValueError`."""
        sizes = {"host": math.inf, "gpu": math.inf}
        for part in text.lower().replace(" ", "").split(","):
            if not (match := re.fullmatch(r"(?:(host|gpu)=)?(\d+\.?\d*)([mgt])(?:i?b)?", part)) or not float(match[2]):
                raise ValueError(part)
            sizes |= dict.fromkeys([match[1]] if match[1] else sizes, float(match[2]) * _UNITS[match[3]])
        return cls(**sizes)


NOTHING, UNLIMITED = Memory(), Memory(math.inf, math.inf)
