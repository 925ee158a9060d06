"""Runs a pretrained language model fused, and prints its text, and its launches and bytes before and after.

    python examples/fuse_pretrained.py                  # on the GPU if there is one
    python examples/fuse_pretrained.py --backend interpret --tokens 4 --specs

It needs `transformers`, and downloads about 270 MB the first time.
"""

import argparse
import contextlib
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import topsc


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=24, help="the most to generate")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--backend", choices=["triton", "interpret", "torch"])
    parser.add_argument("--specs", action="store_true", help="also print each region's spec")
    return parser.parse_args(argv)


def encoded(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return tokenizer(prompt, return_tensors="pt")


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    device = "cuda" if torch.cuda.is_available() and options.backend != "interpret" else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    model.to(device)
    inputs = encoded(tokenizer, options.prompt).to(device)
    length = inputs["input_ids"].shape[1]

    def answer() -> str:
        tokens = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False)
        return tokenizer.decode(tokens[0, length:], skip_special_tokens=True)

    print(f"eager: {answer()}")
    topsc.fuse(model)
    with topsc.backend(options.backend) if options.backend else contextlib.nullcontext():
        print(f"fused: {answer()}")
        report = topsc.explain(model, **inputs)

    if options.specs:
        print(f"\n{report}")
    print(f"\nBetween the matrix products and attention, for a prompt of {length} tokens:")
    print(f"launches: {report.eager_launches:>13,} -> {report.launches:,}")
    print(f"bytes:    {report.eager_bytes:>13,} -> {report.bytes:,}")
    print(f"{len(report.regions)} regions share {len({region.spec for region in report.regions})} ops")


if __name__ == "__main__":
    main()
