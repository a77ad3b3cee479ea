"""The instruction sets that kernels are compiled for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: frozenset[str]
    """The instruction set extensions that the code may use, by LLVM's names."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def register_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx2" in self.features else 16

    @property
    def converts_float16(self) -> bool:
        return not self.is_x86 or "f16c" in self.features

    @property
    def fuses_multiply_add(self) -> bool:
        return not self.is_x86 or "fma" in self.features


_V2 = frozenset({"sse2", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_X86 = "x86_64-unknown-linux-gnu"

# The widest target comes first. For code that is to run here, `jit.host_targets` replaces these
# triples with the host's own.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", _X86, "x86-64-v4", _V4),
        Target("avx2", _X86, "x86-64-v3", _V3),
        Target("sse4", _X86, "x86-64-v2", _V2),
        Target("sse2", _X86, "x86-64", frozenset({"sse2"})),
        Target("neon", "aarch64-unknown-linux-gnu", "generic", frozenset()),
    )
}
