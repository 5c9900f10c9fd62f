"""The data-parallel device mesh: each device stores all parameters and one shard of every batch."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

_BATCH_AXIS = "batch"


@dataclass(frozen=True)
class DeviceMesh:
    """With `mesh=None`, represents JAX's default device, and programs contain no sharding."""

    mesh: Mesh | None = None

    @classmethod
    def from_devices(cls, devices: Sequence[Any]) -> "DeviceMesh":
        """Returns a mesh of `devices`, unless `jax.default_device` has selected one."""
        if len(devices) == 1 or jax.default_device.value is not None:
            return cls()
        return cls(Mesh(np.array(devices), (_BATCH_AXIS,), axis_types=(AxisType.Auto,)))

    @property
    def device_count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def local_indices(self) -> list[int]:
        """The mesh indices of this process's devices."""
        if self.mesh is None:
            return [0]
        return [
            mesh_index
            for mesh_index, device in enumerate(self.mesh.devices)
            if device.process_index == jax.process_index()
        ]

    def replicate_arrays(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: self.assemble_array([leaf] * len(self.local_indices), sharded=False), tree)

    def assemble_array(self, shards: Sequence[Any], *, sharded: bool = True) -> jax.Array:
        """Returns one global array from a shard per local device. CPU devices alias an aligned buffer."""
        if self.mesh is None:
            return jax.device_put(shards[0])
        arrays = jax.device_put(list(shards), list(self.mesh.devices[self.local_indices]))
        shape = self.get_global_shapes(arrays[0], sharded=sharded)
        return jax.make_array_from_single_device_arrays(shape.shape, shape.sharding, arrays)

    def get_local_replica(self, tree: Any) -> Any:
        """Returns single-device views of replicated arrays, without copying."""
        return tree if self.mesh is None else jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)

    def get_global_shapes(self, tree: Any, *, sharded: bool = False) -> Any:
        """Returns the abstract global arrays for the per-device shapes in `tree`."""
        sharding = self.mesh and NamedSharding(self.mesh, PartitionSpec(*[_BATCH_AXIS] * sharded))

        def get_global_shape(leaf: Any) -> jax.ShapeDtypeStruct:
            shape = (self.device_count * leaf.shape[0], *leaf.shape[1:]) if sharded else leaf.shape
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(get_global_shape, tree)

    def map_shards(self, function: Callable[..., Any], *, reduce: bool = False) -> Callable[..., Any]:
        """Wraps `function(replicated, *sharded)` in `shard_map`. Results are concatenated, or summed if `reduce`."""
        if self.mesh is None:
            return function
        return lambda replicated, *sharded: jax.shard_map(
            (lambda *arguments: jax.lax.psum(function(*arguments), _BATCH_AXIS)) if reduce else function,
            mesh=self.mesh,
            in_specs=(PartitionSpec(), *[PartitionSpec(_BATCH_AXIS)] * len(sharded)),
            out_specs=PartitionSpec() if reduce else PartitionSpec(_BATCH_AXIS),
            check_vma=False,
        )(replicated, *sharded)

    def constrain_replicated_sharding(self, tree: Any) -> Any:
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, PartitionSpec()))


def get_device_memory_bytes() -> float:
    if memory_statistics := jax.local_devices()[0].memory_stats():
        return memory_statistics["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
