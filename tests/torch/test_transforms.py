"""Every `torch.func` transform, and autograd's own batching, on whole converted models."""

import pytest
import torch
from torch import func
from torch.autograd import functional

from support import blocks

pytestmark = pytest.mark.usefixtures("_one_thread")


def summed(model):
    return lambda x: model(x).square().sum()


def ensemble(model, x):
    parameters, buffers = func.stack_module_state([model, model])
    parameters = {
        name: p * torch.tensor([1, 2]).view(2, *[1] * (p.dim() - 1))
        for name, p in parameters.items()
    }
    return func.vmap(lambda *state: func.functional_call(model, state, x))(parameters, buffers)


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return func.functional_call(model, parameters, sample[None]).square().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def pulled_back(model, x):
    y, pull = func.vjp(model, x)
    return pull(y)


TRANSFORMS = {
    "vmap": lambda model, x: func.vmap(model)(torch.stack([x, -x])),
    "ensemble": ensemble,
    "per sample": per_sample_gradients,
    "grad": lambda model, x: func.grad_and_value(summed(model))(x),
    "vjp": pulled_back,
    "jvp": lambda model, x: func.jvp(model, (x,), (x,)),
    # PyTorch cannot linearize an in-place ReLU while it records gradients.
    "linearize": torch.no_grad()(lambda model, x: func.linearize(model, x)[1](x)),
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "jacfwd": lambda model, x: func.jacfwd(model)(x),
    "hessian": lambda model, x: func.hessian(summed(model))(x),
    "functionalize": lambda model, x: func.functionalize(model)(x),
    "vectorized jacobian": lambda model, x: functional.jacobian(model, x, vectorize=True),
    "vectorized hessian": lambda model, x: functional.hessian(summed(model), x, vectorize=True),
}


@pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.in_turns
def test_a_residual_network(transform, memory, frozen):
    models = [m.eval().requires_grad_(not frozen) for m in blocks.pair(blocks.small_resnet())]
    x = blocks.images(size=2).contiguous(memory_format=memory)
    expected, actual = (transform(model, x) for model in models)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_batch_statistics(transform):
    model = func.replace_all_batch_norm_modules_(blocks.small_resnet())
    x = blocks.images(size=2)
    expected, actual = (transform(each, x) for each in blocks.pair(model))
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)
