"""A model whose weights PyTorch's ``fully_shard`` has spread over the ranks, one device each."""
