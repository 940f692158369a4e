faults:
  - name: embeddings-not-scaled
    replace: [['self.table(tokens) * DIM**0.5', 'self.table(tokens)']]
    phase: forward
    lines: ['self.table(tokens)', 'return x + sinusoids(']
    layer: source_embedding
    cause: null
    also: [input-scaling]
  - name: sines-then-cosines
    replace: [['table[:, 0::2], table[:, 1::2]', 'table[:, : DIM // 2], table[:, DIM // 2 :]']]
    phase: forward
    lines: ['return x + sinusoids(', 'np.sin(angles)']
    layer: source_embedding
    cause: position-encoding
  - name: gelu-for-relu
    replace: [['nnx.relu(', 'nnx.gelu(']]
    phase: forward
    lines: ['nnx.gelu(']
    layer: encoder.0.mlp
    cause: activation-function
  - name: norm-before-the-encoder-mlp
    replace: [['self.mlp_norm(x + self.mlp(x))', 'x + self.mlp(self.mlp_norm(x))']]
    phase: forward
    lines: ['x + self.mlp(self.mlp_norm(x))', 'self.mlp_norm = ', 'self.up']
    layer: encoder.0
    cause: null
  - name: target-padding-not-masked
    replace: [['causal & (target != 0)[:, None, None, :]', 'causal[None, None]']]
    phase: forward
    lines: ['self.self_attention', 'target_mask = ']
    layer: decoder.0
    cause: attention-mask
  - name: cross-attention-sees-padding
    replace: [['(h, memory, mask=source_mask)', '(h, memory)']]
    phase: forward
    lines: ['self.cross_attention']
    layer: decoder.0
    cause: attention-mask
  - name: skip-from-the-layer-input
    replace: [['self.cross_norm(h + context)', 'self.cross_norm(y + context)']]
    phase: forward
    lines: ['y + context']
    layer: decoder.0
    cause: null
  - name: default-epsilon-in-the-last-norm
    replace: [['decoder_norm = nnx.LayerNorm(DIM, epsilon=1e-5, ', 'decoder_norm = nnx.LayerNorm(DIM, ']]
    phase: forward
    lines: ['self.decoder_norm']
    layer: decoder_norm
    cause: norm-epsilon
  - name: encoder-left-frozen
    replace: [['import jax.numpy as jnp', "import jax\nimport jax.numpy as jnp"],
              ['memory = self.encoder_norm(x)', 'memory = jax.lax.stop_gradient(self.encoder_norm(x))']]
    phase: gradient
    cause: stop-gradient
rewrites:
  - name: flax-mask-helpers
    replace:
      - ['jnp.tril(jnp.ones((target.shape[1], target.shape[1]), bool))', 'nnx.make_causal_mask(target)']
      - ['causal & (target != 0)[:, None, None, :]',
         'nnx.combine_masks(causal, nnx.make_attention_mask(jnp.ones_like(target), target != 0))']
  - name: positions-computed-in-jax
    replace:
      - - |-
          angles = np.arange(length)[:, None] / 10000 ** (np.arange(0, DIM, 2) / DIM)
              table = np.zeros((length, DIM), np.float32)
              table[:, 0::2], table[:, 1::2] = np.sin(angles), np.cos(angles)
              return table
        - |-
          rates = jnp.exp(-jnp.log(10000.0) * jnp.arange(0, DIM, 2) / DIM)
              angles = jnp.arange(length)[:, None] * rates
              return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(length, DIM)
  - name: written-out-cross-attention
    replace:
      - - 'context = self.cross_attention(h, memory, mask=source_mask)'
        - |-
          cross = self.cross_attention
                  scores = jnp.einsum("bqhd,bkhd->bhqk", cross.query(h), cross.key(memory)) / (DIM // HEADS) ** 0.5
                  weights = nnx.softmax(scores + jnp.where(source_mask, 0.0, -1e9))
                  context = cross.out(jnp.einsum("bhqk,bkhd->bqhd", weights, cross.value(memory)))
