"""Settles `--prompt-activations`."""

from msgspec.structs import replace

from redline.spec.hardware import Gpu, Hardware
from redline.spec.parallel import ParallelConfig
from redline.spec.settings.pending import PendingSettings
from redline.spec.shape import ModelShape
from redline.spec.weight_formats import FP8_FORMATS

_NAME = "prompt_activations"


def settle_activations(
    pending: PendingSettings, shape: ModelShape, device: Gpu | Hardware, layout: ParallelConfig
) -> ModelShape:
    """The default is FP8 only where the checkpoint declares it, and it is known to be faster."""
    if not any(shape.held_as(stored) in FP8_FORMATS for stored in shape.declared_formats):
        pending.fix(_NAME, "bf16", "no weights are in FP8")
    elif not shape.declares_fp8_activations:
        pending.derive(_NAME, "bf16", "the checkpoint does not declare FP8 activations")
    elif not isinstance(device, Gpu):
        pending.derive(_NAME, "bf16", "a CPU is no faster with FP8 activations")
    elif device.capability[0] != 9:
        reason = f"the FP8 kernel for {device.name} has not been timed on such a card; try fp8"
        pending.derive(_NAME, "bf16", reason)
    else:
        pending.derive(_NAME, "fp8", "the checkpoint declares FP8 activations")
    if pending[_NAME] == "fp8" and layout.dp_attention and layout.dp > 1:
        pending.remark(_NAME, "only in attention, since MLPs and experts see all DP ranks' tokens")
    return replace(shape, fp8_prompts=pending[_NAME] == "fp8")
