"""`tomoscope train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def train(
    recipe: Annotated[str, Argument(help="A recipe file, or a shipped recipe's name such as map-pgan or pa-gan.")],
    output: Annotated[Path | None, Option(help="Directory for the run. [default: runs/NETWORK]")] = None,
    minutes: Annotated[float | None, Option(help="Fit the schedule to this time.")] = None,
    steps: Annotated[int | None, Option(help="Fit the schedule to this many steps.")] = None,
    start_from: Annotated[str | None, Option(help="Weights to adapt: 'shipped', or a file.")] = None,
    profile: Annotated[str | None, Option(help="The rig to train MAP-PGAN for.")] = None,
    data: Annotated[list[Path] | None, Option(help="Scans or image directories for PA-GAN; repeatable.")] = None,
    seed: Annotated[int | None, Option(help="Replaces the recipe's seed.")] = None,
    device: Annotated[str | None, Option(help="A torch device. [default: the GPU, if there is one]")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in the output directory.")] = False,
) -> None:
    """Train a network, or adapt the shipped weights to your rig."""
    from rich.console import Console
    from rich.progress import Progress

    from tomoscope.training.checkpoint import RunState
    from tomoscope.workflows.train import train as train_network

    printed_metrics: dict[str, float] = {}
    with Progress(console=Console(stderr=True), transient=True) as progress_bar:
        progress_task = progress_bar.add_task("Training", total=1)

        def show_progress(state: RunState) -> None:
            nonlocal printed_metrics
            progress_bar.update(progress_task, completed=state.progress, description=f"Step {state.steps}")
            if state.validation is not printed_metrics and state.validation:
                printed_metrics = state.validation
                metrics = ", ".join(f"{name} {value:.3g}" for name, value in printed_metrics.items())
                print(f"{state.progress:4.0%}, step {state.steps}: {metrics}", flush=True)

        result = train_network(
            recipe,
            output,
            resume=resume,
            device=device,
            on_progress=show_progress,
            minutes=minutes,
            steps=steps,
            start_from=start_from,
            profile=profile,
            data=data or None,
            seed=seed,
        )
    if result is not None:
        print(f"Weights: {result.weights}\nModel card: {result.card}\n{result.comparison.summary}")
