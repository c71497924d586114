"""The few instructions that MLIR has no portable op for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Assembly:
    text: str
    constraints: str = ""

    def __str__(self) -> str:
        return f'"{self.text}", "{self.constraints}"'


@dataclass(frozen=True)
class Machine:
    vector_clobbers: str
    pause: Assembly
    flush_denormals: Assembly
    call: Assembly  # of a function pointer with three arguments: IREE's passes refuse llvm.call


def _clobbers(*registers: str) -> str:
    return ",".join(f"~{{{name}}}" for name in registers)


def _x86(registers: int) -> Machine:
    vectors = _clobbers(*(f"xmm{n}" for n in range(registers)))
    others = _clobbers("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "cc", "memory")
    return Machine(
        vectors,
        Assembly("pause"),
        Assembly("pushq $$0x9fc0; ldmxcsr (%rsp); popq %rax", "~{rax}"),
        Assembly("callq *$0", f"r,{{rdi}},{{rsi}},{{rdx}},{others},{vectors}"),
    )


def _arm() -> Machine:
    vectors = _clobbers(*(f"v{n}" for n in range(32)))
    others = _clobbers(*(f"x{n}" for n in range(19)), "lr", "cc", "memory")
    return Machine(
        vectors,
        Assembly("isb"),
        Assembly(r"mrs x9, fpcr\0Aorr x9, x9, 0x1000000\0Amsr fpcr, x9", "~{x9}"),
        Assembly("blr $0", f"r,{{x0}},{{x1}},{{x2}},{others},{vectors}"),
    )


# By the number of f32 lanes, which is all that a kernel's tag says of its target.
MACHINES = {16: _x86(32), 8: _x86(16), 4: _arm()}
