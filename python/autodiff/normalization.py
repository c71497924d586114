"""Gradients of softmax and the normalizations."""

from onnx_ir import Value

from kpad.autodiff.backward import Backward, differentiates


@differentiates("Softmax")
def _softmax(g: Backward, position: int) -> Value:
    return g.Mul(g.y, g.Sub(g.dy, g.sum(g.Mul(g.dy, g.y), [g.attr("axis", -1)])))


@differentiates("LogSoftmax")
def _log_softmax(g: Backward, position: int) -> Value:
    return g.Sub(g.dy, g.Mul(g.Exp(g.y), g.sum(g.dy, [g.attr("axis", -1)])))


def _inverse_deviation(g: Backward, variance: Value) -> Value:
    return g.Reciprocal(g.Sqrt(g.Add(variance, g.attr("epsilon", 1e-5))))


def _standardized(g: Backward, axes: list[int], scale: Value) -> tuple[Value, Value]:
    """The input at mean 0 and variance 1, and the gradient of the input."""
    centered = g.Sub(g[0], g.ReduceMean(g[0], axes))
    inverse = _inverse_deviation(g, g.ReduceMean(g.Mul(centered, centered), axes))
    unit, scaled = g.Mul(centered, inverse), g.Mul(g.dy, scale)
    along = g.Mul(unit, g.ReduceMean(g.Mul(scaled, unit), axes))
    return unit, g.Mul(g.Sub(g.Sub(scaled, g.ReduceMean(scaled, axes)), along), inverse)


@differentiates("LayerNormalization")
def _layer_norm(g: Backward, position: int) -> Value:
    axes = list(range(g.op.axis(g.attr("axis", -1)), len(g.op.shape())))
    unit, dx = _standardized(g, axes, g[1])
    return g.unbroadcast(g.Mul(g.dy, unit) if position == 1 else g.dy, position) if position else dx


@differentiates("BatchNormalization", "InstanceNormalization")
def _channel_norm(g: Backward, position: int) -> Value | None:
    if position > 2 and g.attr("training_mode", 0):
        return None  # the running statistics only pass through
    spatial = list(range(2, len(g.op.shape())))

    def per_channel(position: int) -> Value:
        return g.Reshape(g[position], [-1] + [1] * len(spatial))

    if g.op.kind == "InstanceNormalization":
        unit, dx = _standardized(g, spatial, per_channel(1))
    elif g.attr("training_mode", 0):
        unit, dx = _standardized(g, [0, *spatial], per_channel(1))
    else:
        inverse = _inverse_deviation(g, per_channel(4))
        unit = g.Mul(g.Sub(g[0], per_channel(3)), inverse)
        dx = g.Mul(g.dy, g.Mul(per_channel(1), inverse))
        if position > 2:  # the mean, or the variance
            slope = g.Neg(dx) if position == 3 else g.Mul(g.Mul(dx, unit), g.Mul(inverse, -0.5))
            return g.ReduceSum(slope, [0, *spatial], keepdims=0)
    if position == 0:
        return dx
    return g.ReduceSum(g.Mul(g.dy, unit) if position == 1 else g.dy, [0, *spatial], keepdims=0)
