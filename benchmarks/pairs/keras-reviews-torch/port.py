"""The review rater in PyTorch, with a converter for its Keras weights."""

import numpy as np
import torch
import torch.nn.functional as F
from data import checkpoint
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Rater(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 10)
        self.lstm = nn.LSTM(10, 7, num_layers=2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(14, 12, batch_first=True)
        self.attention = nn.MultiheadAttention(12, 3, batch_first=True)
        self.norm = nn.LayerNorm(12, eps=1e-3)
        self.conv = nn.Conv1d(10, 6, 4)
        self.head = nn.Linear(18, 5)

    def read(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        packed, _ = self.lstm(packed)
        packed, _ = self.gru(packed)
        return pad_packed_sequence(packed, batch_first=True, total_length=x.size(1))[0]

    def forward(self, tokens):
        mask = tokens != 0
        lengths = mask.sum(1)
        embedded = self.embedding(tokens)

        states = self.read(embedded, lengths)
        attended, _ = self.attention(states, states, states, key_padding_mask=~mask)
        states = self.norm(states + attended)
        summary = (states * mask.unsqueeze(-1)).sum(1) / lengths.unsqueeze(-1)

        padded = F.pad(embedded.transpose(1, 2), (1, 2))
        ngrams = F.relu(self.conv(padded)).amax(2)
        return self.head(torch.cat([summary, ngrams], dim=1))


def convert_lstm(layers):
    state = {}
    for index, weights in enumerate(layers):
        for suffix, (kernel, recurrent, bias) in [("", weights[:3]), ("_reverse", weights[3:])]:
            state[f"lstm.weight_ih_l{index}{suffix}"] = kernel.T
            state[f"lstm.weight_hh_l{index}{suffix}"] = recurrent.T
            state[f"lstm.bias_ih_l{index}{suffix}"] = bias
            state[f"lstm.bias_hh_l{index}{suffix}"] = np.zeros_like(bias)
    return state


def reset_first(array):
    z, r, h = np.split(array, 3, axis=-1)
    return np.concatenate([r, z, h], axis=-1)


def convert_gru(kernel, recurrent, biases):
    return {
        "gru.weight_ih_l0": reset_first(kernel).T,
        "gru.weight_hh_l0": reset_first(recurrent).T,
        "gru.bias_ih_l0": reset_first(biases[0]),
        "gru.bias_hh_l0": reset_first(biases[1]),
    }


def convert_attention(wq, bq, wk, bk, wv, bv, wo, bo):
    return {
        "attention.in_proj_weight": np.concatenate([w.reshape(12, 12).T for w in (wq, wk, wv)]),
        "attention.in_proj_bias": np.concatenate([b.ravel() for b in (bq, bk, bv)]),
        "attention.out_proj.weight": wo.reshape(12, 12).T,
        "attention.out_proj.bias": bo,
    }


def convert(saved):
    state = {
        "embedding.weight": saved["tokens"][0],
        **convert_lstm([saved["lower"], saved["upper"]]),
        **convert_gru(*saved["reader"]),
        **convert_attention(*saved["attend"]),
        "norm.weight": saved["norm"][0],
        "norm.bias": saved["norm"][1],
        "conv.weight": saved["ngrams"][0].transpose(2, 1, 0),
        "conv.bias": saved["ngrams"][1],
        "head.weight": saved["stars"][0].T,
        "head.bias": saved["stars"][1],
    }
    return {name: torch.from_numpy(array.copy()) for name, array in state.items()}


def build():
    torch.manual_seed(0)
    model = Rater()
    model.load_state_dict(convert(checkpoint()))
    return model.eval()
