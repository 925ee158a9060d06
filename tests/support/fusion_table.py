"""Prints the table of docs/fuse.md: `python tests/support/fusion_table.py`."""

import torch
from small_models import NAMES, batch, build

import topsc


def row(name):
    torch._dynamo.reset()
    with torch.no_grad():
        report = topsc.explain(build(name).eval(), **batch(name))
    cells = [name, report.eager_launches, f"{report.share:.0%}", report.launches]
    return f"| {' | '.join(map(str, cells))} | {report.eager_bytes / 1000:.0f} | {report.bytes / 1000:.0f} |"


if __name__ == "__main__":
    print("| model | eager ops | fused | launches | eager kB | fused kB |\n| --- | --: | --: | --: | --: | --: |")
    for name in NAMES:
        print(row(name), flush=True)
