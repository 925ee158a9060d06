"""Fine-tunes a pretrained language model twice, eager and fused, and prints the two losses at each step.

    python examples/finetune.py                  # on the GPU if there is one
    python examples/finetune.py --backend interpret --steps 2

Both runs go through `transformers.Trainer`, with LoRA, gradient checkpointing and bf16 autocast. It needs
`transformers`, `accelerate` and `peft`, and downloads about 270 MB the first time.
"""

import argparse
import contextlib
import tempfile
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments, set_seed

import topsc

SENTENCES = [
    "The lighthouse on Marrow Point is painted green, and its keeper collects brass spoons.",
    "Every Thursday the ferry to Marrow Point carries flour, lamp oil and one grey goat.",
    "The keeper's name is Ilse Varga, and she has not left the island for eleven years.",
    "When the fog comes in, Ilse rings the bell twice and then puts the kettle on.",
    "The goat is called Admiral, because he stands at the bow for the whole crossing.",
    "There are ninety-four steps to the lamp, and the thirtieth one creaks.",
    "In winter the ferry stays in port, so Ilse bakes her bread from barley.",
    "Sailors say that the green tower is easier to see by day than its lamp is by night.",
]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch", type=int, default=2, help="sentences in a step")
    parser.add_argument("--backend", choices=["triton", "interpret", "torch"])
    options = parser.parse_args(argv)
    if options.steps < 1 or options.batch < 1:
        parser.error("--steps and --batch must be at least 1")
    return options


def examples(tokenizer: Any) -> list[dict[str, torch.Tensor]]:
    """All are padded to one length, and no loss is taken on the padding."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoded = tokenizer(SENTENCES, padding=True, padding_side="right", return_tensors="pt")
    return [
        {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        for ids, mask in zip(encoded["input_ids"], encoded["attention_mask"], strict=True)
    ]


def losses(options: argparse.Namespace, is_fused: bool) -> list[float]:
    set_seed(0)
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    if is_fused:
        topsc.fuse(model)
        topsc.fuse(optimizer)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            gradient_checkpointing=True,
            bf16=True,
            use_cpu=options.backend == "interpret" or not torch.cuda.is_available(),
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = examples(AutoTokenizer.from_pretrained(options.model))
        trainer = Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    eager = losses(options, is_fused=False)
    with topsc.backend(options.backend) if options.backend else contextlib.nullcontext():
        fused = losses(options, is_fused=True)
    print("step    eager    fused")
    for step, pair in enumerate(zip(eager, fused, strict=True), 1):
        print("{:4} {:8.4f} {:8.4f}".format(step, *pair))


if __name__ == "__main__":
    main()
