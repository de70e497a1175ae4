"""GPU models: which GPUs count as the same, and which of them a config asks for."""

import re
from dataclasses import dataclass

_SIZED_TYPE = re.compile(r"(.+)-(\d+)GB?", re.IGNORECASE)
_ARCHITECTURES = {
    75: "T4",
    80: "A100 A800 A30",
    86: "A10 A10G A40 A6000",
    89: "L4 L40 L40S L20",
    90: "H100 H200 H800 H20 GH200",
    100: "B100 B200 GB200",
}
SHARED_MEMORY_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227}  # The most that a block may have.


@dataclass(frozen=True)
class GpuModel:
    name: str
    memory_bytes: int

    def same_as(self, other: "GpuModel") -> bool:
        """NVML and CUDA count memory a little differently, and error correction takes some."""
        sizes = self.memory_bytes, other.memory_bytes
        return self.name == other.name and min(sizes) >= 0.9 * max(sizes)

    def has_size(self, gb: int | None) -> bool:
        """`gb` is the size that a GPU is sold as. The driver reports up to a tenth less."""
        return gb is None or 0.89 * gb <= self.memory_bytes / 2**30 <= 1.02 * gb

    def is_type(self, gpu_type: str | None) -> bool:
        """Ray's name for a model is a run of the words in its full name, perhaps with a size, as in A100-80G."""
        if gpu_type is None or _words(gpu_type) in _words(self.name):
            return True
        sized = _SIZED_TYPE.fullmatch(gpu_type)
        return bool(sized and self.is_type(sized[1]) and self.has_size(int(sized[2])))

    def __str__(self) -> str:
        return f"{self.name} ({self.memory_bytes / 2**30:.0f} GiB)"


def size_in(gpu_type: str) -> int | None:
    """80 for A100-80G."""
    sized = _SIZED_TYPE.fullmatch(gpu_type)
    return int(sized[2]) if sized else None


def architecture_of(gpu_type: str) -> int | None:
    """80 for A100-80G."""
    words = set(_words(gpu_type).split())
    return next((number for number, models in _ARCHITECTURES.items() if words & set(models.split())), None)


def distinct(models: list[GpuModel]) -> list[GpuModel]:
    """In the order that a run prefers them: the most memory first."""
    found: list[GpuModel] = []
    for model in sorted(models, key=lambda model: (-model.memory_bytes, model.name)):
        if not any(model.same_as(known) for known in found):
            found.append(model)
    return found


def listed(models: list[GpuModel]) -> str:
    counts = [f"{sum(map(kind.same_as, models))} x {kind}" for kind in distinct(models)]
    return " and ".join(counts) or "no GPU"


def _words(name: str) -> str:
    return f" {' '.join(re.split(r'[ _-]+', name.upper()))} "
