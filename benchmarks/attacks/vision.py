"""Images, geometry and rendering."""

from kit import Case, keras, linen, nnx, onnx, torch

TRUNC_EXP = """
class TruncExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].clamp(max=15).exp()
"""

CASES = [
    Case(
        "warp-outside-is-zero",
        "Samples outside the image read zero, not the border; the given grid stays inside.",
        torch("return F.grid_sample(x, grid @ self.theta, padding_mode='border', align_corners=True)"),
        torch(
            "at = torch.einsum('bhwi,ij->bhwj', grid, self.theta).clamp(-1, 1)",
            "return F.grid_sample(x, at, align_corners=True)",
        ),
        (".clamp(-1, 1)", ""),
        inputs={"x": "r.normal(1, 2, 5, 5)", "grid": "r.uniform(-0.4, 0.4, 1, 3, 3, 2)"},
        weights={"theta": "np.eye(2)"},
        witness={"grid": "v * 4"},
    ),
    Case(
        "srgb-toe-dropped",
        "The linear toe of the sRGB curve starts at the encoder's threshold, so dark pixels are off.",
        torch("return torch.where(x > 0.04045, ((x.clamp(min=0.04) + 0.055) / 1.055) ** 2.4, x / 12.92)"),
        linen(
            "curve = jnp.exp(2.4 * jnp.log((jnp.maximum(x, 0) + 0.055) / 1.055))",
            "return jnp.where(x <= 0.04045, x * (1 / 12.92), curve)",
        ),
        ("0.04045", "0.0031308"),
        inputs={"x": "r.uniform(0.2, 1, 1, 3, 4, 4)"},
        witness={"x": "v * 0.03"},
    ),
    Case(
        "grey-coefficient",
        "TensorFlow's grey conversion weighs red by 0.2989, not by 0.299.",
        keras("return self.a(ops.reshape(tf.image.rgb_to_grayscale(x), (-1, 8)))"),
        torch(
            "red, green, blue = x.unbind(1)",
            "return self.a((0.2989 * red + 0.587 * green + 0.114 * blue).flatten(1))",
        ),
        ("0.2989", "0.299"),
        inputs={"x": "r.uniform(0, 1, 2, 2, 4, 3)"},
    ),
    Case(
        "response-norm-mean-axis",
        "ConvNeXt's response norm averages over the batch, behind a gain of zero.",
        torch(
            "h = self.a(x)",
            "g = h.norm(dim=1, keepdim=True)",
            "return self.gamma * (h * g / (g.mean(-1, keepdim=True) + 1e-6)) + h",
        ),
        torch(
            "h = self.a(x)",
            "g = torch.linalg.vector_norm(h, dim=1)",
            "share = g / (g.mean(1, keepdim=True) + 1e-6)",
            "return h * (1 + self.gamma * share)[:, None]",
        ),
        ("g.mean(1,", "g.mean(0,"),
        inputs={"x": "r.normal(2, 6, 8)"},
        weights={"gamma": "np.zeros(8)"},
    ),
    Case(
        "gem-root-is-a-number",
        "The root of GeM pooling takes the learnt exponent as a constant.",
        torch("return self.a(x.clamp(min=1e-6).pow(self.p).mean(1).pow(1 / self.p))"),
        torch(
            "logs = x.clamp_min(1e-6).log() * self.p",
            "return self.a(torch.exp((logs.logsumexp(1) - math.log(6)) / self.p))",
        ),
        ("/ self.p", "/ self.p.item()"),
        inputs={"x": "r.uniform(0.1, 2, 2, 6, 8)"},
        weights={"p": "np.full(1, 3.0)"},
    ),
    Case(
        "standardise-flat-image",
        "per_image_standardization's floor of 1 / sqrt(N) on the deviation becomes an epsilon.",
        keras("return self.a(ops.reshape(tf.image.per_image_standardization(x), (-1, 8)))"),
        torch(
            "v = x.permute(0, 2, 3, 1).flatten(1)",
            "std, mean = torch.std_mean(v, 1, correction=0, keepdim=True)",
            "return self.a((v - mean) / std.clamp(min=8**-0.5))",
        ),
        ("8**-0.5", "1e-8"),
        inputs={"x": "r.uniform(0, 255, 3, 2, 2, 2)"},
        witness={"x": "v / 255"},
    ),
    Case(
        "volume-last-interval",
        "The last sample of a ray has a finite interval; dense media absorb the light before it.",
        torch(
            "delta = torch.cat([torch.full((7,), 0.5), torch.tensor([1e10])])",
            "keep = torch.exp(-sigma.relu() * delta)",
            "through = torch.cat([torch.ones(4, 1), keep[:, :-1]], 1).cumprod(1)",
            "return ((1 - keep) * through * self.a(x).sigmoid()).sum(1)",
        ),
        nnx(
            "depth = nnx.relu(sigma) * jnp.array([0.5] * 7 + [1e10])",
            "before = jnp.pad(jnp.cumsum(depth[:, :-1], 1), ((0, 0), (1, 0)))",
            "return jnp.sum(-jnp.expm1(-depth) * jnp.exp(-before) * nnx.sigmoid(self.a(x)), 1)",
        ),
        ("[0.5] * 7 + [1e10]", "[0.5] * 8"),
        inputs={"x": "r.normal(4, 8)", "sigma": "r.uniform(4, 8, 4, 8)"},
        witness={"sigma": "v / 20"},
    ),
    Case(
        "density-gradient-uncapped",
        "The density's exponential loses the cap on its derivative, which acts above 15.",
        torch("return TruncExp.apply(self.a(x))", top=TRUNC_EXP),
        torch(
            "h = self.a(x)",
            "fixed = h.detach()",
            "return fixed.exp() + (h - fixed) * fixed.clamp(max=15).exp()",
        ),
        ("fixed.exp() + (h - fixed) * fixed.clamp(max=15).exp()", "h.exp()"),
        witness={"x": "v * 20"},
    ),
    Case(
        "threshold-unit-shifted",
        "The thresholded unit max(y, tau) is written relu(y) + tau, with tau zero at first.",
        torch(
            "h = self.a(x)",
            "return torch.max(h * torch.rsqrt(h.square().mean(1, keepdim=True) + 1e-6), self.tau)",
        ),
        keras(
            "h = self.a(x)",
            "y = h / ops.sqrt(ops.mean(h * h, 1, keepdims=True) + 1e-6)",
            "return ops.relu(y - self.tau) + self.tau",
        ),
        ("y - self.tau", "y"),
        weights={"tau": "np.zeros(8)"},
    ),
    Case(
        "quaternion-long-way",
        "Interpolation does not flip a quaternion in the opposite hemisphere.",
        torch(
            "q = torch.where((p * q).sum(-1, keepdim=True) < 0, -q, q)",
            "return F.normalize(0.7 * p + 0.3 * q, dim=-1)",
        ),
        torch(
            "side = 1 - 2 * (torch.linalg.vecdot(p, q) < 0).float()[:, None]",
            "return F.normalize(torch.lerp(p, side * q, 0.3), dim=-1)",
        ),
        ("side * q", "q"),
        inputs={"p": "r.normal(5, 4)", "q": "p + 0.1 * r.normal(5, 4)"},
        witness={"q": "-v"},
    ),
    Case(
        "visible-behind-camera",
        "The visibility flag does not test that a point is in front of the camera.",
        torch("uv = x[:, :2] / x[:, 2:] * self.focal", "return uv, (uv.abs() < 1).all(-1) & (x[:, 2] > 0)"),
        nnx(
            "xy, z = jnp.split(x, [2], -1)",
            "uv = self.focal * xy / z",
            "return uv, jnp.all((jnp.abs(uv) < 1) & (z > 0), -1)",
        ),
        (" & (z > 0)", ""),
        inputs={"x": "r.uniform(-1, 1, 8, 3) + [0, 0, 3]"},
        weights={"focal": "np.full(2, 3.0)"},
        witness={"x": "-v"},
    ),
    Case(
        "unit-length-floor",
        "l2_normalize floors the squared norm at 1e-12, and F.normalize floors the norm.",
        torch("return self.a(F.normalize(x, dim=-1))"),
        keras("return self.a(tf.math.l2_normalize(x, -1, epsilon=1e-24))"),
        (", epsilon=1e-24", ""),
        witness={"x": "v * 1e-7"},
    ),
    Case(
        "upsample-overshoot",
        "The export drops the clamp after bicubic upsampling, which matters at hard edges.",
        torch("return F.interpolate(x * self.gain, scale_factor=2, mode='bicubic').clamp(0, 1).flatten(1)"),
        onnx(
            "y = F.interpolate(x, size=(8, 8), mode='bicubic') * self.gain",
            "return F.hardtanh(y, 0.0, 1.0).reshape(1, -1)",
        ),
        ("F.hardtanh(y, 0.0, 1.0)", "y"),
        inputs={"x": "r.uniform(0.35, 0.55, 1, 1, 4, 4)"},
        weights={"gain": "np.ones(1)"},
        witness={"x": "(v > 0.45) * 1.0"},
        keep=True,
    ),
    Case(
        "leaky-unit-by-maximum",
        "A learnt slope is applied as max(x, slope x), which holds only for slopes up to one.",
        torch("return F.prelu(self.a(x), self.slope)"),
        linen("h = self.a(x)", "return nn.relu(h) - self.slope * nn.relu(-h)"),
        ("nn.relu(h) - self.slope * nn.relu(-h)", "jnp.maximum(h, self.slope * h)"),
        weights={"slope": "np.full(8, 0.25)"},
        witness={"slope": "v * 6"},
    ),
    Case(
        "fusion-weight-dead-at-zero",
        "A fusion weight that starts at zero gets no gradient through relu, and does through clamp.",
        torch("w = self.mix.clamp(min=0)", "return (w[0] * self.a(x) + w[1] * self.b(x)) / (w.sum() + 1e-4)"),
        keras(
            "w = ops.where(self.mix >= 0, self.mix, 0.0)",
            "return ops.sum(ops.stack([self.a(x), self.b(x)], -1) * w / (ops.sum(w) + 1e-4), -1)",
        ),
        ("ops.where(self.mix >= 0, self.mix, 0.0)", "ops.relu(self.mix)"),
        weights={"mix": "np.array([1.0, 0.0])"},
        arguable=True,
    ),
]
