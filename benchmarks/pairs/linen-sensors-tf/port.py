"""The activity classifier in plain TensorFlow, with written-out cells and a converter from Flax."""

import numpy as np
import tensorflow as tf
from data import checkpoint

DROP_RATE = 0.0


class Branch(tf.Module):
    def __init__(self, w, b):
        super().__init__()
        self.w, self.b = tf.Variable(w), tf.Variable(b)

    def __call__(self, x):
        y = tf.nn.conv1d(x, self.w, 1, "SAME")
        return tf.nn.elu(tf.nn.bias_add(y, self.b))


class LSTM(tf.Module):
    """One kernel for [input, state], with the gates in the order input, candidate, forget, output."""

    def __init__(self, w, b):
        super().__init__()
        self.w, self.b = tf.Variable(w), tf.Variable(b)

    def __call__(self, steps):
        c = h = tf.zeros([steps[0].shape[0], self.b.shape[0] // 4])
        outputs = []
        for x in steps:
            i, j, f, o = tf.split(tf.matmul(tf.concat([x, h], 1), self.w) + self.b, 4, 1)
            c = c * tf.sigmoid(f) + tf.sigmoid(i) * tf.tanh(j)
            h = tf.tanh(c) * tf.sigmoid(o)
            outputs.append(h)
        return outputs


class GRU(tf.Module):
    def __init__(self, w, b, u_gates, u_new, b_new):
        super().__init__()
        self.w, self.b = tf.Variable(w), tf.Variable(b)
        self.u_gates, self.u_new, self.b_new = tf.Variable(u_gates), tf.Variable(u_new), tf.Variable(b_new)

    def __call__(self, steps):
        n = self.b_new.shape[0]
        state = tf.zeros([steps[0].shape[0], n])
        states = []
        for x in steps:
            x_gates, x_new = tf.split(tf.matmul(x, self.w) + self.b, [2 * n, n], 1)
            keep, reset = tf.split(tf.sigmoid(x_gates + tf.matmul(state, self.u_gates)), 2, 1)
            new = tf.tanh(x_new + reset * (tf.matmul(state, self.u_new) + self.b_new))
            state = keep * state + (1.0 - keep) * new
            states.append(state)
        return tf.stack(states, 1)


class Readout(tf.Module):
    def __init__(self, queries, w, b):
        super().__init__()
        self.queries, self.w, self.b = tf.Variable(queries), tf.Variable(w), tf.Variable(b)

    def __call__(self, states):
        alpha = tf.nn.softmax(tf.matmul(self.queries, states, transpose_b=True))
        pooled = tf.reshape(tf.matmul(alpha, states), [states.shape[0], -1])
        pooled = tf.nn.dropout(pooled, DROP_RATE)
        return tf.matmul(pooled, self.w) + self.b


class Net(tf.Module):
    def __init__(self, ckpt):
        super().__init__()

        def kernels(scope, *names):
            return np.concatenate([ckpt[f"{scope}/{name}/kernel"] for name in names], -1)

        def biases(scope, *names):
            return np.concatenate([ckpt[f"{scope}/{name}/bias"] for name in names])

        def lstm(scope):
            from_input, from_state = ([side + gate for gate in "igfo"] for side in "ih")
            w = np.vstack([kernels(scope, *from_input), kernels(scope, *from_state)])
            return LSTM(w, biases(scope, *from_state))

        self.short = Branch(kernels("bank", "narrow"), biases("bank", "narrow"))
        self.long = Branch(kernels("bank", "wide"), biases("bank", "wide"))
        self.peak = Branch(kernels("bank", "pooled"), biases("bank", "pooled"))
        self.fw = lstm("ahead")
        self.bw = lstm("behind")
        self.gru = GRU(
            w=kernels("gru", "iz", "ir", "in"),
            b=biases("gru", "iz", "ir", "in"),
            u_gates=kernels("gru", "hz", "hr"),
            u_new=kernels("gru", "hn"),
            b_new=biases("gru", "hn"),
        )
        self.readout = Readout(ckpt["score/kernel"].T, ckpt["classes/kernel"], ckpt["classes/bias"])

    def __call__(self, x):
        peaks = tf.nn.max_pool1d(x, 3, 1, "SAME")
        steps = tf.unstack(tf.concat([x, self.short(x), self.long(x), self.peak(peaks)], 2), axis=1)
        forward = self.fw(steps)
        backward = self.bw(steps[::-1])[::-1]
        merged = [tf.concat(pair, 1) for pair in zip(forward, backward, strict=True)]
        return self.readout(self.gru(merged))


def build():
    return Net(checkpoint())
