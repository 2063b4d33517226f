"""Selects the training task for a recipe's network."""

import torch

from tomoscope.training.recipe import Recipe, Task


def build_task(recipe: Recipe, device: torch.device) -> Task:
    """Each modality's task is imported on demand, because its physics is slow to import."""
    if recipe.network == "map-pgan":
        from tomoscope.training.fmt.task import MapPganTask

        return MapPganTask(recipe, device)
    if recipe.network == "map-pgan-animal":
        from tomoscope.training.animal.task import AnimalTask

        return AnimalTask(recipe, device)
    from tomoscope.training.pat.task import build_pat_task

    return build_pat_task(recipe, device)
