"""The bytes of weights files: where each tensor lies in a safetensors or GGUF file, and mapping it into memory."""
