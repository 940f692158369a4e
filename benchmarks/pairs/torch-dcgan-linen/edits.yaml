faults:
  - name: transposed-kernels-not-flipped
    replace: [['[::-1, ::-1]', '']]
    phase: weights
    layer: up1.deconv
    cause: weight-layout
  - name: square-kernel-converted-as-transposed
    replace: [['{"kernel": conv(12)}', '{"kernel": conv(12).swapaxes(2, 3)}']]
    phase: weights
    layer: refine.conv
    cause: weight-layout
  - name: affine-from-the-wrong-norm
    replace: [['"norm": affine(13)', '"norm": affine(8)']]
    phase: weights
    layer: refine.norm
    cause: weight-value
  - name: last-statistics-left-at-their-defaults
    replace: [['{"bn": running(8)}', '{"bn": {"mean": np.zeros(8), "var": np.ones(8)}}']]
    phase: weights
    layer: up2.bn
    cause: weight-value
  - name: seed-reshaped-channels-last
    replace: [['h.reshape(-1, 16, 2, 3).transpose(0, 2, 3, 1)', 'h.reshape(-1, 2, 3, 16)']]
    phase: forward
    lines: ['h.reshape(', 'name="seed_bn"']
    cause: tensor-layout
  - name: output-padding-on-the-wrong-side
    replace: [['pad=(1, 2)', 'pad=(2, 1)']]
    phase: forward
    lines: ['pad=(2, 1)', 'nn.ConvTranspose(']
    layer: up2
    cause: padding
  - name: half-pixel-centres
    replace: [['jnp.pad(double(x), ', "jax.image.resize(x, (len(x), 16, 24, 8), \"bilinear\")\n        x = jnp.pad(x, "]]
    phase: forward
    lines: ['jax.image.resize(']
    layer: refine
    cause: resize-convention
  - name: default-instance-norm-epsilon
    replace: [['epsilon=1e-5, ', '']]
    phase: forward
    lines: ['nn.InstanceNorm(']
    layer: refine.norm
    cause: norm-epsilon
  - name: shuffled-as-depth-to-space
    replace: [['x.reshape(b, h, w, -1, 2, 2).transpose(0, 1, 4, 2, 5, 3)', 'x.reshape(b, h, w, 2, 2, -1).swapaxes(2, 3)']]
    phase: forward
    lines: ['cells', 'shuffle(h)']
    cause: tensor-layout
rewrites:
  - name: batch-norm-folded-by-the-converter
    replace:
      - ['[self.pad] * 2, use_bias=False, ', '[self.pad] * 2, ']
      - ["        x = nn.BatchNorm(use_running_average=True, name=\"bn\")(x)\n", '']
      - - 'params = {'
        - |-
          def folded(i):
                  norm = affine(i + 1) | running(i + 1)
                  gain = norm["scale"] / np.sqrt(norm["var"] + 1e-5)
                  return {"deconv": {"kernel": deconv(i) * gain, "bias": norm["bias"] - norm["mean"] * gain}}

              params = {
      - ['{"deconv": {"kernel": deconv(4)}, "bn": affine(5)}', 'folded(4)']
      - ['{"deconv": {"kernel": deconv(7)}, "bn": affine(8)}', 'folded(7)']
      - [', "up1": {"bn": running(5)}, "up2": {"bn": running(8)}', '']
  - name: converter-permutes-instead-of-the-model
    replace:
      - ['h.reshape(-1, 16, 2, 3).transpose(0, 2, 3, 1)', 'h.reshape(-1, 2, 3, 16)']
      - ['params = {', "order = np.arange(96).reshape(16, 6).T.ravel()\n    params = {"]
      - ['sd["main.0.weight"].T, "bias": sd["main.0.bias"]', 'sd["main.0.weight"][order].T, "bias": sd["main.0.bias"][order]']
  - name: zeros-inserted-before-a-plain-convolution
    replace:
      - - 'x = nn.ConvTranspose(self.features, window, (2, 2), [self.pad] * 2,'
        - |-
          b, h, w, c = x.shape
                  x = jnp.zeros((b, 2 * h - 1, 2 * w - 1, c), x.dtype).at[:, ::2, ::2].set(x)
                  x = nn.Conv(self.features, window, 1, [self.pad] * 2,
  - name: resize-by-matrices-and-tanh-before-shuffle
    replace:
      - - |-
          below = np.minimum(at.astype(int), n - 2)
                  share = np.expand_dims(at - below, tuple(range(1, 4 - axis)))
                  x = x.take(below, axis) * (1 - share) + x.take(below + 1, axis) * share
        - |-
          tent = np.maximum(0, 1 - abs(at - np.arange(n)[:, None]))
                  x = jnp.moveaxis(jnp.tensordot(x, tent, (axis, 0)), -1, axis)
      - ['jnp.tanh(shuffle(h))', 'shuffle(jnp.tanh(h))']
