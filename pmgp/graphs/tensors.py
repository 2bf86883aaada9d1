"""Small pieces of graphs that PyTensor's own versions would get subtly wrong."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor import TensorVariable

type Tensors = Sequence[TensorVariable]


def as_tensor(name: str, value: object) -> TensorVariable:
    """Convert to double precision; PyTensor would store 0.5 in single precision."""
    if isinstance(value, list | tuple) and any(isinstance(item, Variable) for item in value):
        return pt.stack([as_tensor(name, item) for item in value])
    if isinstance(value, Variable):
        return pt.cast(value, "float64")
    try:
        if value is None or np.asarray(value).dtype.kind in "mMc":
            raise TypeError("it is None, complex, or holds dates or durations")
        return pt.constant(np.array(value, dtype=float))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must hold real numbers: {error}. Convert it first, such as dates to days."
        ) from None


def safe_sqrt(value: TensorVariable) -> TensorVariable:
    """Take a square root whose gradient is finite where a variance has underflowed to zero."""
    is_zero = pt.eq(value, 0)
    return pt.switch(is_zero, 0, pt.sqrt(pt.switch(is_zero, 1, value)))
