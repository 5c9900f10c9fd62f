"""Performance heuristics: how a network's batches are laid out on the devices. They affect results only by rounding."""

import contextlib
import math
import os
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from imgclf.host.cpu import get_core_count
from imgclf.models.layers import ConvolutionBackend
from imgclf.models.network import Network
from imgclf.runtime.mesh import DeviceMesh, get_device_memory_bytes

PADDING = -1  # The sample index of an unused batch position.

_MAX_SHARD_COUNT = 4  # XLA still parallelizes each shard's larger operations over further cores.
_MIN_SHARD_SIZE = 4
_MIN_ACTIVATIONS_PER_PARAMETER = 0.5  # Each shard also all-reduces a full gradient and updates its own parameters.
_MAX_SHARDED_ACTIVATION_SIZE = 2**18  # Above this, XLA's own parallelism is as fast and needs less memory.
_CACHE_VALUE_COUNT = 2**20  # Of the first convolution's output. A step holds several arrays of about that size.
_MIN_MICROBATCH_SIZE = 8  # Fills a vector register.
_MAX_STEPS_PER_CALL = 256
_MAX_EPOCHS_PER_CALL = 128
_MAX_VMAPPED_TRIALS = 100  # Each holds a lock file, and eight devices must stay below 1,024 open files.
_VMAP_BYTES = 2**33  # Of all vmapped trials. Larger trials saturate a device separately.
_INFERENCE_BATCH_SIZE = 32
_CPU_BACKBONE_BATCH_SIZE = 4  # Saturates a CPU; a larger batch only adds latency for a single image.
_INFERENCE_VALUES_PER_CALL = 2**20
_MAX_INFERENCE_BATCHES_PER_CALL = 16
_RESIDENT_MEMORY_FRACTION = 0.25  # The remainder is for parameters and activations.
_MAX_CPU_RESIDENT_BYTES = 2**30  # Streaming is cheap on a CPU, whose memory is shared with the host.
_MAX_CPU_WORKER_COUNT = 4
_CPU_WORKER_BYTES = 2**30  # The memory that concurrent trials may add to that of one trial.

_has_shard_devices = False


@dataclass(frozen=True)
class InferencePlan:
    """The batch size is fixed per network, so an image's logits do not depend on the other images in a request."""

    mesh: DeviceMesh
    batch_size: int
    batches_per_call: int
    matmul_precision: str | None  # Accelerators default to TF32 or bfloat16 products of float32 arrays.


@dataclass(frozen=True)
class ExecutionPlan:
    """The layout of training steps."""

    mesh: DeviceMesh
    batch_size: int
    shard_count: int  # Of CPU batch shards. They run sequentially if the mesh has one device, with the same result.
    microbatch_size: int
    steps_per_call: int
    epochs_per_call: int  # Of the compiled loop. 0 selects the host loop.
    max_resident_bytes: float  # Larger datasets are streamed.
    deterministic: bool

    @property
    def batch_positions(self) -> np.ndarray:
        """The batch positions with one row per microbatch, padded to divide among the devices or shards."""
        microbatch_size = self.microbatch_size
        positions = np.append(np.arange(self.batch_size), np.full(-self.batch_size % microbatch_size, PADDING))
        positions = positions.reshape(-1, microbatch_size)
        padding = -microbatch_size % max(self.mesh.device_count, self.shard_count)
        return np.pad(positions, ((0, 0), (0, padding)), constant_values=PADDING)


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def configure_cpu_devices() -> None:
    """Exposes one CPU device per batch shard, unless JAX is initialized or the user has set a device count."""
    global _has_shard_devices
    has_count = jax.config.jax_num_cpu_devices > 0 or "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not has_count and not jax.distributed.is_initialized():
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(get_core_count(), _MAX_SHARD_COUNT))
            _has_shard_devices = True


def list_devices() -> list[Any]:
    """Returns the devices of all processes. The devices from `configure_cpu_devices` count as one."""
    return jax.devices()[: 1 if _has_shard_devices and is_cpu_backend() else None]


def prefers_compiled_loop() -> bool:
    """On a CPU, a return to the host is cheap, and trials run in threads."""
    return not is_cpu_backend()


def select_convolution_backend() -> ConvolutionBackend:
    return "matmul" if is_cpu_backend() else "xla"


def plan_execution(
    network: Network, batch_size: int, sample_count: int, accumulation: int, deterministic: bool
) -> ExecutionPlan:
    shard_count = _select_shard_count(network, -(-batch_size // accumulation))
    devices = jax.devices()[:shard_count] if shard_count > 1 else list_devices()
    mesh = DeviceMesh.from_devices(devices) if len(devices) >= shard_count else DeviceMesh()
    batch_size, microbatch_count = min(batch_size, sample_count), accumulation
    if _is_batch_divisible(network):
        # Each microbatch also accumulates a full gradient.
        max_microbatch_size = _select_microbatch_size(max(_CACHE_VALUE_COUNT, 4 * network.parameter_count), network)
        microbatch_count = max(accumulation, -(-batch_size // (shard_count * max_microbatch_size)))
    # The compiled loop handles interrupts only between epochs.
    is_epoch_within_call = mesh.device_count == 1 and sample_count <= _MAX_STEPS_PER_CALL * batch_size
    resident_bytes = _RESIDENT_MEMORY_FRACTION * get_device_memory_bytes()
    return ExecutionPlan(
        mesh=mesh,
        batch_size=batch_size,
        shard_count=shard_count,
        microbatch_size=-(-batch_size // microbatch_count),
        steps_per_call=_MAX_STEPS_PER_CALL if _is_loop_efficient(network) else 1,
        epochs_per_call=_MAX_EPOCHS_PER_CALL if is_epoch_within_call and prefers_compiled_loop() else 0,
        max_resident_bytes=min(resident_bytes, _MAX_CPU_RESIDENT_BYTES) if is_cpu_backend() else resident_bytes,
        deterministic=deterministic,
    )


def plan_inference(network: Network, mesh: DeviceMesh | None = None) -> InferencePlan:
    batch_size = _INFERENCE_BATCH_SIZE
    if network.backbone is None:
        batch_size = min(batch_size, _select_microbatch_size(_CACHE_VALUE_COUNT, network))
    elif is_cpu_backend() and len(network.input_shape) > 1:
        batch_size = _CPU_BACKBONE_BATCH_SIZE
    plan = InferencePlan(mesh or DeviceMesh(), batch_size, 1, None if is_cpu_backend() else "float32")
    # The overhead of a call equals the time of a batch of small images.
    batch_count = _INFERENCE_VALUES_PER_CALL // (batch_size * math.prod(network.input_shape))
    if batch_count > 1 and _is_loop_efficient(network):
        return replace(plan, batches_per_call=min(batch_count, _MAX_INFERENCE_BATCHES_PER_CALL))
    return plan


def plan_worker_devices(trial_bytes: float) -> list[Any]:
    """Returns the device of each trial thread. None is the default device, whose programs other callers share."""
    default_device = jax.default_device.value
    if default_device is None and len(list_devices()) > 1:
        return jax.local_devices()
    worker_count = min(get_core_count(), _MAX_CPU_WORKER_COUNT, 1 + _CPU_WORKER_BYTES // trial_bytes)
    if not is_cpu_backend() or worker_count == 1:
        return [default_device]
    # On an explicit device, a trial's batch shards run sequentially and the other cores run other trials.
    return [default_device or jax.devices()[0]] * int(worker_count)


def select_vmap_size(trial_bytes: float) -> int:
    """Returns the maximum trial count of one program, where each trial adds `trial_bytes` to the shared dataset."""
    return int(np.clip(min(_VMAP_BYTES, get_device_memory_bytes() / 2) // trial_bytes, 1, _MAX_VMAPPED_TRIALS))


def _select_shard_count(network: Network, batch_size: int) -> int:
    """XLA's thread pool does not accelerate small operations, so each core computes the gradient of one shard."""
    is_small = _is_batch_divisible(network) and network.activation_size <= _MAX_SHARDED_ACTIVATION_SIZE
    if not is_small or len(list_devices()) > 1:
        return 1
    efficient_count = batch_size * network.activation_size / (_MIN_ACTIVATIONS_PER_PARAMETER * network.parameter_count)
    return max(min(get_core_count(), _MAX_SHARD_COUNT, batch_size // _MIN_SHARD_SIZE, int(efficient_count)), 1)


def _is_batch_divisible(network: Network) -> bool:
    """Returns whether the network uses the CPU kernels, and splitting a batch leaves its gradient unchanged."""
    return network.activation_size > 0 and "batch_stats" not in network.variable_shapes


def _is_loop_efficient(network: Network) -> bool:
    """On a CPU, lax.conv is eight times slower inside a loop."""
    return not (is_cpu_backend() and network.uses_xla_convolution)


def _select_microbatch_size(value_count: int, network: Network) -> int:
    """Returns the power-of-two image count whose first activations have about `value_count` values."""
    return max(_MIN_MICROBATCH_SIZE, 2 ** round(math.log2(value_count / max(network.activation_size, 1))))
