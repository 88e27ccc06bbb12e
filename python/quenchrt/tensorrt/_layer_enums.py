"""The enumerations that layers take, with TensorRT's values."""

from ._enums import _Enum


class ActivationType(_Enum):
    RELU = 0
    SIGMOID = 1
    TANH = 2
    LEAKY_RELU = 3
    ELU = 4
    SELU = 5
    SOFTSIGN = 6
    SOFTPLUS = 7
    CLIP = 8
    HARD_SIGMOID = 9
    SCALED_TANH = 10
    THRESHOLDED_RELU = 11
    GELU_ERF = 12
    GELU_TANH = 13


class ElementWiseOperation(_Enum):
    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    SUB = 4
    DIV = 5
    POW = 6
    FLOOR_DIV = 7
    AND = 8
    OR = 9
    XOR = 10
    EQUAL = 11
    GREATER = 12
    LESS = 13


class UnaryOperation(_Enum):
    EXP = 0
    LOG = 1
    SQRT = 2
    RECIP = 3
    ABS = 4
    NEG = 5
    SIN = 6
    COS = 7
    TAN = 8
    SINH = 9
    COSH = 10
    ASIN = 11
    ACOS = 12
    ATAN = 13
    ASINH = 14
    ACOSH = 15
    ATANH = 16
    CEIL = 17
    FLOOR = 18
    ERF = 19
    NOT = 20
    SIGN = 21
    ROUND = 22
    ISINF = 23
    ISNAN = 24


class ReduceOperation(_Enum):
    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    AVG = 4


class CumulativeOperation(_Enum):
    SUM = 0


class TopKOperation(_Enum):
    MAX = 0
    MIN = 1


class MatrixOperation(_Enum):
    NONE = 0
    TRANSPOSE = 1
    VECTOR = 2


class FillOperation(_Enum):
    LINSPACE = 0
    RANDOM_UNIFORM = 1
    RANDOM_NORMAL = 2


class PoolingType(_Enum):
    MAX = 0
    AVERAGE = 1
    MAX_AVERAGE_BLEND = 2


class PaddingMode(_Enum):
    EXPLICIT_ROUND_DOWN = 0
    EXPLICIT_ROUND_UP = 1
    SAME_UPPER = 2
    SAME_LOWER = 3
    CAFFE_ROUND_DOWN = 4
    CAFFE_ROUND_UP = 5


class ScaleMode(_Enum):
    UNIFORM = 0
    CHANNEL = 1
    ELEMENTWISE = 2


class GatherMode(_Enum):
    DEFAULT = 0
    ELEMENT = 1
    ND = 2


class ScatterMode(_Enum):
    ELEMENT = 0
    ND = 1


class SampleMode(_Enum):
    STRICT_BOUNDS = 0
    WRAP = 1
    CLAMP = 2
    FILL = 3
    REFLECT = 4
    DEFAULT = 0


class InterpolationMode(_Enum):
    NEAREST = 0
    LINEAR = 1
    CUBIC = 2


class ResizeCoordinateTransformation(_Enum):
    ALIGN_CORNERS = 0
    ASYMMETRIC = 1
    HALF_PIXEL = 2


class ResizeSelector(_Enum):
    FORMULA = 0
    UPPER = 1


class ResizeRoundMode(_Enum):
    HALF_UP = 0
    HALF_DOWN = 1
    FLOOR = 2
    CEIL = 3


class BoundingBoxFormat(_Enum):
    CORNER_PAIRS = 0
    CENTER_SIZES = 1


class AttentionNormalizationOp(_Enum):
    NONE = 0
    SOFTMAX = 1


class CausalMaskKind(_Enum):
    NONE = 0
    UPPER_LEFT = 1
    LOWER_RIGHT = 2


class KVCacheMode(_Enum):
    LINEAR = 0


class TripLimit(_Enum):
    COUNT = 0
    WHILE = 1


class LoopOutput(_Enum):
    LAST_VALUE = 0
    CONCATENATE = 1
    REVERSE = 2


# Their names in release 8.
ResizeMode = InterpolationMode
SliceMode = SampleMode
