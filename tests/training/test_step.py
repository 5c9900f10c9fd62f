import jax
import numpy as np
import pytest
from scipy.special import softmax

import imgclf
from imgclf.commands.preparation import resolve_image_size
from imgclf.config import list_bundled_configs
from imgclf.data.dataset import Partition
from imgclf.models.registry import build_network
from imgclf.runtime.execution import PADDING
from imgclf.settings import BACKBONE_NAMES
from imgclf.training import compiled_loop
from imgclf.training.loop import apply_train_steps
from imgclf.training.step import Samples, initialize_state, initialize_variables
from tests import synthetic
from tests.models.custom_modules import ConvolutionalModule
from tests.training.small_model import assert_variables_close, create_problem, fit_small_model

SGD = {"optimizer__name": "sgd", "optimizer__learning_rate": 0.1}
FINE_TUNING = {"finetune.blocks": 2, "data.size": 56, "train.precision": "bfloat16"}
LOWERING_CASES = {name: (name, {}) for name in list_bundled_configs() if name != "default"}
LOWERING_CASES |= {name: ("default", FINE_TUNING | {"model.name": name}) for name in BACKBONE_NAMES}


def create_initial_variables(network):
    return jax.jit(initialize_variables, static_argnums=0)(network, 0)


@pytest.mark.parametrize(
    ("overrides", "has_microbatches"),
    [
        ({"model__name": "cnn", "model__filters": "8,4", "model__batch_norm": True}, False),
        ({"model__name": "cnn", "model__filters": "2048,2", "model__activation": "tanh"}, True),
        ({"model__module": ConvolutionalModule}, False),
    ],
    ids=["both_cpu_layouts", "microbatches", "custom_module"],
)
def test_padded_epoch_matches_reference_steps_on_unpadded_batches(tmp_path, overrides, has_microbatches):
    config, arrays = synthetic.create_config(**SGD, **overrides, train__epochs=1), synthetic.create_arrays()
    problem, network = create_problem(config), build_network(config, 3, "xla")
    assert (len(problem.plan.batch_positions) > 1) == has_microbatches

    @jax.jit
    def apply_reference_step(variables, x, labels):
        def compute_loss(params):
            logits, updates = network.module.apply(variables | {"params": params}, x, train=True, mutable="batch_stats")
            return -jax.nn.log_softmax(logits)[np.arange(len(x)), labels].mean(), updates

        gradients, updates = jax.grad(compute_loss, has_aux=True)(variables["params"])
        params = jax.tree.map(lambda param, gradient: param - 0.1 * gradient, variables["params"], gradients)
        return {**updates, "params": params}

    expected, inputs = create_initial_variables(network), arrays["images"][..., None] / np.float32(255)
    for batch in problem.create_epoch_batches(0):
        indices = batch[batch != PADDING]
        expected = apply_reference_step(expected, inputs[indices], arrays["labels"][indices])
    assert len(indices) == 18
    assert_variables_close(fit_small_model(tmp_path, config)[0].variables, expected, atol=2e-5)


def test_label_smoothing_and_class_weights_match_analytic_gradient(tmp_path):
    overrides = {"train__label_smoothing": 0.3, "train__balance_classes": True}
    config = synthetic.create_config(**SGD, **overrides, model__dense="", train__epochs=1)
    arrays, indices = synthetic.create_arrays(), np.array([0, 3, 6, 9, 12, 15, 1, 4, 2])
    initial_kernel = create_initial_variables(build_network(config, 3, "xla"))["params"]["logits"]["kernel"]
    x, labels = arrays["images"][indices].reshape(9, -1) / 255, arrays["labels"][indices]
    class_weights, targets = 9 / 3 / np.array([6, 2, 1]), 0.7 * np.eye(3)[labels] + 0.1
    logit_gradients = (softmax(x @ initial_kernel, axis=1) - targets) * class_weights[labels, None] / 9
    classifier, _ = fit_small_model(tmp_path, config, Partition(indices, indices[:0], indices[:0]))
    expected = initial_kernel - 0.1 * x.T @ logit_gradients
    np.testing.assert_allclose(classifier.variables["params"]["logits"]["kernel"], expected, atol=1e-6)


@pytest.mark.parametrize("case", LOWERING_CASES)
def test_step_lowers_for_cuda_and_tpu(case, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    config = resolve_image_size(imgclf.load_config(*LOWERING_CASES[case]), None)
    problem = create_problem(config, class_count=10)
    spec, plan, hyperparameters = problem.spec, problem.plan, problem.hyperparameters
    state = jax.eval_shape(initialize_state, None, spec.network.variable_shapes, hyperparameters.optimizer)
    samples = plan.mesh.get_global_shapes(Samples(problem.data.inputs, problem.data.labels), sharded=True)
    batches = np.zeros((plan.steps_per_call, plan.batch_size), np.int32)
    export_program = jax.export.export(jax.jit(apply_train_steps, static_argnums=0), platforms=("cuda", "tpu"))
    module_text = export_program((spec, plan), state, hyperparameters, samples, batches, 1).mlir_module()
    assert ("stablehlo.convolution" in module_text) == (config.model.name not in ("mlp", "dinov2_small"))
    assert ("bf16" in module_text) == (config.train.precision == "bfloat16")


@pytest.mark.parametrize("model_count", [1, 2])
def test_compiled_loop_lowers_for_cuda_and_tpu(model_count, monkeypatch):
    def export_program(function, static_arguments, *arguments, **_):
        return jax.export.export(jax.jit(function, static_argnums=0), platforms=("cuda", "tpu"))(
            static_arguments, *arguments
        )

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(compiled_loop, "compile_program_async", export_program)
    with jax.default_device(jax.devices()[0]):
        problem = create_problem(imgclf.load_config("olivetti_fast"), class_count=10)
    assert problem.plan.epochs_per_call > 1
    assert "stablehlo.convolution" in compiled_loop.CompiledTrainer(*[problem] * model_count).program.mlir_module()


@pytest.mark.parametrize("model_name", ["cnn", "residual"])
def test_bfloat16_approximates_float32_with_float32_variables(tmp_path, model_name):
    overrides = {"model__name": model_name, "model__filters": "8,8", "optimizer__name": "sgd", "train__epochs": 2}
    expected, actual = (
        fit_small_model(tmp_path / dtype, synthetic.create_config(**overrides, train__precision=dtype))[0].variables
        for dtype in ("float32", "bfloat16")
    )
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {np.dtype("float32")}
    assert_variables_close(actual, expected, atol=0.01)
    with pytest.raises(AssertionError):
        assert_variables_close(actual, expected, atol=1e-6)
