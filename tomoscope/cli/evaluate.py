"""`tomoscope evaluate`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tomoscope.cli.output import JsonFlag, print_json, print_table
from tomoscope.core.errors import InputError


class ModalityChoice(StrEnum):
    fmt = "fmt"
    pat = "pat"


def evaluate(
    instrument: Annotated[ModalityChoice | None, Argument(help="Both by default.")] = None,
    output: Annotated[Path, Option(help="Directory for the figures.")] = Path("evaluation"),
    count: Annotated[int, Option(min=1, max=1000, help="Noise draws, mice or PAT phantoms for each row.")] = 4,
    seed: Annotated[int, Option(min=0)] = 0,
    weights: Annotated[Path | None, Option(help="Trained weights, instead of the shipped ones.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score every method on simulated samples, next to the papers' figures."""
    from tomoscope.workflows.evaluate.fmt import evaluate_fmt_methods
    from tomoscope.workflows.evaluate.mice import evaluate_mice
    from tomoscope.workflows.evaluate.pat import evaluate_pat_methods

    if weights is not None and instrument is None:
        raise InputError("--weights belong to one instrument: name fmt or pat too.")
    evaluators = {
        "fmt": (ModalityChoice.fmt, "FMT of the paper's phantoms", evaluate_fmt_methods),
        "fmt_mice": (ModalityChoice.fmt, "FMT of injected mice", evaluate_mice),
        "pat": (ModalityChoice.pat, "PAT", evaluate_pat_methods),
    }
    tables = {}
    for key, (modality, title, evaluate_methods) in evaluators.items():
        if instrument not in (None, modality):
            continue
        rows = tables[key] = evaluate_methods(output, count, seed, weights)
        if not as_json:
            print(f"{title}, on simulated data:")
            print_table([list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)], "  ")
    if as_json:
        print_json({**tables, "output": str(output)})
    else:
        print(f"The figures are in {output}.")
