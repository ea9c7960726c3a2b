"""oneDNN's enumerators, under their C names without the `dnnl_` or `DNNL_ARG_` prefix.

They are the same from 3.2 to 3.13. A test compiles them against the headers of both.
"""

from enum import IntEnum

MAX_NDIMS = 12
#: A size or stride that is given only when the primitive runs.
RUNTIME_DIM_VAL = -(2**63)


class Status(IntEnum):
    success = 0
    out_of_memory = 1
    invalid_arguments = 2
    unimplemented = 3


class Setting(IntEnum):
    cpu = 1
    stream_default_flags = 1
    scratchpad_mode_user = 1
    format_tag_any = 1
    fpmath_mode_strict = 0
    unidirectional_left2right = 1


class DataType(IntEnum):
    f16 = 1
    bf16 = 2
    f32 = 3
    s32 = 4
    s8 = 5
    u8 = 6


class Prop(IntEnum):
    forward_training = 64
    forward_inference = 96


class Norm(IntEnum):
    use_global_stats = 1
    use_scale = 2
    use_shift = 4
    fuse_norm_relu = 8


class Query(IntEnum):
    impl_info_str = 8
    strides = 14
    exec_arg_md = 255
    ndims_s32 = 256
    padded_dims = 260
    inner_nblks_s32 = 263
    inner_blks = 264
    inner_idxs = 265


class Arg(IntEnum):
    SRC = 1
    SRC_1 = 2
    SRC_2 = 3
    DST = 17
    DST_1 = 18
    DST_2 = 19
    WEIGHTS = 33
    WEIGHTS_1 = 34
    BIAS = 41
    MEAN = 49
    VARIANCE = 50
    SCALE = 51
    SHIFT = 52
    WORKSPACE = 64
    SCRATCHPAD = 80
    DIFF_SRC = 129
    DIFF_DST = 145
    DIFF_WEIGHTS = 161
    DIFF_BIAS = 169
    MULTIPLE_SRC = 1024
    ATTR_SCALES = 4096
    ATTR_MULTIPLE_POST_OP_BASE = 32768


class Alg(IntEnum):
    convolution_direct = 1
    deconvolution_direct = 10
    eltwise_relu = 32
    eltwise_tanh = 33
    eltwise_elu = 34
    eltwise_square = 35
    eltwise_abs = 36
    eltwise_sqrt = 37
    eltwise_linear = 38
    eltwise_soft_relu = 39
    eltwise_hardsigmoid = 40
    eltwise_logistic = 41
    eltwise_exp = 42
    eltwise_gelu_tanh = 43
    eltwise_swish = 44
    eltwise_log = 45
    eltwise_clip = 46
    eltwise_clip_v2 = 47
    eltwise_pow = 48
    eltwise_gelu_erf = 49
    eltwise_mish = 51
    eltwise_hardswish = 52
    pooling_max = 511
    pooling_avg_include_padding = 767
    pooling_avg_exclude_padding = 1023
    binary_add = 131056
    binary_mul = 131057
    binary_max = 131058
    binary_min = 131059
    binary_div = 131060
    binary_sub = 131061
    resampling_nearest = 196592
    resampling_linear = 196593
    reduction_max = 196594
    reduction_min = 196595
    reduction_sum = 196596
    reduction_mean = 196598
    softmax_accurate = 196608
    softmax_log = 196609
