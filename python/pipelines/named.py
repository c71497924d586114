"""The passes that take linalg on tensors to IREE's input, for a target."""

from kpad.kernels.generate import GenerateKernels
from kpad.passes.avoid_doubles import AvoidDoubles
from kpad.passes.base import Padding, Pass
from kpad.passes.block_dynamic_dims import BlockDynamicDims
from kpad.passes.choose_storage import ChooseStorage
from kpad.passes.form_dispatch_regions import FormDispatchRegions
from kpad.passes.fuse_encodings import FuseEncodings
from kpad.passes.materialize_encodings import MaterializeEncodings
from kpad.passes.outline_weights import OutlineWeights
from kpad.passes.pack_constants import PackConstants
from kpad.passes.propagate_encodings import PropagateEncodings
from kpad.passes.resolve_encodings import ResolveEncodings
from kpad.passes.round_products import RoundProducts
from kpad.passes.select_kernels import SelectKernels
from kpad.passes.set_encodings import SetEncodings
from kpad.passes.settle_encodings import SettleEncodings
from kpad.passes.share_kernels import ShareKernels
from kpad.passes.spread_procedures import SpreadProcedures
from kpad.passes.use_attention_op import UseAttentionOp
from kpad.passes.winograd import Winograd
from kpad.program import Precision
from kpad.tuning.apply import ApplyTuning
from kpad.tuning.selection import UNTUNED, Tuning


def encoding_passes(
    target: str, padding: Padding = "auto", precision: Precision = "f32", tuning: Tuning = UNTUNED
) -> list[Pass]:
    """These end in the resolved IR that an artifact stores."""
    return [
        OutlineWeights(),
        # Its transforms magnify rounding errors.
        *([Winograd(target)] if precision == "f32" else []),
        AvoidDoubles(target),
        SpreadProcedures(target),
        UseAttentionOp(target),
        BlockDynamicDims(target),
        FormDispatchRegions(target),
        SetEncodings(),
        PropagateEncodings(),
        FuseEncodings(),
        SettleEncodings(padding, target),
        SelectKernels(target),
        ApplyTuning(tuning.log, tuning.cpu, target, precision),
        ChooseStorage(precision),
        ResolveEncodings(target, padding),
        PackConstants(),
    ]


def generation_passes() -> list[Pass]:
    return [ShareKernels(), GenerateKernels(), RoundProducts(), MaterializeEncodings()]
