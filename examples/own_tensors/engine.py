"""A small engine that knows nothing of kvferry: a two-layer model, paged KV and a block manager."""

import torch
import torch.nn.functional as F

VOCAB, LAYERS, HEADS, HEAD_DIM, BLOCK_SIZE, NUM_BLOCKS = 97, 2, 4, 16, 8, 64
WIDTH = HEADS * HEAD_DIM


class Engine:
    def __init__(self, device="cpu"):
        generator = torch.Generator().manual_seed(0)

        def weights(*shape):
            return (torch.randn(shape, generator=generator) / 6).to(device)

        self.device = device
        self.embedding = weights(VOCAB, WIDTH)
        self.positions = weights(NUM_BLOCKS * BLOCK_SIZE, WIDTH)
        self.qkv, self.out = weights(LAYERS, WIDTH, 3 * WIDTH), weights(LAYERS, WIDTH, WIDTH)
        shape = 2, NUM_BLOCKS, BLOCK_SIZE, HEADS, HEAD_DIM
        self.kv = [torch.zeros(shape, device=device) for _ in range(LAYERS)]
        self.free_blocks = torch.randperm(NUM_BLOCKS).tolist()

    def allocate(self, num_tokens):
        return [self.free_blocks.pop() for _ in range(0, num_tokens, BLOCK_SIZE)]

    def free(self, blocks):
        self.free_blocks += blocks

    def forward(self, tokens, start, blocks):
        """Write the KV of tokens that begin at position `start`, and return the next token."""
        seen = torch.arange(start + len(tokens), device=self.device)
        table = torch.tensor(blocks, device=self.device)
        slots = table[seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE
        x = self.embedding[tokens] + self.positions[seen[start:]]
        for layer, kv in enumerate(self.kv):
            qkv = (F.rms_norm(x, [WIDTH]) @ self.qkv[layer]).view(-1, 3, HEADS, HEAD_DIM)
            by_slot = kv.flatten(1, 2)
            by_slot[:, slots[start:]] = qkv[:, 1:].transpose(0, 1)
            query, (keys, values) = qkv[:, 0].transpose(0, 1), by_slot[:, slots].transpose(1, 2)
            mixed = F.scaled_dot_product_attention(query, keys, values, seen <= seen[start:, None])
            x = x + mixed.transpose(0, 1).flatten(1) @ self.out[layer]
        return int((x[-1] @ self.embedding.T).argmax())

    def generate(self, prompt, max_tokens, blocks, num_cached=0):
        tokens = list(prompt)
        for _ in range(max_tokens):
            tokens.append(self.forward(tokens[num_cached:], num_cached, blocks))
            num_cached = len(tokens) - 1
        return tokens[len(prompt) :]
