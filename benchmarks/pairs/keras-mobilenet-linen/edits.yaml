faults:
  - name: pixels-centred-on-128
    replace: [['pixels / 127.5 - 1', 'pixels / 128 - 1']]
    phase: forward
    lines: ['pixels / 128']
    cause: input-scaling
  - name: symmetric-depthwise-padding
    replace: [['self.stride, "SAME", ', 'self.stride, self.k // 2, ']]
    phase: forward
    lines: ['dw = nn.Conv(', 'y = dw(y)']
    layer: mb1
    cause: padding
  - name: relu-without-cap
    replace: [['act=nn.relu6', 'act=nn.relu']]
    phase: forward
    lines: ['act=nn.relu', 'self.act(']
    layer: mb1
    cause: activation-function
    also: [activation-parameter]
  - name: hard-sigmoid-with-the-older-slope
    replace: [['nn.hard_sigmoid(s)', 'jnp.clip(0.2 * s + 0.5, 0, 1)']]
    phase: forward
    lines: ['jnp.clip(']
    layer: mb2
    cause: activation-parameter
  - name: smooth-swish-in-last-block
    replace: [['se=10, ', 'se=10, act=nn.swish, ']]
    phase: forward
    lines: ['act=nn.swish', 'self.act(norm("bn1")']
    layer: mb3
    cause: activation-function
  - name: default-epsilon-in-head
    replace: [['norm("bn")(a)', 'nn.BatchNorm(use_running_average=True, name="bn")(a)']]
    phase: forward
    lines: ['name="bn")(a)']
    layer: head
    cause: norm-epsilon
  - name: average-counts-padding
    replace: [[', count_include_pad=False', '']]
    phase: forward
    lines: ['nn.avg_pool(']
    layer: head
    cause: pool-divisor
  - name: cubic-upsampling
    replace: [['"bilinear"', '"bicubic"']]
    phase: forward
    lines: ['jax.image.resize(']
    layer: head
    cause: resize-convention
  - name: squeeze-by-sum
    replace: [['x.mean((1, 2))', 'x.sum((1, 2))']]
    phase: forward
    lines: ['x.sum((1, 2))', 'name="reduce"']
    layer: mb2
    cause: null
    also: [pool-divisor]
rewrites:
  - name: classify-then-upsample
    replace:
      - ['a = jax.image.resize(', "a = nn.Dense(self.classes, name=\"high_cls\")(a)\n        a = jax.image.resize("]
      - ['+ nn.Dense(self.classes, name="high_cls")(a)', '+ a']
  - name: written-out-hard-activations
    replace:
      - ['act: Callable = nn.hard_swish', 'act: Callable = lambda v: v * jnp.clip(v + 3, 0, 6) / 6']
      - ['act=nn.relu6', 'act=lambda v: nn.relu(v) - nn.relu(v - 6)']
      - ['gate = nn.hard_sigmoid(s)', 'gate = nn.relu6(s + 3)']
      - ['return x * gate[:, None, None]', 'return jnp.einsum("bhwc,bc->bhwc", x / 6, gate)']
  - name: norm-as-one-multiply-add
    replace:
      - - 'def norm(name):'
        - |-
          class FrozenNorm(nn.Module):
              @nn.compact
              def __call__(self, x):
                  shape = x.shape[-1:]
                  mean = self.variable("batch_stats", "mean", jnp.zeros, shape).value
                  var = self.variable("batch_stats", "var", jnp.ones, shape).value
                  gain = self.param("scale", nn.initializers.ones, shape) / jnp.sqrt(var + 1e-3)
                  return x * gain + (self.param("bias", nn.initializers.zeros, shape) - mean * gain)


          def norm(name):
      - ['nn.BatchNorm(use_running_average=True, epsilon=1e-3, name=name)', 'FrozenNorm(name=name)']
  - name: stride-by-slicing-and-squeeze-after-dense
    replace:
      - ['window, self.stride, "SAME", ', 'window, 1, "SAME", ']
      - ['y = dw(y)', 'y = dw(y)[:, self.stride - 1 :: self.stride, self.stride - 1 :: self.stride]']
      - ["        s = x.mean((1, 2))\n", '']
      - ['name="reduce")(s))', 'name="reduce")(x).mean((1, 2)))']
