"""The supervised losses of MAP-PGAN in animals. Each is relative to its example's dye, so all doses count alike."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d, binary_cross_entropy_with_logits, grid_sample

from tomoscope.core.result import ERROR_AVERAGING_EXPONENT
from tomoscope.fmt.mouse.anatomy import ORGAN_LABELS
from tomoscope.fmt.mouse.biodistribution import COMPARTMENTS
from tomoscope.fmt.tissue.detection import blur_volumes, compute_log_local_amounts
from tomoscope.models.map_pgan_animal import Prediction
from tomoscope.training.animal.examples import Examples, MouseBatch

_VOLUME_AXES = (2, 3, 4)
_RESOLUTION_SIGMA_VOXELS, _TYPICAL_LESION_VOXELS = 0.85, 30
_MEASURED_ORGANS = [ORGAN_LABELS[name] for name in ("liver", "left kidney", "right kidney", "bladder")]


def compute_layer_weights(batch: MouseBatch) -> Tensor:
    """Return (batch, 1, z, 1, 1): 1 near the sources' heights, falling to 0.05 where little light arrives."""
    return (0.05 + 0.95 * torch.sigmoid(1.5 * (5.5 - batch.operator.source_distance)))[:, None, :, None, None]


def compute_correlation(images: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
    """Return the (batch, columns) weighted Pearson correlation at the instrument's resolution."""
    blurred = blur_volumes(torch.stack([images, truth]), _RESOLUTION_SIGMA_VOXELS)
    weights = weights / weights.sum(_VOLUME_AXES, keepdim=True)
    first, second = blurred - (blurred * weights).sum((3, 4, 5), keepdim=True)
    products = [(a * b * weights).sum(_VOLUME_AXES) for a, b in ((first, second), (first, first), (second, second))]
    correlations: Tensor = products[0] / (products[1] * products[2] + 1e-12).sqrt()
    return correlations


def compute_losses(batch: MouseBatch, examples: Examples, prediction: Prediction) -> dict[str, Tensor]:
    truth = examples.truth / prediction.scale[..., None, None, None]
    weights, image = compute_layer_weights(batch), prediction.images[-1]
    body_weights = weights * batch.organ_fractions.sum(1, keepdim=True)
    early_losses = [_compute_image_loss(early, truth, weights) for early in prediction.images[:-1]]
    log_probabilities = prediction.organ_logits.log_softmax(2)
    organ_entropy = -(log_probabilities * (batch.organ_fractions * weights)[:, None]).sum((2, 3, 4, 5))
    is_bright = (avg_pool3d(truth, 2) > 2).flatten(0, 1)[:, None].float()
    attention_losses = [
        binary_cross_entropy_with_logits(logits.float(), is_bright) for logits in prediction.attention_logits
    ]
    return {
        "image": _compute_image_loss(image, truth, weights),
        "early images": sum(early_losses, image.new_zeros(())) / max(len(early_losses), 1),
        "correlation": (1.01 - compute_correlation(image, truth, body_weights).clamp(min=0) ** 2).log().mean(),
        "regions": _compute_region_loss(batch, examples, image * weights, truth * weights),
        "error scale": _compute_error_scale_loss(image.detach() - truth, prediction.error_scale),
        "organs": (organ_entropy / body_weights.sum(_VOLUME_AXES)).mean(),
        "attention": torch.stack(attention_losses).mean(),
    } | _compute_target_losses(batch, examples, prediction)


def _compute_image_loss(image: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
    """Return the mean logarithm of the relative squared error, of the image and of its square root."""
    losses = []
    for estimate, expected in ((image, truth), ((image + 0.01).sqrt(), (truth + 0.01).sqrt())):
        error, norm = (
            ((estimate - expected) ** 2 * weights).sum(_VOLUME_AXES),
            (expected**2 * weights).sum(_VOLUME_AXES),
        )
        losses.append((error / norm + 0.02).log().mean())
    return 0.6 * losses[0] + 0.4 * losses[1]


def _compute_region_loss(batch: MouseBatch, examples: Examples, image: Tensor, truth: Tensor) -> Tensor:
    """Return the mean absolute logarithmic error of the dye in the organs' and the lesions' ROIs."""
    regions = batch.regions.float().mT
    amounts, true_amounts = image.flatten(2) @ regions, truth.flatten(2) @ regions
    is_counted = examples.uptake > 0
    is_counted[..., : len(COMPARTMENTS)] = False
    is_counted[..., _MEASURED_ORGANS] = True
    importance = is_counted * (true_amounts / truth.sum(_VOLUME_AXES)[..., None] / 0.1).clamp(max=1)
    errors = ((amounts + 1) / (true_amounts + 1)).log().abs()
    return (errors * importance).sum() / importance.sum().clamp(min=1)


def _compute_error_scale_loss(errors: Tensor, error_scale: Tensor) -> Tensor:
    """Return the Laplace negative log-likelihood of the errors of sums over cubes of several sizes."""
    losses = []
    for side in (2, 4, 8):
        mean_errors, mean_scales = (avg_pool3d(volumes, side, side // 2 + 1) for volumes in (errors, error_scale))
        scales = mean_scales * side ** (-3 * ERROR_AVERAGING_EXPONENT) + 1e-3
        importance = mean_scales.detach().clamp(max=1)
        losses.append(((mean_errors.abs() / scales + scales.log()) * importance).sum() / importance.sum())
    return torch.stack(losses).mean()


def _compute_target_losses(batch: MouseBatch, examples: Examples, prediction: Prediction) -> dict[str, Tensor]:
    """Return the negative log-likelihoods of a Poisson process of lesion centres, and of its marks."""
    lesion_uptake = examples.uptake[..., len(COMPARTMENTS) :]
    is_present = lesion_uptake > 0
    log_intensity, local_amounts = prediction.log_target_intensity, compute_log_local_amounts(prediction.images[-1])
    maps = torch.cat([torch.stack([log_intensity, local_amounts.detach()], 2), prediction.target_marks], 2)
    sizes = torch.tensor(maps.shape[3:], device=maps.device)
    coordinates = (2 * batch.lesion_centres / (sizes - 1) - 1).flip(-1)[:, None, None]
    samples = grid_sample(maps.flatten(1, 2), coordinates, padding_mode="border", align_corners=True)
    at_centres = samples[:, :, 0, 0].unflatten(1, maps.shape[1:3]).unbind(2)
    centre_log_intensity, log_local_amount, amount_mark, log_scale, log_diameter = at_centres

    true_amounts = lesion_uptake * batch.lesion_volumes[:, None] / prediction.scale[..., None]
    amount_errors = (log_local_amount + amount_mark - (true_amounts + 1e-6).log()).abs()
    diameter_errors = (log_diameter - (batch.lesion_diameters[:, None] + 1e-6).log()).abs()
    log_scale = log_scale.clamp(-4, 2)
    mark_losses = amount_errors + diameter_errors + 0.3 * (amount_errors.detach() / log_scale.exp() + log_scale)
    marks_loss = (mark_losses * is_present).sum() / is_present.sum().clamp(min=1)
    if prediction.lesion_logits is None:
        centre_losses = log_intensity.exp().sum(_VOLUME_AXES) - (centre_log_intensity * is_present).sum(2)
        return {"centres": centre_losses.mean(), "marks": marks_loss}

    # A detector concentrates on the measured band, and learns faster when it also segments the lesions.
    weights = compute_layer_weights(batch)
    centre_layers = batch.lesion_centres[..., 0].round().long().clamp(0, weights.shape[2] - 1)
    centre_weights = is_present * weights.flatten(1).gather(1, centre_layers)[:, None]
    centre_losses = (log_intensity.exp() * weights).sum(_VOLUME_AXES) - (centre_log_intensity * centre_weights).sum(2)
    lesions = (is_present.float() @ batch.components[:, len(COMPARTMENTS) :].flatten(2)).clamp(max=1)
    entropy = binary_cross_entropy_with_logits(
        prediction.lesion_logits, lesions.view_as(log_intensity), reduction="none"
    )
    lesions_loss = (entropy * weights).sum(_VOLUME_AXES).mean() / _TYPICAL_LESION_VOXELS
    return {"centres": centre_losses.mean(), "marks": marks_loss, "lesions": lesions_loss}
