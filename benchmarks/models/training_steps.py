"""Training steps of real models with and without `apply`, beside the forecast.

    python -m benchmarks.models.training_steps LAKE [MODEL ...] [--compile [MODEL ...]]

Needs one GPU to itself, torchvision and transformers. Weights are random, there is no dropout and no optimiser.
"""

import argparse
import copy
import multiprocessing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import orchestrator
from benchmarks.sweeps import corpus_cases, sweep
from orchestrator.dispatch.step_timing import time_both


@dataclass
class Training:
    model: torch.nn.Module
    inputs: torch.Tensor
    labels: torch.Tensor
    autocast: bool = False
    forward: Any = None

    def step(self):
        self.model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=self.autocast, cache_enabled=False):
            output = (self.model if self.forward is None else self.forward)(self.inputs)
            logits = getattr(output, "logits", output)
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), self.labels.flatten())
        loss.backward()
        return loss.detach()

    def loss_and_gradient(self):
        loss = self.step().item()
        return loss, torch.cat([p.grad.flatten().float() for p in self.model.parameters() if p.grad is not None])

    def in_f32(self):
        inputs = self.inputs.float() if self.inputs.is_floating_point() else self.inputs
        return Training(copy.deepcopy(self.model).float(), inputs, self.labels)


def vision(name, batch, dtype, **options):
    import torchvision

    model = torchvision.models.get_model(name, **options).to(dtype)
    if name.startswith("vit"):  # Its head starts at zero, and so would every other gradient.
        torch.nn.init.normal_(model.heads.head.weight, std=0.02)
    images, labels = torch.randn(batch, 3, 224, 224, dtype=dtype), torch.randint(1000, (batch,))
    return Training(model, images, labels, autocast=dtype is torch.float32)


def language(family, head, batch, length, **options):
    import transformers

    config = getattr(transformers, f"{family}Config")(use_cache=False, **options)
    tokens = torch.randint(config.vocab_size, (batch, length))
    return Training(getattr(transformers, family + head)(config).bfloat16(), tokens, tokens.roll(-1, 1))


_TRIALS = 5  # From Python, where the host's pace varies. The median is shown.
_GPT2 = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
_BERT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16}
MODELS = {
    "resnet50_128": lambda: vision("resnet50", 128, torch.float16),
    "resnet50_32": lambda: vision("resnet50", 32, torch.float16),
    "gpt2": lambda: language("GPT2", "LMHeadModel", 8, 512, **_GPT2),
    "vit": lambda: vision("vit_b_16", 64, torch.bfloat16),
    "resnet50_autocast": lambda: vision("resnet50", 64, torch.float32),
    "resnet18_128": lambda: vision("resnet18", 128, torch.float16),
    "bert": lambda: language("Bert", "ForMaskedLM", 16, 128, **_BERT),
    "mobilenet_v2": lambda: vision("mobilenet_v2", 128, torch.float16, dropout=0),
    # The forecast's constants were fitted to the models above, and not to these.
    "regnet_y": lambda: vision("regnet_y_800mf", 64, torch.float16),
    "bert_256": lambda: language("Bert", "ForMaskedLM", 8, 256, **_BERT),
    "llama": lambda: language("Llama", "ForCausalLM", 4, 1024, **_LLAMA),
}


def build(name):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return MODELS[name]()


def capture(name, folder):
    training = build(name)
    with orchestrator.capture(folder / f"{name}.csv"):
        training.step()


def gradient_errors(training, applied):
    """Each side's loss, and how far its gradient is from that of the same model in f32."""
    _, truth = training.in_f32().loss_and_gradient()
    sides = [training.loss_and_gradient()]
    with applied:
        sides.append(training.loss_and_gradient())
    return [f"loss {loss:.4f}, gradient off by {(got - truth).norm() / truth.norm():.2%}" for loss, got in sides]


def measure(name, lake, run, compile_too):
    training, applied = build(name), orchestrator.apply(run, lake=lake)
    eager, ours = gradient_errors(training, applied)
    print(f"{name}\n  eager: {eager}\n  apply: {ours}\n  {applied.hits} hits, {applied.misses} misses", flush=True)
    trials = sorted((applied.time_step(training.step, name) for _ in range(_TRIALS)), key=lambda one: one.speedup)
    print(f"  {trials[_TRIALS // 2]} Trials: {', '.join(f'{one.speedup:.3f}' for one in trials)}", flush=True)
    print(" ", orchestrator.apply(run, lake=lake, graph=True).time_step(training.step, name), flush=True)
    if compile_too:
        print(f"  torch.compile: {compiled_speedup(training):.2f}x from Python", flush=True)


def compiled_speedup(training):
    compiled = torch.compile(training.model)

    class Compiled:
        def __enter__(self):
            training.forward = compiled

        def __exit__(self, *exception):
            training.forward = None

    eager, with_compile = time_both(training.step, Compiled(), graph=False)
    return eager.whole_us / with_compile.whole_us


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lake")
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--compile", nargs="*", metavar="MODEL", help="also time torch.compile, on these or on all")
    args = parser.parse_args()
    names, folder = args.models or list(MODELS), Path(args.lake, "captured")
    folder.mkdir(parents=True, exist_ok=True)
    with multiprocessing.get_context("spawn").Pool(len(names)) as pool:  # Their GPU memory is freed as they end.
        pool.starmap(capture, [(name, folder) for name in names])
    print(f"{len(corpus_cases(str(folder)))} cases")
    sweep(args.lake, folder, "backend=eager")  # The forecast needs the time of what the kernels do not cover.
    run = sweep(args.lake, folder, "backend=triton").run_id
    for name in names:
        measure(name, args.lake, run, args.compile is not None and name in (args.compile or names))
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
