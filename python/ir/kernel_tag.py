"""The attribute on a dispatch region that names its kernel and that kernel's schedule."""

from dataclasses import asdict, dataclass
from typing import Literal

from iree.compiler import ir

from kpad.ir.locations import error_at

ATTRIBUTE = "kpad.kernel"


@dataclass(frozen=True)
class KernelTag:
    """Stored in artifacts: a new field needs a default that keeps old ones working."""

    name: Literal["matmul", "attention", "rows"]
    lanes: int  # f32 elements in a vector register
    tile_rows: int = 1
    tile_vectors: int = 1
    block_rows: int = 1  # rows of the result in a workgroup
    block_panels: int = 1  # register tiles across a workgroup
    block_depth: int = 1  # steps of k between visits to an accumulator
    instructions: str = ""  # the dot products that it may use, as in `VectorUnit`

    def has(self, instruction: str) -> bool:
        return instruction in self.instructions.split(",")

    @property
    def panel(self) -> int:
        """Columns in a register tile."""
        return self.lanes * self.tile_vectors


def set_tag(region: ir.Operation, tag: KernelTag) -> None:
    i64 = ir.IntegerType.get_signless(64)
    fields = {
        key: ir.StringAttr.get(value) if isinstance(value, str) else ir.IntegerAttr.get(i64, value)
        for key, value in asdict(tag).items()
        if value not in (1, "") or key == "lanes"
    }
    region.attributes[ATTRIBUTE] = ir.DictAttr.get(fields)


def tag_of(region: ir.Operation | None) -> KernelTag | None:
    if region is None or ATTRIBUTE not in region.attributes:
        return None
    attribute = region.attributes[ATTRIBUTE]
    try:
        tag = KernelTag(**{field.name: field.attr.value for field in attribute})
        name, *numbers, _ = asdict(tag).values()
        if name in ("matmul", "attention", "rows") and min(numbers) > 0 and tag.lanes in (4, 8, 16):
            return tag
    except (TypeError, AttributeError):
        pass
    raise error_at(region, f"{attribute} is not a kernel's name with a positive schedule")
