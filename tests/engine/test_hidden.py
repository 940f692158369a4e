"""Faults that a plain comparison of the given input hides, each beside a correct port of the same kind."""

import copy
import dataclasses
import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import xcheck
from ports import assert_clean, code_of, compare, compare_code, net, normal, only

X = normal(4, 6, 8)
KEEP = np.arange(6) < np.array([6, 4, 5, 2])[:, None]


def layers():
    return {"a": nn.Linear(8, 8), "b": nn.Linear(8, 8)}


def diverges(reference, port, *inputs, parts=layers, **options):
    report = compare_code(reference, port, parts, *(inputs or [X]), **options)
    assert report.verdict == "diverged", str(report)
    return report.findings[0]


def agrees(reference, port, *inputs, parts=layers, **options):
    assert_clean(report := compare_code(reference, port, parts, *(inputs or [X]), **options))
    return report


def test_an_imaginary_part_counts():
    spectrum = lambda m, x: torch.fft.rfft(m.a(x))  # noqa: E731
    diverges(spectrum, lambda m, x: torch.fft.ihfft(m.a(x), norm="forward"))
    agrees(spectrum, lambda m, x: torch.fft.fft(m.a(x))[..., :5])


def test_complex_inputs_and_their_gradients_agree_across_frameworks():
    z = (normal(3, 8) + 1j * normal(3, 8, seed=1)).astype(np.complex64)
    assert_clean(report := compare(lambda z: torch.fft.fft(z) * z, lambda z: jnp.fft.fft(z) * z, z))
    assert not report.not_compared
    assert compare(lambda z: torch.fft.fft(z) * z, lambda z: jnp.fft.fft(z) * z.conj(), z).findings


def test_complex_weights_are_copied():
    def parts():
        return {"w": nn.Parameter(torch.randn(5, dtype=torch.complex64))}

    filtered = lambda m, x: torch.fft.irfft(torch.fft.rfft(x) * m.w)  # noqa: E731
    agrees(filtered, lambda m, x: torch.fft.irfft(m.w * torch.fft.rfft(x)), parts=parts)
    diverges(filtered, lambda m, x: torch.fft.irfft(torch.fft.rfft(x) * m.w.conj()), parts=parts)


def test_large_ids_are_exact():
    ids = lambda m, x: m.a(x).argmax(-1) + 2**40  # noqa: E731
    diverges(ids, lambda m, x: m.a(x).argmax(-1) + 2**40 + 1)
    assert diverges(ids, lambda m, x: ids(m, x).float().long()).cause == "float32-result"
    agrees(ids, lambda m, x: m.a(x).softmax(-1).argmax(-1) + 2**40)


def test_pixels_that_rounding_tips_are_no_fault():
    image = np.abs(normal(64, 64, 64)) % 1
    assert_clean(compare(lambda x: torch.round(x / 0.1).byte(), lambda x: torch.round(x * 10).byte(), image))


def test_float64_sides_are_held_to_float64():
    x = X.astype(np.float64)
    assert compare(lambda x: torch.sin(x * math.pi), lambda x: torch.sin(x * 3.14159265), x).findings
    assert only(compare(torch.exp, lambda x: torch.exp(x.float()).double(), x)).cause == "float32-result"
    assert_clean(compare(lambda x: torch.sin(2 * x), lambda x: 2 * torch.sin(x) * torch.cos(x), x))


def test_float64_inputs_reach_a_model_that_takes_them():
    seconds = 1.7e9 + 100 * np.abs(X).cumsum(-1, dtype=np.float64)
    late = lambda m, t: m.a((t - t[..., :1]).float())  # noqa: E731
    assert diverges(late, lambda m, t: m.a(t.float() - t[..., :1].float()), seconds).cause == "float32-result"


def test_float64_inputs_are_rounded_for_a_model_that_does_not():
    agrees(lambda m, x: m.a(x), lambda m, x: x @ m.a.weight.T + m.a.bias, X.astype(np.float64))


def test_float16_inputs_are_ordinary():
    x = X.astype(np.float16)
    assert_clean(compare(lambda x: torch.sin(x * 0.3), lambda x: jnp.sin(x * 0.3), x))
    assert compare(lambda x: torch.sin(x * 0.3), lambda x: jnp.sin(x * 0.3001), x).findings


def test_missing_values_are_ordinary():
    x = np.where(X > 1, np.nan, X)
    filled = lambda m, x: m.a(x.nan_to_num())  # noqa: E731
    agrees(filled, lambda m, x: m.a(x.masked_fill(x != x, 0)), x)
    diverges(filled, lambda m, x: m.a(x.nan_to_num(1e-2)), x)
    assert diverges(filled, lambda m, x: m.a(x * ~x.isnan()), x).cause == "non-finite"
    agrees(lambda m, x: x.tanh(), lambda m, x: 2 * (2 * x).sigmoid() - 1, x)
    diverges(lambda m, x: x.tanh(), lambda m, x: x.sigmoid(), x)


@pytest.mark.parametrize("fill", [-1e4, -3e7, -1e30, -math.inf, 1e9, math.inf])
def test_a_fill_hides_nothing_beside_it(fill):
    def masked(function):
        return lambda m, x, keep: function(m.a(x)).masked_fill(~keep[..., None], fill)

    diverges(masked(F.gelu), masked(lambda h: F.gelu(h, approximate="tanh")), X, KEEP)
    agrees(masked(F.silu), masked(lambda h: h * h.sigmoid()), X, KEEP)


@pytest.mark.parametrize("size", [1e12, -1e12])
def test_a_huge_column_hides_nothing_beside_it(size):
    x = X + np.float32([size] + [0] * 7)
    assert xcheck.compare(lambda x: np.abs(x), lambda x: np.abs(x) + 0.01, x).findings


def test_one_wrong_element_among_many_is_found():
    scale = np.ones((512, 512), np.float32)
    scale[7, 9] = 1.002
    finding = only(xcheck.compare(lambda x: x * 2, lambda x: x * 2 * scale, 1 + np.abs(normal(512, 512))))
    assert "index 7 of axis 0 and index 9 of axis 1" in finding.where


class Cache:
    def __init__(self, keys):
        self.layers, self.length, self.owner = [Layer(keys)], 6, self


@dataclasses.dataclass
class Layer:
    keys: object


def test_objects_among_the_outputs_are_opened():
    cached = lambda m, x: (m.a(x), Cache(m.b(x)))  # noqa: E731
    diverges(cached, lambda m, x: (m.a(x), Cache(m.b(x).flip(1))))
    assert not agrees(cached, cached).not_compared


def attend(m, x, keep, *, clip=lambda x: x, cap=lambda s: s, fill=-math.inf):
    q, k = clip(m.a(x)), m.b(x)
    return cap(q @ k.mT / 3).masked_fill(~keep[:, None], fill).softmax(-1) @ x


@pytest.mark.parametrize(
    "bound", [{"clip": lambda q: q.clamp(-300, 300)}, {"cap": lambda s: 5000 * (s / 5000).tanh()}]
)
def test_bounds_in_attention_are_reached(bound):
    assert diverges(lambda *given: attend(*given, **bound), attend, X, KEEP).probe


@pytest.mark.parametrize("fill", [-60, -1e4])
def test_a_probe_does_not_outweigh_a_fill(fill):
    def added(m, x, keep):
        return (m.a(x) @ m.b(x).mT / 3 + fill * (~keep[:, None]).float()).softmax(-1) @ x

    agrees(attend, lambda *given: attend(*given, fill=fill), X, KEEP)
    agrees(attend, added, X, KEEP)


def test_a_bound_on_a_weight_is_reached():
    def parts():
        return {"heat": nn.Parameter(torch.tensor(0.7))}

    finding = diverges(
        lambda m, x: x * m.heat.exp().clamp(max=50), lambda m, x: x * m.heat.exp(), parts=parts
    )
    assert finding.probe == "larger weights"


def test_a_bound_behind_a_norm_is_reached():
    def parts():
        return {"norm": nn.LayerNorm(8)}

    diverges(lambda m, x: m.norm(x).clamp(-20, 20), lambda m, x: m.norm(x), parts=parts)


def test_a_straight_through_gradient_that_is_clipped():
    def binary(h, passing):
        return passing + (h.sign() - passing).detach()

    finding = diverges(lambda m, x: binary(x, x.clamp(-2, 2)), lambda m, x: binary(x, x), X / 8)
    assert finding.phase == "gradient"


def test_constant_weights_are_varied_under_keep():
    def kept(function):
        return net(function, gain=nn.Parameter(torch.ones(8), requires_grad=False))

    report = xcheck.compare(kept(lambda m, x: x * m.gain), kept(lambda m, x: x * m.gain.abs().sqrt()), X)
    assert only(report).probe == "other values for the constant weights"


def test_a_write_through_numpy_is_recorded():
    def port(x):
        y = torch.zeros_like(x)
        y.numpy()[...] = x.detach().numpy() + 1
        return torch.tanh(y)

    assert_clean(compare(lambda x: torch.tanh(x.detach() + 1), port, X))


def test_a_probability_that_underflows_on_one_side():
    x = np.float32([[-95, 0, 1, 2]])
    finding = only(
        compare(lambda x: torch.softmax(x, -1).log(), lambda x: jnp.log(jnp.exp(x) / jnp.exp(x).sum()), x)
    )
    assert (finding.cause, finding.side) == ("float32-result", "port") and "jnp.log" in code_of(finding)


def test_an_exact_tie_is_no_matter_of_rounding():
    halves = np.arange(12, dtype=np.float32) / 2
    assert compare(lambda x: torch.round(x).long(), lambda x: torch.floor(x + 0.5).long(), halves).findings
    assert_clean(
        compare(lambda x: torch.sigmoid(x).argmax(-1), lambda x: torch.argmax(x, -1), normal(200, 50))
    )


def test_what_two_inputs_have_in_common_hides_nothing():
    def nearer(p, q):
        return p + torch.where((p * q).sum(-1, keepdim=True) < 0, -q, q)

    assert only(compare(nearer, lambda p, q: torch.add(p, q), X, 2 * X)).probe == "shuffled inputs"


def test_a_difference_on_a_sign_that_the_inputs_lack_is_a_doubt():
    report = compare(lambda x: torch.floor(x), lambda x: torch.trunc(x), 9 * np.abs(X))
    assert report.verdict == "inconclusive" and "inputs of both signs" in report.doubts[0]


def test_a_floor_that_every_value_is_above():
    each, mean = lambda x: torch.clamp(x * x, min=0.01).mean(), lambda x: torch.mean(x * x).clamp(min=0.01)
    assert compare(each, mean, 40 + 3 * X).findings


def test_a_copy_of_a_weight_does_not_stand_for_it():
    def parts():
        return {"online": (layer := nn.Linear(8, 8)), "target": copy.deepcopy(layer)}

    def value(chooser):
        return lambda m, x: m.target(x).gather(-1, getattr(m, chooser)(x).argmax(-1, True))

    diverges(value("online"), value("target"), parts=parts)


def test_a_float64_timestamp_beside_float32_layers():
    seconds = 1.7e9 + np.arange(6.0)
    diverges(lambda m, x, t: (m.a(x), t + 60), lambda m, x, t: (m.a(x), t + 61), X, seconds)
    agrees(lambda m, x, t: (m.a(x), t / 3), lambda m, x, t: (m.a(x), t * (1 / 3)), X, seconds)


def test_an_id_in_a_float_column_is_exact():
    def boxes(first):
        return lambda x: torch.cat([x, x.argmax(-1, True) + first], -1)

    assert compare(boxes(3e6), boxes(3e6 + 1), X).findings


def test_a_refused_probe_is_tried_from_the_ops_that_keep_it_in_range():
    def shares(upper):
        def forward(m, x):
            at = (0.1 * x + 3.5).clamp(0, 7)
            low = at.floor().clamp(max=6) if upper is None else at.floor()
            high = low + 1 if upper is None else upper(at)
            spread = torch.zeros_like(x).scatter_add(-1, low.long(), high - at)
            return spread.scatter_add(-1, high.long(), at - low)

        return forward

    def tent(m, x):
        at = (0.1 * x + 3.5).clamp(0, 7)
        return (1 - (at[..., None] - torch.arange(8)).abs()).relu().sum(-2)

    assert diverges(tent, shares(torch.ceil)).probe
    assert not agrees(tent, shares(None)).not_compared


def test_a_floor_from_the_whole_batch_is_found():
    def floored(peak):
        def forward(m, x):
            level = torch.log10(x * x)
            return m.a(torch.maximum(level, peak(level) - 8))

        return forward

    power, each = np.abs(X[:, 0]) % 0.9 + 0.1, floored(lambda level: level.amax(-1, keepdim=True))
    diverges(each, floored(torch.max), power)
    agrees(floored(torch.max), floored(lambda level: level.amax(-1).amax()), power)


def test_a_zero_in_the_input_hides_no_repeated_index():
    sources, rows = torch.tensor([1, 2, 3, 0, 1]), torch.tensor([0, 0, 1, 2, 3])

    def overwriting(m, x, w):
        out = torch.zeros(4, 8)
        out[rows] += w[:, None] * m.a(x[sources])
        return out

    def adding(m, x, w):
        return torch.zeros(4, 8).index_add(0, rows, m.a(x)[sources] * w[:, None])

    diverges(adding, overwriting, X[:, 0], np.arange(5, dtype=np.float32) / 4)


def test_a_gate_that_a_large_bias_holds_open_is_probed_shut():
    def scanned(m, x):
        keep, states = torch.sigmoid(m.a(x) + 3), [torch.zeros(4, 8)]
        for step in range(6):
            states.append(keep[:, step] * states[-1] + x[:, step])
        return torch.stack(states[1:], 1)

    def divided(m, x):
        kept = torch.sigmoid(m.a(x) + 3).cumprod(1)
        return kept * (x / (kept + 1e-12)).cumsum(1)

    assert diverges(scanned, divided).probe


def test_a_doubt_about_other_inputs_hides_no_wrong_gradient():
    columns = lambda m, x, q: m.a(x) @ m.b(x).T - q.log()  # noqa: E731
    rows = lambda m, x, q: m.a(x) @ m.b(x).T - q.log()[:, None]  # noqa: E731
    assert diverges(columns, rows, X[:, 0], np.full(4, 0.01, np.float32)).phase == "gradient"
