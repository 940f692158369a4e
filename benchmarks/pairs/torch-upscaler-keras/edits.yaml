faults:
  - name: symmetric-for-reflect
    replace: [['mode="reflect"', 'mode="symmetric"']]
    phase: forward
    lines: ['ops.pad(', 'ReflectionPadding(size // 2', 'layers.Conv2D(filters', 'encoder_stage(image']
    cause: padding
  - name: default-instance-norm-epsilon
    replace: [['epsilon=1e-5, ', '']]
    phase: forward
    lines: ['layers.GroupNormalization(', 'encoder_stage(image']
    layer: stem_norm
    cause: norm-epsilon
  - name: one-group-for-instance-norm
    replace: [['groups=-1', 'groups=1']]
    phase: forward
    lines: ['layers.GroupNormalization(', 'encoder_stage(image']
    layer: stem_norm
    cause: norm-axes
  - name: weight-norm-over-torch-axes
    replace: [['axis=(0, 1, 2)', 'axis=(1, 2, 3)']]
    phase: forward
    lines: ['norm = ops.sqrt(', 'kernel = self.v', 'ops.conv(', 'WeightNormConv(14']
    layer: widen
    cause: norm-axes
  - name: residual-not-scaled
    replace: [['0.2 * residual', 'residual']]
    phase: forward
    lines: ['name="skip"']
    cause: null
  - name: max-pooled-gate
    replace: [['layers.AveragePooling2D(', 'layers.MaxPooling2D(']]
    phase: forward
    lines: ['layers.MaxPooling2D(']
    layer: gate_pool
    cause: null
  - name: depth-to-space-order
    replace: [['depth // 4, 2, 2))', '2, 2, depth // 4))'], ['(0, 1, 4, 2, 5, 3)', '(0, 1, 3, 2, 4, 5)']]
    phase: forward
    lines: ['ops.reshape(', 'ops.transpose(', 'PixelShuffle(name']
    layer: shuffle
    cause: tensor-layout
  - name: zero-padded-last-convolution
    replace: [['ReflectionPadding(1, ', 'layers.ZeroPadding2D(1, ']]
    phase: forward
    lines: ['name="rgb_pad"', 'name="rgb"']
    cause: padding
  - name: nearest-base-image
    replace: [['interpolation="bilinear", ', '']]
    phase: forward
    lines: ['name="base"']
    layer: base
    cause: resize-convention
rewrites:
  - name: weight-norm-applied-to-the-output
    replace:
      - ['kernel = self.v * (self.g / norm)', 'gain = self.g / norm']
      - ['ops.conv(x, kernel, padding="same")', 'ops.conv(x, self.v, padding="same") * gain']
  - name: repeat-and-resize-ops
    replace:
      - ['layers.UpSampling2D(2, name="up")(x)', 'ops.repeat(ops.repeat(x, 2, axis=1), 2, axis=2)']
      - ['layers.UpSampling2D(2, interpolation="bilinear", name="base")(image)',
         'layers.Resizing(24, 32, name="base")(image)']
  - name: activation-before-the-shuffle
    replace:
      - - |-
          x = PixelShuffle(name="shuffle")(x)
              x = layers.PReLU(shared_axes=[1, 2, 3], name="shuffle_act")(x)
        - |-
          x = layers.PReLU(shared_axes=[1, 2, 3], name="shuffle_act")(x)
              x = PixelShuffle(name="shuffle")(x)
