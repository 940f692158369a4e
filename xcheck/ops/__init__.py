"""The catalogue: each layer that a case may name, and the formulas that they resolve to."""

from xcheck.ops import (
    activations,
    attention,
    conv_layers,
    elementwise,
    linear,
    norms,
    pool,
    recurrent,
    resize,
    shapes,
)
from xcheck.ops.activations import Activation, Softmax
from xcheck.ops.attention import Attention, Rotary, attend
from xcheck.ops.base import Settings
from xcheck.ops.conv import Conv, ConvTranspose
from xcheck.ops.elementwise import Combine, Dropout, Normalize
from xcheck.ops.linear import Dense, Embedding
from xcheck.ops.norms import Norm
from xcheck.ops.pool import GlobalPool, Pool
from xcheck.ops.recurrent import GRU, LSTM
from xcheck.ops.resize import Resize
from xcheck.ops.shapes import Concat, Flatten, Pad, Reshape, Transpose

__all__ = [
    "GRU", "LAYERS", "LSTM", "Activation", "Attention", "Combine", "Concat", "Conv", "ConvTranspose", "Dense",
    "Dropout", "Embedding", "Flatten", "GlobalPool", "Norm", "Normalize", "Pad", "Pool", "Reshape", "Resize",
    "Rotary", "Softmax", "Transpose", "attend",
]  # fmt: skip

LAYERS: dict[str, type[Settings]] = {
    "dense": linear.DenseLayer,
    "embedding": linear.EmbeddingLayer,
    "conv1d": conv_layers.Conv1dLayer,
    "conv2d": conv_layers.Conv2dLayer,
    "conv3d": conv_layers.Conv3dLayer,
    "depthwise_conv1d": conv_layers.DepthwiseConv1dLayer,
    "depthwise_conv2d": conv_layers.DepthwiseConv2dLayer,
    "conv_transpose1d": conv_layers.ConvTranspose1dLayer,
    "conv_transpose2d": conv_layers.ConvTranspose2dLayer,
    "conv_transpose3d": conv_layers.ConvTranspose3dLayer,
    "max_pool1d": pool.MaxPool1dLayer,
    "max_pool2d": pool.MaxPool2dLayer,
    "max_pool3d": pool.MaxPool3dLayer,
    "avg_pool1d": pool.AvgPool1dLayer,
    "avg_pool2d": pool.AvgPool2dLayer,
    "avg_pool3d": pool.AvgPool3dLayer,
    "global_avg_pool": pool.GlobalAvgPoolLayer,
    "global_max_pool": pool.GlobalMaxPoolLayer,
    "batch_norm": norms.BatchNormLayer,
    "layer_norm": norms.LayerNormLayer,
    "rms_norm": norms.RmsNormLayer,
    "group_norm": norms.GroupNormLayer,
    "instance_norm": norms.InstanceNormLayer,
    "relu": activations.ReluLayer,
    "relu6": activations.Relu6Layer,
    "leaky_relu": activations.LeakyReluLayer,
    "gelu": activations.GeluLayer,
    "silu": activations.SiluLayer,
    "swish": activations.SwishLayer,
    "sigmoid": activations.SigmoidLayer,
    "tanh": activations.TanhLayer,
    "elu": activations.EluLayer,
    "selu": activations.SeluLayer,
    "softplus": activations.SoftplusLayer,
    "mish": activations.MishLayer,
    "hard_sigmoid": activations.HardSigmoidLayer,
    "hard_swish": activations.HardSwishLayer,
    "hard_tanh": activations.HardTanhLayer,
    "softmax": activations.SoftmaxLayer,
    "log_softmax": activations.LogSoftmaxLayer,
    "lstm": recurrent.LstmLayer,
    "gru": recurrent.GruLayer,
    "attention": attention.AttentionLayer,
    "rotary": attention.RotaryLayer,
    "resize": resize.ResizeLayer,
    "flatten": shapes.FlattenLayer,
    "reshape": shapes.ReshapeLayer,
    "transpose": shapes.TransposeLayer,
    "pad": shapes.PadLayer,
    "concat": shapes.ConcatLayer,
    "add": elementwise.AddLayer,
    "multiply": elementwise.MultiplyLayer,
    "normalize": elementwise.NormalizeLayer,
    "dropout": elementwise.DropoutLayer,
}
