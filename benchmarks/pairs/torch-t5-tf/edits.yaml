faults:
  - name: cross-attention-scaled
    replace: [['heads = attend(q, k, v, allowed)', 'heads = attend(q * K**-0.5, k, v, allowed)']]
    phase: forward
    lines: ['heads = attend(', 'z = tf.einsum(', 'tf.nn.softmax(']
    layer: dec.cross.0
    cause: attention-scale
  - name: cross-attention-sees-padding
    replace: [['cross(y, memory, real)', 'cross(y, memory, tf.ones_like(real))']]
    phase: forward
    lines: ['tf.ones_like(real)', 'heads = attend(', 'tf.nn.softmax(']
    layer: dec
    cause: attention-mask
  - name: two-sided-buckets-in-decoder
    replace: [['buckets(y.shape[1], False)', 'buckets(y.shape[1], True)']]
    phase: forward
    lines: ['buckets(y.shape[1], True)', 'z = tf.einsum(', 'tf.nn.softmax(']
    layer: dec
    cause: position-encoding
  - name: exact-gelu
    replace: [['tf.nn.gelu(a, approximate=True)', 'tf.nn.gelu(a)']]
    phase: forward
    lines: ['tf.nn.gelu(']
    layer: enc.mlp.0
    cause: gelu-approximation
  - name: softmax-over-queries
    replace: [['tf.where(allowed, z, -1e9))', 'tf.where(allowed, z, -1e9), axis=2)']]
    phase: forward
    lines: ['tf.nn.softmax(']
    layer: enc.attn.0
    cause: softmax-axis
  - name: keras-epsilon-in-last-norm
    replace: [['return rms(y, self.g)', 'return rms(y, self.g, 1e-3)']]
    phase: forward
    lines: ['rms(y, self.g, 1e-3)', 'tf.math.rsqrt(']
    layer: dec
    cause: norm-epsilon
  - name: memory-cached-in-half
    replace: [['tgt), memory, real)', 'tgt), tf.cast(tf.cast(memory, tf.float16), tf.float32), real)']]
    phase: forward
    lines: ['tf.float16', 'memory, self.kv']
    cause: precision
  - name: encoder-cut-off-from-gradient
    replace: [['"bmd,dshk->sbmhk", memory, ', '"bmd,dshk->sbmhk", tf.stop_gradient(memory), ']]
    phase: gradient
    cause: stop-gradient
  - name: tied-logits-not-rescaled
    replace: [['y / D**0.5, ', 'y, ']]
    phase: forward
    lines: ['"bqd,vd->bqv"']
    cause: null
rewrites:
  - name: keys-absorbed-into-queries
    replace:
      - - |-
          k, v = tf.unstack(tf.einsum("bmd,dshk->sbmhk", memory, self.kv))
                  heads = attend(q, k, v, allowed)
        - |-
          z = tf.einsum("bqhd,bmd->bhqm", tf.einsum("bqhk,dhk->bqhd", q, self.kv[:, 0]), memory)
                  read = tf.einsum("bhqm,bmd->bqhd", tf.nn.softmax(tf.where(allowed, z, -1e9)), memory)
                  heads = tf.einsum("bqhd,dhk->bqhk", read, self.kv[:, 1])
  - name: softmax-normalised-after-values
    replace:
      - - |-
          p = tf.nn.softmax(tf.where(allowed, z, -1e9))
              return tf.einsum("bhqm,bmhk->bqhk", p, v)
        - |-
          z = tf.where(allowed, z, -1e9)
              e = tf.exp(z - tf.stop_gradient(tf.reduce_max(z, -1, keepdims=True)))
              return tf.einsum("bhqm,bmhk->bqhk", e, v) / tf.einsum("bhqm->bqh", e)[..., None]
  - name: lookups-by-one-hot
    replace:
      - ['tf.gather(self.rel, buckets(x.shape[1], True), axis=1)',
         'tf.einsum("hn,qmn->hqm", self.rel, tf.one_hot(buckets(x.shape[1], True), BUCKETS))']
      - ['tf.gather(self.emb, src)', 'tf.one_hot(src, V) @ self.emb']
      - ['tf.gather(self.emb, tgt)', 'tf.one_hot(tgt, V) @ self.emb']
  - name: scales-moved-into-kernels
    replace:
      - ['rms(x, self.g) @ self.wi', 'rms(x, 1.0) @ (self.g[:, None] * self.wi)']
      - ['y / D**0.5, self.emb)', 'y, self.emb * D**-0.5)']
