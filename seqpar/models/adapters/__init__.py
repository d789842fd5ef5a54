"""Support for other libraries' code inside a wrapped model: flash-attn, FlexAttention, diffusers and torch's hooks."""
