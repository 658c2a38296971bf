"""Element types, under the names that each format gives them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class DType:
    name: str  # torch's and config.json's
    code: str  # safetensors'
    storage: str | None  # torch's typed storage class, where it has one
    carrier: np.dtype  # the dtype of the arrays that hold it

    @property
    def itemsize(self) -> int:
        return self.carrier.itemsize

    def __str__(self) -> str:
        return self.name


# Small floats travel as their raw bits: Numba has no such types, and ml_dtypes takes longer to import than a
# gigabyte takes to copy. The two 16-bit floats get different carriers, so that kernels can tell them apart.
BFLOAT16 = DType("bfloat16", "BF16", "BFloat16Storage", np.dtype("u2"))
FLOAT16 = DType("float16", "F16", "HalfStorage", np.dtype("i2"))
FLOAT32 = DType("float32", "F32", "FloatStorage", np.dtype("f4"))
FLOAT64 = DType("float64", "F64", "DoubleStorage", np.dtype("f8"))
FLOAT8_E4M3 = DType("float8_e4m3fn", "F8_E4M3", None, np.dtype("u1"))
UINT8 = DType("uint8", "U8", "ByteStorage", np.dtype("u1"))
UINT32 = DType("uint32", "U32", None, np.dtype("u4"))
INT8 = DType("int8", "I8", "CharStorage", np.dtype("i1"))
INT32 = DType("int32", "I32", "IntStorage", np.dtype("i4"))
INT64 = DType("int64", "I64", "LongStorage", np.dtype("i8"))

FLOATS = (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)  # those that kernels compute with
DTYPES = (
    *FLOATS,
    FLOAT8_E4M3,
    DType("float8_e5m2", "F8_E5M2", None, np.dtype("u1")),
    DType("float8_e8m0fnu", "F8_E8M0", None, np.dtype("u1")),
    DType("complex64", "C64", "ComplexFloatStorage", np.dtype("c8")),
    DType("bool", "BOOL", "BoolStorage", np.dtype("?")),
    UINT8,
    DType("uint16", "U16", None, np.dtype("u2")),
    UINT32,
    DType("uint64", "U64", None, np.dtype("u8")),
    INT8,
    DType("int16", "I16", "ShortStorage", np.dtype("i2")),
    INT32,
    INT64,
)
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
