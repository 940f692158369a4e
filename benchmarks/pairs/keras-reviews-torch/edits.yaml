faults:
  - name: recurrent-gru-bias-in-keras-order
    replace: [['reset_first(biases[1])', 'biases[1]']]
    phase: weights
    layer: gru
    cause: weight-layout
    also: [rnn-convention]
  - name: attention-output-not-transposed
    replace: [['wo.reshape(12, 12).T', 'wo.reshape(12, 12)']]
    phase: weights
    layer: attention
    cause: weight-layout
  - name: convolution-kernel-reshaped
    replace: [['.transpose(2, 1, 0)', '.reshape(6, 10, 4)']]
    phase: weights
    layer: conv
    cause: weight-layout
  - name: forget-bias-added-again
    replace: [['{suffix}"] = np.zeros_like(bias)', '{suffix}"] = np.repeat(np.float32([0, 1, 0, 0]), 7)']]
    phase: weights
    layer: lstm
    cause: weight-value
    also: [rnn-convention]
  - name: lstm-reads-the-padding
    replace:
      - - |-
          packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
                  packed, _ = self.lstm(packed)
        - |-
          x, _ = self.lstm(x)
                  packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    phase: forward
    lines: ['self.lstm']
    layer: lstm
    cause: null
    also: [rnn-convention, padding]
  - name: attention-sees-padding
    replace: [[', key_padding_mask=~mask', '']]
    phase: forward
    lines: ['self.attention']
    layer: attention
    cause: attention-mask
  - name: default-layer-norm-epsilon
    replace: [['nn.LayerNorm(12, eps=1e-3)', 'nn.LayerNorm(12)']]
    phase: forward
    lines: ['self.norm']
    layer: norm
    cause: norm-epsilon
  - name: mean-divides-by-padded-length
    replace: [['.sum(1) / lengths.unsqueeze(-1)', '.mean(1)']]
    phase: forward
    lines: ['summary = ']
    cause: null
    also: [pool-divisor]
  - name: even-kernel-padded-on-the-left
    replace: [['(1, 2), (1, 2))', '(1, 2), (2, 1))']]
    phase: forward
    lines: ['F.pad(', 'self.conv']
    cause: padding
rewrites:
  - name: same-padding-and-pooling-ops
    replace:
      - ['nn.Conv1d(10, 6, 4)', 'nn.Conv1d(10, 6, 4, padding="same")']
      - ['padded = F.pad(embedded.transpose(1, 2), (1, 2))', 'responses = self.conv(embedded.permute(0, 2, 1))']
      - ['F.relu(self.conv(padded)).amax(2)', 'F.adaptive_max_pool1d(responses, 1).squeeze(2).relu()']
  - name: fused-attention-and-pooling-by-matmul
    replace:
      - ['key_padding_mask=~mask', 'key_padding_mask=~mask, need_weights=False']
      - ['(states * mask.unsqueeze(-1)).sum(1) / lengths.unsqueeze(-1)',
         'torch.einsum("bt,btd->bd", mask / lengths[:, None], states)']
  - name: lstm-bias-split-evenly
    replace:
      - ['{suffix}"] = bias', '{suffix}"] = bias / 2']
      - ['{suffix}"] = np.zeros_like(bias)', '{suffix}"] = bias / 2']
