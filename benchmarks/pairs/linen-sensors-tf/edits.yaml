faults:
  - name: lstm-gates-in-flax-order
    replace: [['"igfo"', '"ifgo"']]
    phase: weights
    cause: weight-layout
    also: [rnn-convention]
  - name: square-kernel-transposed
    replace: [['u_new=kernels("gru", "hn")', 'u_new=kernels("gru", "hn").T']]
    phase: weights
    layer: gru
    cause: weight-layout
  - name: candidate-bias-loaded-twice
    replace: [['b_new=biases("gru", "hn")', 'b_new=biases("gru", "in")']]
    phase: weights
    layer: gru
    cause: weight-value
    also: [rnn-convention]
  - name: forget-bias-added-at-run-time
    replace: [['tf.sigmoid(f)', 'tf.sigmoid(f + 1.0)']]
    phase: forward
    lines: ['tf.sigmoid(f + 1.0)', 'h = tf.tanh(c)', 'self.fw']
    layer: fw
    cause: rnn-convention
  - name: update-gate-inverted
    replace: [['keep * state + (1.0 - keep) * new', '(1.0 - keep) * state + keep * new']]
    phase: forward
    lines: ['(1.0 - keep) * state', 'self.gru']
    layer: gru
    cause: rnn-convention
  - name: backward-outputs-left-reversed
    replace: [['self.bw(steps[::-1])[::-1]', 'self.bw(steps[::-1])']]
    phase: forward
    lines: ['backward = ', 'merged = ', 'x_gates, x_new = ']
    cause: tensor-layout
    also: [rnn-convention]
  - name: max-pool-padded-with-zeros
    replace: [['tf.nn.max_pool1d(x, 3, 1, "SAME")', 'tf.nn.max_pool1d(tf.pad(x, [[0, 0], [1, 1], [0, 0]]), 3, 1, "VALID")']]
    phase: forward
    lines: ['tf.nn.max_pool1d(']
    cause: padding
  - name: softmax-axis-copied-from-flax
    replace: [['transpose_b=True))', 'transpose_b=True), axis=1)']]
    phase: forward
    lines: ['tf.nn.softmax(']
    layer: readout
    cause: softmax-axis
  - name: dropout-rate-from-another-run
    replace: [['DROP_RATE = 0.0', 'DROP_RATE = 0.2']]
    phase: forward
    lines: ['DROP_RATE']
    layer: readout
    cause: dropout-rate
    also: [train-mode]
rewrites:
  - name: forget-bias-moved-out-of-the-checkpoint
    replace:
      - ['tf.sigmoid(f)', 'tf.sigmoid(f + 1.0)']
      - ['LSTM(w, biases(scope, *from_state))', 'LSTM(w, biases(scope, *from_state) - np.repeat(np.float32([0, 0, 1, 0]), 6))']
  - name: input-products-hoisted-out-of-the-loop
    replace:
      - ["outputs = []\n        for x in steps:",
         "outputs, n_in = [], steps[0].shape[1]\n        for x in tf.unstack(tf.tensordot(tf.stack(steps), self.w[:n_in], 1) + self.b):"]
      - ['tf.matmul(tf.concat([x, h], 1), self.w) + self.b', 'x + tf.matmul(h, self.w[n_in:])']
      - ['keep * state + (1.0 - keep) * new', 'new + keep * (state - new)']
  - name: directions-joined-in-the-other-order
    replace:
      - ['zip(forward, backward, ', 'zip(backward, forward, ']
      - ['w=kernels("gru", "iz", "ir", "in")', 'w=np.roll(kernels("gru", "iz", "ir", "in"), 6, axis=0)']
  - name: convolutions-merged-into-one
    replace:
      - - 'peaks = tf.nn.max_pool1d(x, 3, 1, "SAME")'
        - |-
          peaks = -tf.reduce_min(tf.signal.frame(-tf.pad(x, [[0, 0], [1, 1], [0, 0]], "SYMMETRIC"), 3, 1, axis=1), 2)
                  w = tf.concat([tf.pad(self.short.w, [[2, 1], [0, 0], [0, 0]]), self.long.w], 2)
                  both = tf.nn.elu(tf.nn.conv1d(x, w, 1, "SAME") + tf.concat([self.short.b, self.long.b], 0))
      - ['self.short(x), self.long(x), ', 'both, ']
