"""Following a model's tokens: where its tensors become `ShardedTensor`s, and how attention runs on them."""
