"""`tset sample`"""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

import click

from .options import dataset_options, selection_options
from .output import ProgressDisplay, counted, report

if TYPE_CHECKING:
    from tensorset.store.store import Store

target_option = click.option(
    "--target",
    default="llvm",
    show_default=True,
    help='As in TVM: llvm, "llvm -mcpu=core-avx2", cuda, "cuda -arch=sm_90".',
)
seed_option = click.option(
    "--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", default=0, help="[default: 0]"
)


@click.command("sample", epilog='Example: tset sample --target "cuda -arch=sm_90" --programs 1000')
@target_option
@click.option("--programs", type=int, metavar="N", default=128, show_default=True, help="A task.")
@seed_option
@selection_options
@dataset_options
def command(store: Store, as_json: bool, **options: Any) -> None:
    """Bring each task up to N distinct programs, or to all that exist.

    It needs no device. For a CPU, the programs depend on the number of cores: this machine's,
    unless the target has -num-cores=N.
    """
    from tensorset.api.sample import sample

    with ProgressDisplay() as progress:
        result = sample(store, progress=progress, **options)
    sampled, tasks = counted(result.sampled, "program"), counted(result.tasks, "task")
    lines = [f"Sampled {sampled}, which makes {result.programs:,} for {tasks}."]
    if result.exhausted:
        lines.append(f"No more programs exist for {counted(result.exhausted, 'task')}.")
    lines.append(f"Next: tset measure --target {shlex.quote(options['target'])}")
    report(result, as_json, "\n".join(lines))
