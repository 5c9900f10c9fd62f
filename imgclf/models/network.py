"""Exposes a Linen module as pure functions, together with its shapes and fingerprints."""

import functools
import hashlib
import inspect
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from imgclf.hashing import compute_digest
from imgclf.models.backbones.backbone import Backbone, PretrainedClassifier
from imgclf.models.cpu.conv_block import PooledBatchNorm
from imgclf.models.layers import BundledModule

type Variables = dict[str, Any]  # Linen collections by name: "params", and optionally "batch_stats" or "frozen".


@dataclass(frozen=True, eq=False)
class Network:
    """A module and the shape of one input. Equal networks share compiled programs."""

    module: nn.Module
    input_shape: tuple[int, ...]
    frozen_layers: tuple[str, ...] = ()  # Top-level layers that get no gradient and no optimizer state.

    def init_variables(self, key: jax.Array) -> Variables:
        variables = self.module.init(key, jnp.zeros((1, *self.input_shape)), **self._get_mode_kwargs(train=False))
        return self.freeze_variables(dict(variables))

    def compute_logits(self, variables: Variables, x: jax.Array) -> jax.Array:
        mode_kwargs = self._get_mode_kwargs(train=False)
        return self.module.apply(self._unfreeze_variables(variables), x, **mode_kwargs)  # type: ignore[return-value]

    def apply_training(
        self, variables: Variables, x: jax.Array, valid_mask: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, Variables]:
        """Returns the logits and the updated collections. Batch norm ignores images whose `valid_mask` is false.

        `keys` is one key, or one per image, which makes a bundled module's dropout independent of microbatching.
        """

        def intercept_layer(call: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
            if keys.ndim and isinstance(self.module, BundledModule) and isinstance(context.module, nn.Dropout):
                layer_id = zlib.crc32(str(context.module.name).encode())
                return jax.vmap(lambda x, key: call(x, rng=jax.random.fold_in(key, layer_id)))(args[0], keys)
            if context.method_name == "__call__" and isinstance(context.module, nn.BatchNorm | PooledBatchNorm):
                kwargs = {"mask": valid_mask.reshape(-1, *[1] * (args[0].ndim - 1))} | kwargs
            return call(*args, **kwargs)

        variables, rngs = self._unfreeze_variables(variables), {"dropout": keys[0] if keys.ndim else keys}
        mutable_collections = [name for name in variables if name != "params"]
        with nn.intercept_methods(intercept_layer):
            logits, updates = self.module.apply(
                variables, x, rngs=rngs, mutable=mutable_collections, **self._get_mode_kwargs(True)
            )
        return logits, dict(updates)

    def freeze_variables(self, variables: Variables) -> Variables:
        """Moves the parameters of `frozen_layers` from "params" to the "frozen" collection."""
        if not self.frozen_layers:
            return variables
        params = dict(variables["params"])
        frozen_params = {name: params.pop(name) for name in self.frozen_layers if name in params}
        return {**variables, "params": params, "frozen": frozen_params}

    @functools.cached_property
    def variable_shapes(self) -> Variables:
        return jax.eval_shape(lambda: self.init_variables(jax.random.key(0)))

    @property
    def parameter_count(self) -> int:
        """The number of trainable parameters."""
        return _count_values(self.variable_shapes.get("params", {}))

    def list_layers(self) -> list[dict[str, Any]]:
        """Returns a row for the input and for each top-level layer, with its output shape and parameter count."""
        rows = [{"layer": "input", "shape": list(self.input_shape), "parameters": 0}]
        params = dict(self.variable_shapes.get("params", {}))

        def record_layer(call: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
            output = call(*args, **kwargs)
            if len(context.module.path) == 1 and context.method_name == "__call__":
                name, shape = context.module.name, jax.tree.leaves(output)[0].shape[1:]
                rows.append({"layer": name, "shape": list(shape), "parameters": _count_values(params.pop(name, {}))})
            return output

        with nn.intercept_methods(record_layer):
            self.compute_output_shape(batch_size=1)
        for name, param in params.items():
            rows.append({"layer": name, "shape": list(getattr(param, "shape", ())), "parameters": _count_values(param)})
        return rows

    def compute_output_shape(self, batch_size: int) -> tuple[int, ...]:
        x = self._create_abstract_batch(batch_size)
        return jax.eval_shape(lambda *args: self.compute_logits(*args), self.variable_shapes, x).shape

    @property
    def activation_size(self) -> float:
        """The first convolution's output values per image if it uses the CPU kernels, and otherwise 0."""
        return self.module.compute_activation_size(self.input_shape) if isinstance(self.module, BundledModule) else 0

    @property
    def uses_xla_convolution(self) -> bool:
        if isinstance(self.module, BundledModule):
            return self.module.uses_xla_convolution
        return "stablehlo.convolution" in self._training_program

    @property
    def training_fingerprint(self) -> str:
        return f"{type(self.module).__name__} {hashlib.sha256(self._training_program.encode()).hexdigest()[:12]}"

    @functools.cached_property
    def init_fingerprint(self) -> str:
        return compute_digest(_lower_program("init", self.init_variables, jax.eval_shape(jax.random.key, 0)))

    @functools.cached_property
    def inference_fingerprint(self) -> str:
        x = self._create_abstract_batch(2)
        return compute_digest(_lower_program("compute_logits", self.compute_logits, self.variable_shapes, x))

    @property
    def backbone(self) -> Backbone | None:
        return self.module.backbone if isinstance(self.module, PretrainedClassifier) else None

    def get_stages_before(self, stage_index: int) -> "Network":
        """Returns the stages `[:stage_index]` of a pretrained network."""
        return _split_stages(self, stage_index)[0]

    def get_stages_from(self, stage_index: int) -> "Network":
        """Returns the stages `[stage_index:]` of a pretrained network."""
        return _split_stages(self, stage_index)[1]

    def __hash__(self) -> int:
        return hash(self._cache_key)

    def __eq__(self, other: object) -> bool:
        # Fields are compared too: they can change the gradient without changing a fingerprint.
        try:
            return isinstance(other, Network) and self._cache_key == other._cache_key and self.module == other.module
        except ValueError:  # An array field has no truth value.
            return False

    @functools.cached_property
    def _cache_key(self) -> tuple:
        """A custom module can have unhashable fields or read global variables, so its fingerprints represent it."""
        if isinstance(self.module, BundledModule):
            return self.module, self.input_shape, self.frozen_layers
        return self.training_fingerprint, self.init_fingerprint, self.inference_fingerprint, self.frozen_layers

    @functools.cached_property
    def _training_program(self) -> str:
        x, valid_mask = self._create_abstract_batch(2), jax.ShapeDtypeStruct((2,), bool)
        key = jax.eval_shape(jax.random.key, 0)
        return _lower_program("train", self.apply_training, self.variable_shapes, x, valid_mask, key)

    def _create_abstract_batch(self, batch_size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch_size, *self.input_shape), jnp.float32)

    def _unfreeze_variables(self, variables: Variables) -> Variables:
        variables = dict(variables)
        if self.frozen_layers:
            variables["params"] = variables.pop("frozen") | variables["params"]
        return variables

    def _get_mode_kwargs(self, train: bool) -> dict[str, Any]:
        return {"train": train} if "train" in inspect.signature(self.module.__call__).parameters else {}


@functools.lru_cache(maxsize=16)
def _split_stages(network: Network, stage_index: int) -> tuple[Network, Network]:
    prefix = replace(network, module=network.module.clone(stop=stage_index))
    feature_shape = prefix.compute_output_shape(batch_size=1)[1:]
    return prefix, replace(network, module=network.module.clone(start=stage_index), input_shape=feature_shape)


def _lower_program(name: str, function: Callable[..., Any], *args: Any) -> str:
    """Returns StableHLO text under the module name `name`, on which stored fingerprints depend."""
    lowered_program: Any = jax.jit(function).lower(*args)
    # JAX turns large captured arrays into arguments, which omits their values from the text.
    constant_hashes = [
        hashlib.sha256(constant.tobytes()).hexdigest() for constant in lowered_program._lowering.const_args
    ]
    return lowered_program.as_text().replace(f"@jit_{function.__name__}", f"@jit_{name}", 1) + "".join(constant_hashes)


def _count_values(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))
