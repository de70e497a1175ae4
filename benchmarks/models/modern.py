"""Makes `suite=modern`: a training step and decoding of an LLM, and training steps of two vision models, in bf16.

    python -m benchmarks.models.modern orchestrator/suites/modern.csv

Needs a GPU, transformers and timm. The models are built from their published configurations with random weights, which
gives the same calls as trained ones.
"""

import argparse
import tempfile
from pathlib import Path

import timm
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from orchestrator import capture

SMOLLM2_135M = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    max_position_embeddings=8192,
    rms_norm_eps=1e-5,
    tie_word_embeddings=True,
    attn_implementation="sdpa",
)


def steps():
    """Yields each model's name and one step of it."""
    with torch.device("cuda"):
        llm = LlamaForCausalLM(SMOLLM2_135M).bfloat16()
        tokens = torch.randint(49152, (4, 1024))
        images, labels = torch.randn(64, 3, 224, 224).bfloat16(), torch.randint(1000, (64,))

    @torch.no_grad()
    def decode():
        cache = llm(tokens[:, :512], use_cache=True, logits_to_keep=1).past_key_values
        llm(tokens[:, 512:513], past_key_values=cache)

    yield "SmolLM2-135M/train", lambda: llm(tokens, labels=tokens, use_cache=False).loss.backward()
    yield "SmolLM2-135M/decode", decode
    for name in ("vit_base_patch16_224", "convnext_tiny"):
        with torch.device("cuda"):
            model = timm.create_model(name).bfloat16()
        yield f"{name}/train", lambda model=model: torch.nn.functional.cross_entropy(model(images), labels).backward()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for name, step in steps():
            with capture(Path(folder, "step.csv"), model=name):
                step()
            lines += Path(folder, "step.csv").read_text().splitlines(keepends=True)[bool(lines) :]
    args.output.write_text("".join(lines))


if __name__ == "__main__":
    main()
