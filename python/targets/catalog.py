"""The targets that kpad knows by name."""

from kpad.errors import Error
from kpad.targets.description import Target, VectorUnit
from kpad.targets.host import host_architecture, host_cpu_features

KERNEL_STACK_BYTES = 1 << 19


def _cpu(name: str, cpu: str, features: tuple[str, ...], vectors: VectorUnit) -> Target:
    architecture = name.partition("+")[0]
    flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={architecture}-unknown-linux-gnu",
        f"--iree-llvmcpu-target-cpu={cpu}",
        f"--iree-llvmcpu-target-cpu-features={','.join(f'+{name}' for name in features)}",
        f"--iree-llvmcpu-stack-allocation-limit={KERNEL_STACK_BYTES}",
    )
    return Target(name, "local", flags, 64, 4096, 1, vectors, architecture, features)


def _gpu(name: str, driver: str, *flags: str) -> Target:
    # The cache geometry is that of AMD's CDNA parts; a matrix core takes 16 halves of k at once.
    return Target(name, driver, (f"--iree-hal-target-device={driver}", *flags), 128, 512, 32)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw")
_VNNI = (*_AVX512, "avx512vnni")
_BF16 = (*_VNNI, "avx512bf16")

# A profile that assumes no subgroup size. Without the features, f16 buffers are misread.
_VULKAN = (
    "--iree-vulkan-target=vp_android_baseline_2022",
    "--iree-vulkan-target-features=spirv:v1.3,cap:Shader,cap:Float16,cap:Int8,cap:Int16,"
    "cap:StorageBuffer16BitAccess,cap:StorageBuffer8BitAccess,"
    "ext:SPV_KHR_16bit_storage,ext:SPV_KHR_8bit_storage",
)

# Of the CPUs of one architecture, the most capable comes first.
_TARGETS = {
    target.name: target
    for target in (
        _cpu("x86_64+avx512bf16", "x86-64-v4", _BF16, VectorUnit(16, 6, 4, "vnni,bf16")),
        _cpu("x86_64+avx512vnni", "x86-64-v4", _VNNI, VectorUnit(16, 6, 4, "vnni")),
        _cpu("x86_64+avx512", "x86-64-v4", _AVX512, VectorUnit(16, 6, 4)),
        _cpu("x86_64+avx2", "x86-64-v3", _AVX2, VectorUnit(8, 6, 2)),
        _cpu("aarch64+dotprod", "generic", ("dotprod",), VectorUnit(4, 6, 4, "dotprod")),
        _cpu("aarch64+neon", "generic", (), VectorUnit(4, 6, 4)),
        _gpu("cuda", "cuda", "--iree-cuda-target=sm_80"),
        _gpu("rocm", "hip", "--iree-rocm-target=gfx942"),
        _gpu("vulkan", "vulkan", *_VULKAN),
    )
}


def find_target(name: str) -> Target:
    """`cpu` is the most capable CPU target that this machine can run."""
    if name == "cpu":
        return _host_target()
    if name not in _TARGETS:
        raise Error(f"unknown target '{name}'; the targets are cpu, {', '.join(_TARGETS)}")
    return _TARGETS[name]


def _host_target() -> Target:
    for target in _TARGETS.values():
        runs = host_cpu_features().issuperset(target.cpu_features)
        if runs and target.architecture == host_architecture():
            return target
    raise Error(f"this {host_architecture()} CPU is not supported: kpad needs AVX2 or 64-bit Arm")
