faults:
  - name: counts-not-centred
    replace: [['(counts - 100.0) * 0.01', 'counts * 0.01']]
    phase: forward
    lines: ['centred']
    layer: encoder
    cause: input-scaling
  - name: batch-statistics-at-inference
    replace: [['training=False', 'training=True']]
    phase: forward
    lines: ['self.norm']
    layer: encoder
    cause: train-mode
  - name: elu-for-selu
    replace: [['activations.selu', 'activations.elu']]
    phase: forward
    lines: ['activations.elu']
    layer: encoder
    cause: activation-function
  - name: scores-divided-by-width
    replace: [['* self.units**-0.5', '/ self.units']]
    phase: forward
    lines: ['/ self.units', 'ops.softmax(scores)']
    layer: attention
    cause: attention-scale
  - name: padding-scores-zeroed
    replace: [['scores -= 1e9 * (1.0 - ops.cast(is_real, scores.dtype))', 'scores *= ops.cast(is_real, scores.dtype)']]
    phase: forward
    lines: ['scores *= ', 'ops.softmax(scores)']
    layer: attention
    cause: attention-mask
  - name: default-leaky-slope
    replace: [['LeakyReLU(0.1, ', 'LeakyReLU(']]
    phase: forward
    lines: ['self.activation']
    layer: activation
    cause: activation-parameter
  - name: wrong-pairs-of-fields
    replace: [['itertools.combinations(fields, 2)', 'itertools.product(fields[:2], fields[1:])']]
    phase: forward
    lines: ['couples', 'features = ops.concatenate(']
    cause: null
  - name: query-normalised-by-absolute-sum
    replace: [['ops.normalize(interest)', 'ops.normalize(interest, order=1)']]
    phase: forward
    lines: ['ops.normalize(']
    cause: null
  - name: watch-loss-trains-the-click-task
    replace: [['ops.stop_gradient(p_click)', 'p_click']]
    phase: gradient
    cause: stop-gradient
rewrites:
  - name: towers-before-mixing
    replace:
      - ['shares[:, i : i + 1] * opinion for', 'shares[:, i : i + 1] * self.tower(opinion) for']
      - ['ops.squeeze(self.tower(mixed), -1)', 'mixed[:, 0]']
  - name: history-projected-instead-of-candidate
    replace:
      - - |-
          query = ops.expand_dims(self.project(candidate), 1)
                  scores = ops.sum(query * watched, axis=-1) * self.units**-0.5
        - |-
          keys = ops.matmul(watched, ops.transpose(self.project.kernel) * self.units**-0.5)
                  scores = ops.einsum("btd,bd->bt", keys, candidate)
      - ['use_bias=False, name="project")', "use_bias=False, name=\"project\")\n        self.project.build((None, units))"]
  - name: dot-products-from-squares
    replace:
      - ['ops.sum(a * b, axis=-1, keepdims=True)', 'ops.sum(ops.square(a + b) - ops.square(a - b), -1, keepdims=True) / 4']
      - ['ops.softplus(self.watch(features, opinions))', '-ops.log_sigmoid(-self.watch(features, opinions))']
  - name: one-lookup-and-masking-after-softmax
    replace:
      - - 'user, item = self.user_table(user_id), self.item_table(item_id)'
        - |-
          rows = self.item_table(ops.concatenate([recent_ids, item_id[:, None]], axis=1))
                  user, item = self.user_table(user_id), rows[:, -1]
      - ['self.item_table(recent_ids)', 'rows[:, :-1]']
      - - |-
          scores -= 1e9 * (1.0 - ops.cast(is_real, scores.dtype))
                  weights = ops.softmax(scores)
        - |-
          weights = ops.softmax(scores) * ops.cast(is_real, scores.dtype)
                  weights /= ops.sum(weights, axis=-1, keepdims=True)
