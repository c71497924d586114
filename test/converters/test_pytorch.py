"""These run where PyTorch is installed."""

import pytest
from support import assert_close

import kpad
from kpad.converters.pytorch import export_module

torch = pytest.importorskip("torch")
nn = torch.nn


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4), nn.LogSoftmax(-1)), (16,)


def conv_net():
    layers = [
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8, track_running_stats=False),
        nn.ReLU(),
    ]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 4)), (3, 8, 8)


def transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    return nn.Sequential(block), (6, 16)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_module_with_a_dynamic_batch():
    module, shape = mlp()
    examples, dynamic = (torch.randn(2, *shape),), ({0: torch.export.Dim("batch")},)
    model = kpad.compile(module.eval(), example_inputs=examples, dynamic_shapes=dynamic)
    x = torch.randn(9, *shape)
    assert_close(model.run(None, {"input": x.numpy()}), [module(x).detach().numpy()])


def test_what_cannot_be_exported():
    with pytest.raises(kpad.Error, match="needs example_inputs"):
        kpad.compile(nn.ReLU())
    with pytest.raises(kpad.Error, match="could not export"):
        kpad.compile(nn.Linear(3, 3), example_inputs=torch.ones(4))
    with pytest.raises(kpad.Error, match="in place"):
        kpad.compile(nn.BatchNorm1d(3).train(), example_inputs=torch.ones(4, 3))


def test_torch_compile_follows_new_shapes_and_parameters():
    module, shape = mlp()
    compiled = torch.compile(module, backend="kpad")
    with torch.no_grad():
        for batch in (2, 5, 5):
            x = torch.randn(batch, *shape)
            assert_close([compiled(x).numpy()], [module(x).numpy()])
            module[0].weight.mul_(2)
    with pytest.raises(kpad.Error, match="no gradients"):
        compiled(x)


@pytest.mark.parametrize("network", [mlp, conv_net, transformer])
def test_gradients_match_autograd(network):
    module, shape = network()
    names, parameters = zip(*module.named_parameters(), strict=True)

    class WithParametersAsInputs(nn.Module):
        def forward(self, x, weights):
            return torch.func.functional_call(module, dict(zip(names, weights, strict=True)), x)

    weights = [parameter.detach() for parameter in parameters]
    dynamic = ({0: torch.export.Dim("batch")}, [None] * len(weights))
    exported = export_module(WithParametersAsInputs(), (torch.randn(2, *shape), weights), dynamic)
    inputs = [value.name for value in exported.graph.input]
    model = kpad.compile(kpad.grad(exported, wrt=inputs))
    for batch in (2, 7):
        x = torch.randn(batch, *shape, requires_grad=True)
        y = module(x)
        seed = torch.randn_like(y)
        arrays = [each.detach().numpy() for each in (x, *weights, seed)]
        _, *actual = model.run(None, {s.name: a for s, a in zip(model.inputs, arrays, strict=True)})
        expected = torch.autograd.grad(y, (x, *parameters), seed)
        for ours, theirs in zip(actual, expected, strict=True):
            torch.testing.assert_close(torch.from_numpy(ours), theirs, rtol=1e-4, atol=1e-4)
