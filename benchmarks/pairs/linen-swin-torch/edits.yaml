faults:
  - name: default-unbiased-variance
    replace: [['unbiased=False, ', '']]
    phase: forward
    lines: ['torch.var_mean(', 'x = (x - u)', 'torch.addcmul(']
    layer: stem.norm
    cause: norm-variance
  - name: one-group-for-layer-norm
    replace: [['self.norm = LayerNorm2d(dim)', 'self.norm = nn.GroupNorm(1, dim, eps=1e-6)']]
    phase: forward
    lines: ['nn.GroupNorm(', 'x = self.norm(x)']
    layer: stage1.norm
    cause: norm-axes
  - name: patches-merged-row-first
    replace: [['for col in (0, 1) for row in (0, 1)', 'for row in (0, 1) for col in (0, 1)']]
    phase: forward
    lines: ['torch.cat(', 'self.reduction(self.norm(x))']
    layer: downsample
    cause: tensor-layout
  - name: offsets-from-key-to-query
    replace: [['coords[:, None] - coords[None, :]', 'coords[None, :] - coords[:, None]']]
    phase: forward
    lines: ['relative = ', 'self.bias_table[', 'attn.softmax(']
    layer: stage2.0.attn
    cause: position-encoding
    also: [tensor-layout]
  - name: masks-spread-over-the-wrong-windows
    replace: [['mask.repeat(B_ // len(mask), 1, 1)', 'mask.repeat_interleave(B_ // len(mask), 0)']]
    phase: forward
    lines: ['mask.repeat_interleave(', 'attn.softmax(']
    layer: stage2.1.attn
    cause: attention-mask
    also: [tensor-layout]
  - name: tanh-gelu-in-window-blocks
    replace: [['self.fc1(self.norm2(x))))', 'self.fc1(self.norm2(x)), approximate="tanh"))']]
    phase: forward
    lines: ['F.gelu(']
    layer: stage2.0
    cause: gelu-approximation
  - name: shift-never-undone
    replace: [["        if self.shift:\n            y = torch.roll(y, shifts=(self.shift, self.shift), dims=(1, 2))\n", '']]
    phase: forward
    lines: ['y = y.view(', 'x = x + y']
    layer: stage2.1
    cause: null
    also: [tensor-layout]
  - name: dropout-ignores-mode
    replace: [[', training=self.training', '']]
    phase: forward
    lines: ['F.dropout(']
    cause: train-mode
    also: [dropout-rate]
  - name: pooled-before-last-norm
    replace: [['F.adaptive_avg_pool2d(self.norm(x).permute(0, 3, 1, 2), 1).flatten(1)', 'self.norm(x.mean((1, 2)))']]
    phase: forward
    lines: ['self.norm(x.mean(']
    cause: null
rewrites:
  - name: key-bias-left-out
    replace:
      - - 'q, k, v = self.qkv(x).reshape('
        - |-
          used = torch.tensor([1.0, 0.0, 1.0]).repeat_interleave(C)  # the softmax cancels the keys' bias
                  q, k, v = F.linear(x, self.qkv.weight, self.qkv.bias * used).reshape(
  - name: layer-scale-folded-into-the-kernel
    replace:
      - - |-
          x = self.mlp(x)
                  x = x.mul(self.gamma)
        - |-
          last, gamma = self.mlp[2], self.gamma.flatten()
                  x = F.conv2d(self.mlp[:2](x), last.weight * gamma.view(-1, 1, 1, 1), last.bias * gamma)
  - name: shifted-before-norm-and-merged-by-unshuffle
    replace:
      - - |-
          y = self.norm1(x)
                  if self.shift:
                      y = torch.roll(y, shifts=(-self.shift, -self.shift), dims=(1, 2))
        - 'y = self.norm1(x[:, (torch.arange(H) + self.shift) % H][:, :, (torch.arange(W) + self.shift) % W])'
      - - |-
          x = x.permute(0, 2, 3, 1)
                  x = torch.cat([x[:, row::2, col::2] for col in (0, 1) for row in (0, 1)], -1)
        - 'x = F.pixel_unshuffle(x, 2).unflatten(1, (-1, 2, 2)).permute(0, 4, 5, 3, 2, 1).flatten(3)'
  - name: classify-every-position-then-average
    replace:
      - ['F.adaptive_avg_pool2d(self.norm(x).permute(0, 3, 1, 2), 1).flatten(1)', 'self.norm(x).flatten(1, 2)']
      - ['return self.head(x)', 'return self.head(x).mean(1)']
