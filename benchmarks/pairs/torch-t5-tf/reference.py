"""An encoder-decoder with bucketed relative position bias, gated GELU and a tied output layer."""

import math
from types import SimpleNamespace

import torch
from torch import nn

CONFIG = SimpleNamespace(
    vocab_size=37, d_model=24, d_kv=6, num_heads=3, d_ff=40, num_layers=2, num_buckets=8, max_distance=20
)


class ScaleOnlyNorm(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.d_model).uniform_(0.7, 1.3))

    def forward(self, hidden_states):
        mean_square = hidden_states.to(torch.float32).square().mean(dim=-1, keepdim=True)
        return self.weight * (hidden_states * (mean_square + 1e-6).rsqrt())


class RelativePositionBias(nn.Module):
    def __init__(self, config, bidirectional):
        super().__init__()
        self.config, self.bidirectional = config, bidirectional
        self.table = nn.Embedding(config.num_buckets, config.num_heads)

    def forward(self, length):
        offset = torch.arange(length)[None, :] - torch.arange(length)[:, None]
        available = self.config.num_buckets
        bucket = torch.zeros_like(offset)
        if self.bidirectional:
            available //= 2
            bucket += available * (offset > 0)
            distance = offset.abs()
        else:
            distance = (-offset).clamp(min=0)
        exact = available // 2
        fraction = (distance.clamp(min=1) / exact).log() / math.log(self.config.max_distance / exact)
        coarse = (exact + (fraction * (available - exact)).long()).clamp(max=available - 1)
        bucket += torch.where(distance < exact, distance, coarse)
        return self.table(bucket).permute(2, 0, 1).unsqueeze(0)


class AttentionSublayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        inner_dim = config.num_heads * config.d_kv
        self.layer_norm = ScaleOnlyNorm(config)
        self.q = nn.Linear(config.d_model, inner_dim, bias=False)
        self.k = nn.Linear(config.d_model, inner_dim, bias=False)
        self.v = nn.Linear(config.d_model, inner_dim, bias=False)
        self.o = nn.Linear(inner_dim, config.d_model, bias=False)

    def _split_heads(self, states):
        return states.unflatten(-1, (self.config.num_heads, self.config.d_kv)).transpose(1, 2)

    def forward(self, hidden_states, bias, memory=None):
        normed_states = self.layer_norm(hidden_states)
        source_states = normed_states if memory is None else memory
        query_states = self._split_heads(self.q(normed_states))
        key_states = self._split_heads(self.k(source_states))
        value_states = self._split_heads(self.v(source_states))
        scores = torch.matmul(query_states, key_states.transpose(3, 2))
        scores += bias
        attention_weights = nn.functional.softmax(scores.float(), dim=-1).type_as(scores)
        context = torch.matmul(attention_weights, value_states).transpose(1, 2).contiguous()
        return hidden_states + self.o(context.flatten(2))


class FeedForwardSublayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layer_norm = ScaleOnlyNorm(config)
        self.wi_0 = nn.Linear(config.d_model, config.d_ff, bias=False)
        self.wi_1 = nn.Linear(config.d_model, config.d_ff, bias=False)
        self.wo = nn.Linear(config.d_ff, config.d_model, bias=False)
        self.act = nn.GELU(approximate="tanh")
        self.dropout = nn.Dropout(0.1)

    def forward(self, hidden_states):
        normed_states = self.layer_norm(hidden_states)
        gated_states = self.act(self.wi_0(normed_states)) * self.wi_1(normed_states)
        return hidden_states + self.wo(self.dropout(gated_states))


class Stack(nn.Module):
    def __init__(self, config, embed_tokens, is_decoder):
        super().__init__()
        self.embed_tokens, self.is_decoder = embed_tokens, is_decoder
        self.position_bias = RelativePositionBias(config, bidirectional=not is_decoder)
        kinds = [AttentionSublayer] * (2 if is_decoder else 1) + [FeedForwardSublayer]
        self.block = nn.ModuleList(
            nn.ModuleList(kind(config) for kind in kinds) for _ in range(config.num_layers)
        )
        self.final_layer_norm = ScaleOnlyNorm(config)

    def forward(self, input_ids, source_mask, memory=None):
        hidden_states = self.embed_tokens(input_ids)
        length, lowest = input_ids.shape[1], torch.finfo(hidden_states.dtype).min
        padding_bias = (1.0 - source_mask[:, None, None, :].to(hidden_states.dtype)) * lowest
        self_mask = torch.full((length, length), lowest).triu(1) if self.is_decoder else padding_bias
        self_bias = self.position_bias(length) + self_mask
        for sublayers in self.block:
            hidden_states = sublayers[0](hidden_states, self_bias)
            if self.is_decoder:
                hidden_states = sublayers[1](hidden_states, padding_bias, memory)
            hidden_states = sublayers[-1](hidden_states)
        return self.final_layer_norm(hidden_states)


class Seq2Seq(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.shared = nn.Embedding(config.vocab_size, config.d_model)
        self.encoder = Stack(config, self.shared, is_decoder=False)
        self.decoder = Stack(config, self.shared, is_decoder=True)
        self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        self.lm_head.weight = self.shared.weight

    def forward(self, input_ids, attention_mask, decoder_input_ids):
        memory = self.encoder(input_ids, attention_mask)
        sequence_output = self.decoder(decoder_input_ids, attention_mask, memory)
        return self.lm_head(sequence_output * self.config.d_model**-0.5)


def build():
    torch.manual_seed(0)
    return Seq2Seq(CONFIG).eval()
