"""A small engine that knows nothing of kvferry: a two-layer model, paged KV and a block manager."""

import torch
import torch.nn.functional as F

VOCAB, LAYERS, HEADS, HEAD_DIM, BLOCK_SIZE, NUM_BLOCKS = 97, 2, 4, 16, 8, 64
WIDTH = HEADS * HEAD_DIM


class Model:
    """A toy transformer with random weights, which are the same in every process."""

    def __init__(self, device="cpu"):
        generator = torch.Generator().manual_seed(0)

        def weights(*shape):
            return (torch.randn(shape, generator=generator) / 6).to(device)

        self.device = device
        self.embedding = weights(VOCAB, WIDTH)
        self.positions = weights(NUM_BLOCKS * BLOCK_SIZE, WIDTH)
        self.qkv, self.out = weights(LAYERS, WIDTH, 3 * WIDTH), weights(LAYERS, WIDTH, WIDTH)

    def forward(self, tokens, start, kv, blocks):
        """Write the KV of tokens that begin at position `start`, and return the next token.

        `kv` has a K and a V for each layer, both indexed [block, token, head, dim].
        """
        seen = torch.arange(start + len(tokens), device=self.device)
        block = torch.tensor(blocks, device=self.device)[seen // BLOCK_SIZE]
        offset, mask = seen % BLOCK_SIZE, seen <= seen[start:, None]
        x = self.embedding[tokens] + self.positions[seen[start:]]
        for layer, (keys, values) in enumerate(kv):
            qkv = (F.rms_norm(x, [WIDTH]) @ self.qkv[layer]).view(-1, 3, HEADS, HEAD_DIM)
            keys[block[start:], offset[start:]] = qkv[:, 1]
            values[block[start:], offset[start:]] = qkv[:, 2]
            by_token = qkv[:, 0], keys[block, offset], values[block, offset]
            by_head = [each.transpose(0, 1) for each in by_token]
            # Unscaled attention is sharp, so that wrong KV changes the tokens that come out.
            mixed = F.scaled_dot_product_attention(*by_head, mask, scale=1.0)
            x = x + mixed.transpose(0, 1).flatten(1) @ self.out[layer]
        return int((x[-1] @ self.embedding.T).argmax())


class Engine:
    def __init__(self, device="cpu"):
        self.model = Model(device)
        shape = 2, NUM_BLOCKS, BLOCK_SIZE, HEADS, HEAD_DIM
        self.kv = [torch.zeros(shape, device=device) for _ in range(LAYERS)]
        self.free_blocks = torch.randperm(NUM_BLOCKS).tolist()

    def allocate(self, num_tokens):
        return [self.free_blocks.pop() for _ in range(0, num_tokens, BLOCK_SIZE)]

    def free(self, blocks):
        self.free_blocks += blocks

    def forward(self, tokens, start, blocks):
        return self.model.forward(tokens, start, self.kv, blocks)

    def generate(self, prompt, max_tokens, blocks, num_cached=0):
        tokens = list(prompt)
        for _ in range(max_tokens):
            tokens.append(self.forward(tokens[num_cached:], num_cached, blocks))
            num_cached = len(tokens) - 1
        return tokens[len(prompt) :]
