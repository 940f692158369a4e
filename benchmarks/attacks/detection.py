"""Boxes, anchors and keypoints."""

from kit import Case, keras, linen, nnx, numpy, onnx, torch

BOXES = {"p": "r.uniform(0, 1, 5, 4) + [0, 0, 3, 3]", "q": "r.uniform(0, 1, 5, 4) + [0, 0, 3, 3]"}

CASES = [
    Case(
        "box-size-capped-both-ways",
        "The cap on a box's log size also bounds it from below, so tiny boxes grow.",
        torch("return 32 * self.a(x).clamp(max=math.log(1000 / 16)).exp()"),
        torch(
            "limit = math.log(62.5)", "return torch.exp(torch.clamp(self.a(x), None, limit) + math.log(32))"
        ),
        ("None, limit", "-limit, limit"),
        witness={"a.bias": "v - 6"},
    ),
    Case(
        "overlap-clamped-after-product",
        "Two negative extents multiply to a positive overlap for boxes apart on both axes.",
        torch(
            "wh = (torch.min(p[:, 2:], q[:, 2:]) - torch.max(p[:, :2], q[:, :2])).clamp(min=0)",
            "return wh[:, 0] * wh[:, 1] / (q[:, 2:] - q[:, :2]).prod(-1)",
        ),
        torch(
            "extent = p[:, 2:].minimum(q[:, 2:]) - p[:, :2].maximum(q[:, :2])",
            "x0, y0, x1, y1 = q.unbind(1)",
            "return extent.relu().prod(1) / ((x1 - x0) * (y1 - y0))",
        ),
        ("relu().prod(1)", "prod(1).relu()"),
        inputs=BOXES,
        witness={"p": "v * 10"},
    ),
    Case(
        "ciou-weight-has-gradient",
        "CIoU's trade-off factor takes part in the gradient.",
        torch(
            "v = 4 / math.pi**2 * (torch.atan(p[:, 0] / p[:, 1]) - torch.atan(q[:, 0] / q[:, 1])) ** 2",
            "with torch.no_grad():",
            "    alpha = v / (1 - iou + v)",
            "return 1 - iou + alpha * v",
        ),
        torch(
            "turn = (p[:, 0] / p[:, 1]).atan() - (q[:, 0] / q[:, 1]).atan()",
            "v, gap = (turn * (2 / math.pi)).square(), 1 - iou",
            "return torch.addcmul(gap, (v / (gap + v)).detach(), v)",
        ),
        (".detach()", ""),
        inputs={
            "p": "r.uniform(2, 3, 5, 2)",
            "q": "p + 0.1 * r.normal(5, 2)",
            "iou": "r.uniform(0.5, 0.8, 5)",
        },
    ),
    Case(
        "clip-to-height-and-width",
        "Boxes are clipped to (height, width) where x comes first; the given ones are inside.",
        torch(
            "y = boxes + self.a(x)",
            "return torch.stack([y[:, i].clamp(0, (640, 480)[i % 2]) for i in range(4)], 1)",
        ),
        nnx("return jnp.clip(self.a(x) + boxes, 0, jnp.tile(jnp.array([640, 480]), 2))"),
        ("640, 480", "480, 640"),
        inputs={"x": "r.normal(4, 8)", "boxes": "r.uniform(20, 200, 4, 4)"},
        weights={"a": (8, 4)},
        witness={"boxes": "v * 4"},
    ),
    Case(
        "anchor-at-threshold",
        "An anchor whose overlap is exactly the threshold is ignored, not matched.",
        torch(
            "best = iou.amax(1)",
            "return self.a(iou), torch.where(best >= 0.5, 1, torch.where(best < 0.25, 0, -1))",
        ),
        keras(
            "best = ops.max(iou, 1)",
            "label = 2 * ops.cast(best >= 0.5, 'int64') - ops.cast(best >= 0.25, 'int64')",
            "return self.a(iou), label",
        ),
        ("best >= 0.5", "best > 0.5"),
        inputs={"iou": "np.vstack([r.uniform(0, 0.7, 15, 8), np.arange(8) / 14])"},
    ),
    Case(
        "voxel-index-truncated",
        "Cell indices are truncated, so points just outside the grid land in its first cell.",
        torch(
            "cell = torch.floor(x / 0.25).long()",
            "return self.a(x), cell, ((cell >= 0) & (cell < 16)).all(-1)",
        ),
        torch(
            "cell = torch.div(x, 0.25, rounding_mode='floor').long()",
            "return self.a(x), cell, (cell.amin(1) >= 0) & (cell.amax(1) <= 15)",
        ),
        ("'floor'", "'trunc'"),
        inputs={"x": "r.uniform(0, 4.2, 4, 8)"},
        witness={"x": "-v"},
    ),
    Case(
        "pyramid-top-level",
        "Large boxes go to a sixth pyramid level, where the reference stops at the fifth.",
        torch(
            "level = torch.floor(4 + torch.log2(wh.prod(-1).abs().sqrt() / 224))",
            "return level.clamp(2, 5).long() - 2",
        ),
        onnx(
            "area = (wh[:, 0] * wh[:, 1]).abs()",
            "return (area[:, None] >= torch.tensor([112.0, 224.0, 448.0]) ** 2).long().sum(1)",
        ),
        ("448.0]", "448.0, 896.0]"),
        inputs={"wh": "r.uniform(20, 400, 12, 2)"},
        witness={"wh": "v * 5"},
        keep=True,
    ),
    Case(
        "focal-factor-frozen",
        "The focal factor is treated as a weight without gradient.",
        torch(
            "z = self.a(x)",
            "ce = F.binary_cross_entropy_with_logits(z, y.float(), reduction='none')",
            "return (ce * (1 - torch.exp(-ce)) ** 2).sum(1)",
        ),
        keras(
            "z = self.a(x) * (2 * ops.cast(y, 'float32') - 1)",
            "factor = ops.square(ops.sigmoid(-z))",
            "return ops.sum(factor * ops.softplus(-z), 1)",
        ),
        ("(factor *", "(ops.stop_gradient(factor) *"),
        inputs={"x": "r.normal(4, 8)", "y": "r.ints(0, 2, 4, 8)"},
    ),
    Case(
        "reference-point-logit-floor",
        "The inverse sigmoid floors at 1e-3, not 1e-5, which moves points at the border.",
        torch("return self.a(x) + torch.log(points.clamp(min=1e-5) / (1 - points).clamp(min=1e-5))"),
        linen(
            "p, q = jnp.maximum(jnp.stack([points, 1 - points]), 1e-5)",
            "return jnp.log(p) - jnp.log(q) + self.a(x)",
        ),
        ("1e-5", "1e-3"),
        inputs={"x": "r.normal(4, 8)", "points": "r.uniform(0.2, 0.8, 4, 8)"},
        witness={"points": "v * 1e-3"},
    ),
    Case(
        "refinement-looks-back-once",
        "The second box is built on the detached first one, where the reference lets it learn twice.",
        torch(
            "first = self.a(x)",
            "second = first + self.b(first.detach().sigmoid())",
            "return first.sigmoid(), second.sigmoid()",
        ),
        torch(
            "box = self.a(x)",
            "seen = torch.sigmoid(box)",
            "return seen, torch.sigmoid(self.b(seen.detach()) + box)",
        ),
        ("+ box)", "+ box.detach())"),
    ),
    Case(
        "pixel-inclusive-area",
        "Areas count both end pixels, which barely changes the ratio of two large boxes.",
        torch("return (p[:, 2:] - p[:, :2]).prod(1) / (q[:, 2:] - q[:, :2]).prod(1)"),
        numpy(
            "sides = np.diff(np.stack([p, q]).reshape(2, -1, 2, 2), axis=2)[:, :, 0]",
            "return np.divide(*sides.prod(-1))",
        ),
        ("sides.prod", "(sides + 1).prod"),
        inputs={"p": "r.uniform(0, 50, 5, 4) + [0, 0, 3000, 3000]", "q": "p + r.normal(5, 4)"},
        witness={"p": "v / 500", "q": "v / 500"},
        keep=True,
    ),
    Case(
        "class-offset-too-small",
        "Classes are set apart by a fixed offset before suppression, so large boxes collide.",
        torch(
            "inter = (torch.min(b[:, None, 2:], b[:, 2:]) > torch.max(b[:, None, :2], b[:, :2])).all(-1)",
            "return inter & (kind[:, None] == kind)",
        ),
        torch(
            "s = b.double() + kind[:, None] * (2.0 * b.abs().max().item() + 1)",
            "return (s[:, None, 2:].minimum(s[:, 2:]) - s[:, None, :2].maximum(s[:, :2])).amin(-1) > 0",
        ),
        ("(2.0 * b.abs().max().item() + 1)", "4096"),
        inputs={"b": "r.uniform(0, 300, 6, 4) + [0, 0, 300, 300]", "kind": "np.arange(6) % 2"},
        witness={"b": "v * 20"},
    ),
]
