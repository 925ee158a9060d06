"""Tokens a second and peak memory of a Llama's whole training step, on a GPU: python benchmarks/training.py

It exits with 1 if a contender fails, or if its losses are not eager's.
"""

import argparse
import importlib
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import liger_peers
import measuring
import provenance
import torch
from slices import worker
from slices.journal import BAD, FAILED, PASSED, SKIPPED, Journal, Outcome
from slices.supervisor import PYTHON, Step, Supervisor

import topsc
from topsc.bench.tables import Table
from topsc.bench.workload import Record

STEP = "training"
LIMIT = 900  # seconds for one unit, most of them torch.compile's
CONTENDERS = ("eager", "topsc", "torch.compile", "Liger")
UNITS = [f"{contender}:{mode}" for mode in ("plain", "checkpointed") for contender in CONTENDERS]

_NAMES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
FULL = dict(zip(_NAMES.split(), (128_256, 2048, 8192, 16, 32, 8), strict=True)), (4, 2048), 1e-4
"""The model, which has the sizes of Llama 3.2 1B; the batch's shape; and the learning rate."""
TINY = dict(zip(_NAMES.split(), (128, 32, 64, 2, 2, 1), strict=True)), (2, 16), 2e-3
_CHECKED, _ROUNDS, _ROUND = 4, 5, 4  # steps that are compared and warm up; timed rounds; steps in each
_OF_LOSS, _OF_FALL = 2e-3, 0.1


def command(rehearse: bool, *words: str) -> list[str]:
    return [*PYTHON, str(Path(__file__).resolve()), *["--rehearse"] * rehearse, *(words or ["--serve"])]


def training_step(unit: str, rehearse: bool) -> Callable[[], torch.Tensor]:
    """Each contender starts from the same weights, and learns one batch, so that its loss falls at every step."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    (sizes, shape, lr), (contender, mode) = TINY if rehearse else FULL, unit.split(":")
    torch.manual_seed(0)
    config = LlamaConfig(**sizes, max_position_embeddings=shape[1], tie_word_embeddings=True, use_cache=False)
    with torch.device("cpu" if rehearse else "cuda"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").train()
        tokens = torch.randint(config.vocab_size, shape)
    if mode == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if contender == "Liger":
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model)
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    if contender == "torch.compile":
        # Where `kernels` is installed a layer has a side effect, so under a checkpoint it would not be compiled.
        importlib.import_module("torch._dynamo.config").skip_fwd_side_effects_in_bwd_under_checkpoint = True
        model = torch.compile(model, backend="aot_eager" if rehearse else "inductor", dynamic=False)
    if contender == "topsc":
        topsc.fuse(model)
        topsc.fuse(optimizer)

    def step() -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(unit: str, rehearse: bool) -> Record:
    """A rehearsal goes the same way, so that a GPU is not the first to, and keeps only the losses."""
    with ExitStack() as stack:
        cuda = stack.enter_context(importlib.import_module("rehearsal").gpu()).cuda if rehearse else torch.cuda
        stack.enter_context(topsc.backend("triton"))
        step, losses = training_step(unit, rehearse), []

        def seconds_of(count: int) -> float:
            cuda.synchronize()
            began = time.perf_counter()
            losses.extend(step() for _ in range(count))
            cuda.synchronize()
            return time.perf_counter() - began

        first = seconds_of(1)
        seconds_of(_CHECKED - 1)
        cuda.reset_peak_memory_stats()
        rounds, count = (1, 1) if rehearse else (_ROUNDS, _ROUND)
        seconds = statistics.median(seconds_of(count) / count for _ in range(rounds))
        tokens = FULL[1][0] * FULL[1][1]
        timed = {"tokens_per_second": tokens / seconds, "peak_bytes": cuda.max_memory_allocated(), "first_step": first}
    return {"losses": [loss.item() for loss in losses], **({} if rehearse else timed)}


def measure_apart(unit: str, rehearse: bool) -> Outcome:
    """Liger patches transformers for good, and a process keeps what its compilers and its allocator have seen."""
    if not importlib.util.find_spec("transformers"):
        return Outcome(SKIPPED, "transformers is not installed")
    if unit.startswith("Liger") and (rehearse or not liger_peers.is_installed()):
        return Outcome(SKIPPED, "Liger needs a GPU" if rehearse else "Liger is not installed: pip install liger-kernel")
    done = subprocess.run(command(rehearse, "--unit", unit), stdout=subprocess.PIPE, text=True)
    if done.returncode:
        return Outcome(FAILED, f"its process ended with status {done.returncode}", done.stdout)
    return Outcome(PASSED, record=json.loads(done.stdout.splitlines()[-1]))


def records_of(journal: Journal) -> dict[str, Record]:
    outcomes = journal.outcomes.get(STEP, {})
    return {unit: outcomes[unit].record for unit in UNITS if journal.status(STEP, unit) == PASSED}


def disagreements(records: Mapping[str, Record]) -> dict[str, str]:
    """By unit. Rounding makes runs drift apart, so only the first steps count, and a loss may be off by a part of
    how far eager's has fallen. One whose weights learn nothing is off by all of it.
    """
    found = {}
    for unit, record in records.items():
        wanted = _eagers(records, unit)[:_CHECKED]
        for number, (got, want) in enumerate(zip(record["losses"], wanted, strict=False), 1):
            if not abs(got - want) <= _OF_LOSS * want + _OF_FALL * abs(wanted[0] - want):
                found.setdefault(unit, f"its loss at step {number} is {got:.4f}, and eager's is {want:.4f}")
    return found


def _eagers(records: Mapping[str, Record], unit: str) -> list[float]:
    """Checkpointing changes no loss, so either run will do, if the other has no room."""
    found = records.get(f"eager:{unit.partition(':')[2]}") or records.get("eager:checkpointed") or {}
    return found.get("losses", [])


def table(journal: Journal) -> Table:
    """A contender whose losses are off has no figures."""
    records, outcomes = records_of(journal), journal.outcomes.get(STEP, {})
    off, is_timed = disagreements(records), any("peak_bytes" in record for record in records.values())
    header = ["contender", "mode", "loss 1", f"loss {_CHECKED}", *["tokens/s", "peak GiB", "first step, s"] * is_timed]
    rows = []
    for unit, record in records.items():
        row = [*unit.split(":"), *(f"{record['losses'][at]:.4f}" for at in (0, _CHECKED - 1))]
        if is_timed and unit not in off:
            row += [f"{record['tokens_per_second']:,.0f}", f"{record['peak_bytes'] / 2**30:.2f}"]
            row += [f"{record['first_step']:.1f}"]
        rows.append(row + [""] * (len(header) - len(row)))
    notes = [f"{unit} {outcome.status}: {outcome.cause}" for unit, outcome in outcomes.items() if unit not in records]
    notes += [f"{unit} is off: {cause}" for unit, cause in off.items()]
    notes += [f"{unit} is unchecked: eager has not run." for unit in records if not _eagers(records, unit)]
    title = "A training step of a Llama of 1.24 billion weights, on {} by {:,} tokens.".format(*FULL[1])
    if journal.setups[-1]["card"] == provenance.EXECUTOR:
        title = "A rehearsal of training, with a tiny Llama on the CPU. Nothing was measured."
    return Table(STEP, title, header, rows, notes)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="a new folder for the results (default: one under build/benchmarks)")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the tests' executor; nothing is timed")
    parser.add_argument("--unit", choices=UNITS, help="measure one in this process, and print its JSON")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.serve:
        worker.serve({unit: partial(measure_apart, unit, options.rehearse) for unit in UNITS})
        return 0
    if options.rehearse and (reason := importlib.import_module("rehearsal").missing()):
        parser.error(reason)
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --rehearse runs the steps without one")
    if not importlib.util.find_spec("transformers"):
        parser.error("the model is that of transformers: pip install transformers")
    if options.unit:
        print(json.dumps(measure(options.unit, options.rehearse)))
        return 0
    out = options.out or provenance.ROOT / "build" / "benchmarks" / time.strftime("training-%Y%m%d-%H%M%S")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        parser.error(f"{out} exists and is not an empty folder")
    with Journal(out) as journal:
        journal.begin(provenance.current(options.rehearse))
        while Supervisor(Step(STEP, LIMIT, command(options.rehearse)), journal).run():
            pass
        records, outcomes = records_of(journal), journal.outcomes.get(STEP, {})
        measuring.save({"setups": journal.setups, STEP: records}, out / "results.json")
        failures = {unit: outcome.detail for unit, outcome in outcomes.items() if outcome.status in BAD}
        for unit, detail in failures.items():
            print(f"==== {unit}\n{detail}", file=sys.stderr)
        print(f"{table(journal).text()}\n\nOn {provenance.described(journal.setups[-1])}.\nThe results are in {out}")
    return 1 if failures or disagreements(records) else 0


if __name__ == "__main__":
    sys.exit(main())
