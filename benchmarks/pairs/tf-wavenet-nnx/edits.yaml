faults:
  - name: full-scale-off-by-one
    replace: [['/ 2**15', '/ 32767']]
    phase: forward
    lines: ['/ 32767']
    cause: input-scaling
  - name: centred-dilated-convolutions
    replace: [['padding="CAUSAL"', 'padding="SAME"']]
    phase: forward
    lines: ['padding="SAME"', 'self.gate_conv', 'self.filter_conv']
    layer: units.0
    cause: padding
  - name: features-repeated
    replace: [['jax.image.resize(mel, (*pcm.shape, mel.shape[-1]), "linear")', 'jnp.repeat(mel, 4, axis=1)']]
    phase: forward
    lines: ['jnp.repeat(']
    cause: resize-convention
  - name: statistics-per-sample-step
    replace: [['axes = (1, 2)', 'axes = -1']]
    phase: forward
    lines: ['axes = -1', 'centred', 'spread']
    layer: post.norm
    cause: norm-axes
  - name: unbiased-variance
    replace: [['x.var(axes, ', 'x.var(axes, ddof=1, ']]
    phase: forward
    lines: ['spread']
    layer: post.norm
    cause: norm-variance
  - name: default-leaky-slope
    replace: [[', negative_slope=0.2', '']]
    phase: forward
    lines: ['nnx.leaky_relu(']
    layer: post
    cause: activation-parameter
  - name: edge-frames-count-padding
    replace: [[', count_include_pad=False', '']]
    phase: forward
    lines: ['nnx.avg_pool(']
    layer: post
    cause: pool-divisor
  - name: gradient-through-level
    replace: [['jax.lax.stop_gradient(jnp.abs(x).mean((1, 2), keepdims=True))', 'jnp.abs(x).mean((1, 2), keepdims=True)']]
    phase: gradient
    cause: stop-gradient
  - name: dilation-cycle-never-restarts
    replace: [['2 ** (i % 3)', '2**i']]
    phase: forward
    lines: ['rates = [', 'kernel_dilation=', 'self.gate_conv', 'self.filter_conv']
    layer: units.3
    cause: null
rewrites:
  - name: convolution-as-shifted-products
    replace:
      - - 'class GatedUnit('
        - |-
          def taps(conv, x):
              d, length = conv.kernel_dilation, x.shape[1]
              x = jnp.pad(x, ((0, 0), (2 * d, 0), (0, 0)))
              return sum(x[:, i * d : i * d + length] @ conv.kernel[i] for i in range(3)) + conv.bias[...]


          class GatedUnit(
      - ['self.gate_conv(x)', 'taps(self.gate_conv, x)']
      - ['self.filter_conv(x)', 'taps(self.filter_conv, x)']
  - name: one-product-for-all-skips
    replace:
      - ['return x, self.to_skip(z)', 'return x, z']
      - ['total = 0.0', 'gated = []']
      - ['x, skip = unit(x, cond)', 'x, z = unit(x, cond)']
      - - 'total = total + skip'
        - |-
          gated.append(z)
                  kernel = jnp.concatenate([unit.to_skip.kernel[...] for unit in self.units])
                  total = jnp.concatenate(gated, -1) @ kernel + sum(unit.to_skip.bias[...] for unit in self.units)
  - name: project-then-pool
    replace:
      - ["        x = self.project(x)\n", '']
      - ['nnx.avg_pool(x, ', 'nnx.avg_pool(self.project(x), ']
      - ['nnx.leaky_relu(x, negative_slope=0.2)', '0.6 * x + 0.4 * jnp.abs(x)']
  - name: sigmoid-by-tanh-and-mean-of-skips
    replace:
      - ['nnx.sigmoid(gate) * jnp.tanh(filtered)', '(1 + jnp.tanh(gate / 2)) * (nnx.sigmoid(2 * filtered) - 0.5)']
      - ['self.post(total)', 'self.post(total / 4)']
      - ['+ 1e-8)', '+ 1e-8 / 16)']
