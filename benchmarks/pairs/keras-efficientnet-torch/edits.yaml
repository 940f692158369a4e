faults:
  - name: preprocessing-of-the-larger-variants
    replace: [['(pixels / 255 - self.mean) / self.std', 'pixels / 128 - 1']]
    phase: forward
    lines: ['pixels / 128 - 1']
    cause: input-scaling
  - name: extra-padding-in-front
    replace: [['return total // 2, total - total // 2', 'return total - total // 2, total // 2']]
    phase: forward
    lines: ['F.pad(', 'x = self.conv(x)', 'self.conv = ', 'return total - ']
    layer: stem
    cause: padding
  - name: padding-assumes-even-sizes
    replace: [['kernel - (size % stride or stride)', 'kernel - stride']]
    phase: forward
    lines: ['F.pad(', 'x = self.conv(x)', 'self.conv = ', 'total = max(']
    layer: blocks.3.depthwise
    cause: padding
  - name: activation-after-the-skip
    replace: [['x + F.silu(self.project(x))', 'F.silu(x + self.project(x))']]
    phase: forward
    lines: ['F.silu(x + self.project(x))']
    layer: blocks.0
    cause: null
  - name: relu-in-squeeze-excite
    replace: [['F.silu(self.fc1(scale))', 'F.relu(self.fc1(scale))']]
    phase: forward
    lines: ['F.relu(']
    layer: blocks.3.se
    cause: activation-function
  - name: inverted-block-without-skip
    replace: [['return h + x if self.has_skip else h', 'return h']]
    phase: forward
    lines: ['h = self.project(h)', 'return h', 'self.head_conv', 'return self.bn(x)']
    cause: null
  - name: default-epsilon-in-the-head
    replace: [['nn.BatchNorm2d(64, eps=BN_EPS)', 'nn.BatchNorm2d(64)']]
    phase: forward
    lines: ['self.head_bn']
    layer: head_bn
    cause: norm-epsilon
  - name: dropout-always-on
    replace: [['F.dropout(pooled, 0.2, self.training)', 'F.dropout(pooled, 0.2)']]
    phase: forward
    lines: ['F.dropout(']
    cause: train-mode
  - name: softmax-over-the-batch
    replace: [['dim=1)', 'dim=0)']]
    phase: forward
    lines: ['F.softmax(']
    cause: softmax-axis
rewrites:
  - name: statistics-in-pixel-units
    replace: [['(pixels / 255 - self.mean) / self.std', '(pixels - 255 * self.mean) / (255 * self.std)']]
  - name: linear-squeeze-excite
    replace:
      - ['nn.Conv2d(channels, squeezed, 1)', 'nn.Linear(channels, squeezed)']
      - ['nn.Conv2d(squeezed, channels, 1)', 'nn.Linear(squeezed, channels)']
      - ['F.adaptive_avg_pool2d(x, 1)', 'x.flatten(2).mean(-1)']
      - ['torch.sigmoid(self.fc2(scale))', 'self.fc2(scale).sigmoid()[:, :, None, None]']
  - name: batch-norm-folded-on-the-fly
    replace:
      - - |-
          x = self.conv(x)
                  return self.bn(x)
        - |-
          gain = self.bn.weight * torch.rsqrt(self.bn.running_var + self.bn.eps)
                  weight = self.conv.weight * gain.view(-1, 1, 1, 1)
                  bias = self.bn.bias - self.bn.running_mean * gain
                  return F.conv2d(x, weight, bias, self.stride, groups=self.conv.groups)
