faults:
  - name: default-rotary-base
    replace: [['theta: float = 5e4', 'theta: float = 1e4']]
    phase: forward
    lines: ['theta', 'self.angles[:t]', 'return x * cos', 'rope(q, cos, sin)']
    cause: position-encoding
  - name: rotary-pairs-interleaved
    replace:
      - ['x.chunk(2, -1)', 'x[..., ::2], x[..., 1::2]']
      - ['torch.cat((-hi, lo), -1)', 'torch.stack((-hi, lo), -1).flatten(-2)']
      - ['.repeat(1, 2)', '.repeat_interleave(2, 1)']
    phase: forward
    lines: ['x[..., ::2]', 'return x * cos', 'rope(q, cos, sin)', '.repeat_interleave(2, 1)', 'self.angles[:t]']
    cause: position-encoding
    also: [tensor-layout]
  - name: key-heads-tiled
    replace: [['z.repeat_interleave(a.n_head // a.n_kv, 1)', 'z.repeat(1, a.n_head // a.n_kv, 1, 1)']]
    phase: forward
    lines: ['z.repeat(', 'F.scaled_dot_product_attention(']
    layer: blocks.0.attn
    cause: tensor-layout
  - name: window-one-too-wide
    replace: [['triu_(1 - a.window)', 'triu_(-a.window)']]
    phase: forward
    lines: ['triu_(', 'F.scaled_dot_product_attention(']
    cause: attention-mask
  - name: head-size-derived-from-width
    replace: [['* self.training)', '* self.training, scale=(a.dim / a.n_head) ** -0.5)']]
    phase: forward
    lines: ['F.scaled_dot_product_attention(']
    layer: blocks.0.attn
    cause: attention-scale
  - name: attention-dropout-by-default
    replace: [['attn_drop: float = 0.0', 'attn_drop: float = 0.1']]
    phase: forward
    lines: ['attn_drop']
    layer: blocks.0.attn
    cause: dropout-rate
    also: [train-mode]
  - name: values-cached-in-bfloat16
    replace: [['(q, k, v, mask, ', '(q, k, v.bfloat16().float(), mask, ']]
    phase: forward
    lines: ['v.bfloat16()']
    layer: blocks.0.attn
    cause: precision
  - name: default-epsilon-in-second-norm
    replace: [['self.n2 = nn.RMSNorm(a.dim, 1e-5)', 'self.n2 = nn.RMSNorm(a.dim)']]
    phase: forward
    lines: ['self.n2']
    layer: blocks.0.n2
    cause: norm-epsilon
  - name: logits-not-capped
    replace: [['return logits.div_(a.cap).tanh() * a.cap', 'return logits']]
    phase: forward
    lines: ['return logits', 'self.head']
    cause: null
    also: [activation-function]
rewrites:
  - name: rotary-by-complex-product
    replace:
      - - 'return x * cos + torch.cat((-hi, lo), -1) * sin'
        - |-
          turned = torch.complex(lo, hi) * torch.complex(cos, sin).chunk(2, -1)[0]
              return torch.cat((turned.real, turned.imag), -1)
  - name: native-groups-and-split-scale
    replace:
      - ['k, v = (z.repeat_interleave(a.n_head // a.n_kv, 1) for z in (k, v))',
         'q, k = q * a.d_head**-0.25, k * a.d_head**-0.25']
      - ['* self.training)', '* self.training, scale=1.0, enable_gqa=True)']
  - name: positions-start-at-a-cache-offset
    replace: [['self.angles[:t].cos(), self.angles[:t].sin()', 'self.angles[3 : 3 + t].cos(), self.angles[3 : 3 + t].sin()']]
  - name: feed-forward-in-two-shards
    replace:
      - - 'return self.down(F.silu(g) * u).add_(x)'
        - |-
          shards = zip((g * u * g.sigmoid()).chunk(2, -1), self.down.weight.chunk(2, 1), strict=True)
                  for hidden, weight in shards:
                      x = x + F.linear(hidden, weight)
                  return x
