"""The kpad dialect: tensor encodings, and the ops that set and unset them."""

from kpad.encodings.interfaces import ChoosesLayout, Contraction, Encoding, Serializable
from kpad.encodings.layout import Layout
from kpad.encodings.matmul_k import MatmulK, ResolvedMatmulK
from kpad.encodings.ops import SetEncodingOp, UnsetEncodingOp
from kpad.encodings.registry import encoded_type, encoding_of, register_encoding

__all__ = [
    "ChoosesLayout",
    "Contraction",
    "Encoding",
    "Layout",
    "MatmulK",
    "ResolvedMatmulK",
    "Serializable",
    "SetEncodingOp",
    "UnsetEncodingOp",
    "encoded_type",
    "encoding_of",
    "register_encoding",
]
