"""Lets LFM2, a model with a recurrent state, run on a CPU.

SGLang imports this for every recurrent model. It has LFM2's short convolution only for GPUs, so
plain PyTorch takes the place of those two kernels.
"""

import torch
from sglang.srt.layers.attention.mamba import causal_conv1d

from . import __getattr__  # noqa: F401


def _convolve(x, state, weight, bias):
    """`x` is `[channels, tokens]`. `state` has the tokens before it, and is moved on."""
    seen = torch.cat([state.to(x.dtype), x], 1)
    state.copy_(seen[:, -state.shape[1] :])
    return torch.conv1d(seen, weight[:, None], bias, groups=len(weight))


def _prefill(x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, **_):
    parts = x.split(query_start_loc.diff().tolist(), 1)
    conv_states[cache_indices[~has_initial_state]] = 0
    requests = zip(parts, cache_indices.tolist(), strict=True)
    return torch.cat([_convolve(it, conv_states[slot], weight, bias) for it, slot in requests], 1)


def _decode(x, conv_state, weight, bias, conv_state_indices, **_):
    requests = zip(x[:, :, None], conv_state_indices.tolist(), strict=True)
    return torch.cat([_convolve(it, conv_state[slot], weight, bias).T for it, slot in requests])


causal_conv1d._causal_conv1d_fn_triton = _prefill
causal_conv1d._causal_conv1d_update_triton = _decode

# Other models' kernels, which SGLang only looks up.
for _name in ("fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu"):
    torch.library.define(f"sgl_kernel::{_name}", "() -> ()")
