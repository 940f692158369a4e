"""The encoder-decoder in plain TensorFlow. Axes: b batch, q and m positions, d model, h head, k key."""

import numpy as np
import tensorflow as tf

V, D, H, K, FF, BUCKETS = 37, 24, 3, 6, 40, 8


def var(*shape):
    return tf.Variable(tf.random.normal(shape, stddev=0.2))


def rms(x, g, eps=1e-6):
    return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + eps) * g


def buckets(n, two_sided):
    back = np.subtract.outer(np.arange(n), np.arange(n))
    size = BUCKETS // 2 if two_sided else BUCKETS
    far, near = abs(back) if two_sided else back.clip(0), size // 2
    edges = np.r_[1:near, np.geomspace(near, 20, size - near, endpoint=False)]
    return np.digitize(far, edges) + size * (two_sided & (back < 0))


def attend(q, k, v, allowed, bias=0.0):
    z = tf.einsum("bqhk,bmhk->bhqm", q, k) + bias
    p = tf.nn.softmax(tf.where(allowed, z, -1e9))
    return tf.einsum("bhqm,bmhk->bqhk", p, v)


class SelfAttn(tf.Module):
    def __init__(self):
        self.g, self.qkv, self.o = var(D), var(D, 3, H, K), var(H, K, D)

    def __call__(self, x, allowed, bias):
        q, k, v = tf.unstack(tf.einsum("bqd,dshk->sbqhk", rms(x, self.g), self.qkv))
        return tf.einsum("bqhk,hkd->bqd", attend(q, k, v, allowed, bias), self.o)


class CrossAttn(tf.Module):
    def __init__(self):
        self.g, self.q, self.kv, self.o = var(D), var(D, H, K), var(D, 2, H, K), var(H, K, D)

    def __call__(self, x, memory, allowed):
        q = tf.einsum("bqd,dhk->bqhk", rms(x, self.g), self.q)
        k, v = tf.unstack(tf.einsum("bmd,dshk->sbmhk", memory, self.kv))
        heads = attend(q, k, v, allowed)
        return tf.einsum("bqhk,hkd->bqd", heads, self.o)


class GeGLU(tf.Module):
    def __init__(self):
        self.g, self.wi, self.wo = var(D), var(D, 2 * FF), var(FF, D)

    def __call__(self, x):
        a, b = tf.split(rms(x, self.g) @ self.wi, 2, -1)
        return (tf.nn.gelu(a, approximate=True) * b) @ self.wo


class Encoder(tf.Module):
    def __init__(self, depth):
        self.rel, self.g = var(H, BUCKETS), var(D)
        self.attn = [SelfAttn() for _ in range(depth)]
        self.mlp = [GeGLU() for _ in range(depth)]

    def __call__(self, x, real):
        bias = tf.gather(self.rel, buckets(x.shape[1], True), axis=1)
        for attn, mlp in zip(self.attn, self.mlp, strict=True):
            x += attn(x, real, bias)
            x += mlp(x)
        return rms(x, self.g)


class Decoder(tf.Module):
    def __init__(self, depth):
        self.rel, self.g = var(H, BUCKETS), var(D)
        self.attn = [SelfAttn() for _ in range(depth)]
        self.cross = [CrossAttn() for _ in range(depth)]
        self.mlp = [GeGLU() for _ in range(depth)]

    def __call__(self, y, memory, real):
        past = np.tri(y.shape[1], dtype=bool)
        bias = tf.gather(self.rel, buckets(y.shape[1], False), axis=1)
        for attn, cross, mlp in zip(self.attn, self.cross, self.mlp, strict=True):
            y += attn(y, past, bias)
            y += cross(y, memory, real)
            y += mlp(y)
        return rms(y, self.g)


class T5(tf.Module):
    def __init__(self):
        self.emb, self.enc, self.dec = var(V, D), Encoder(2), Decoder(2)

    def __call__(self, src, src_mask, tgt):
        real = tf.cast(src_mask, tf.bool)[:, None, None]
        memory = self.enc(tf.gather(self.emb, src), real)
        y = self.dec(tf.gather(self.emb, tgt), memory, real)
        return tf.einsum("bqd,vd->bqv", y / D**0.5, self.emb)


def build():
    tf.random.set_seed(0)
    return T5()
