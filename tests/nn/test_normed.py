import torch
from torch import nn

from deadreckon.nn.normed import NormedEnsemble


def plain(ensemble, member):
    """One member in torch's own layers."""
    layers = []
    for layer in ensemble.layers:
        inputs, outputs = layer.weight.shape[1:]
        linear, norm = nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs, 1e-3, 0.5)
        linear.weight.data = layer.weight[member].T.detach()
        norm.weight.data = layer.gain.view(-1, outputs)[member].detach()
        norm.bias.data = layer.shift.view(-1, outputs)[member].detach()
        layers += [linear, norm, nn.ReLU()]
    last = nn.Linear(*ensemble.weight.shape[1:])
    last.weight.data, last.bias.data = ensemble.weight[member].T.detach(), ensemble.bias[member, 0]
    return nn.Sequential(*layers, last)


def test_each_member_learns_and_predicts_as_an_mlp_with_batch_norm():
    torch.manual_seed(0)
    ensemble, batch = NormedEnsemble(2, [3, 5, 4, 2], momentum=0.5), 3 * torch.randn(4_000, 3) + 1
    for parameter in ensemble.parameters():
        parameter.data.normal_()
    members = [plain(ensemble, member) for member in range(2)]

    ours, theirs = ensemble(batch, learning=True), torch.stack([m(batch) for m in members])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    (ours.square().mean() + theirs.square().mean()).backward()
    wanted = torch.stack([member[0].weight.grad.T for member in members])
    torch.testing.assert_close(ensemble.layers[0].weight.grad, wanted, atol=1e-4, rtol=1e-3)

    theirs = torch.stack([member.eval()(batch) for member in members])
    torch.testing.assert_close(ensemble(batch), theirs, atol=1e-2, rtol=1e-2)
    torch.testing.assert_close(ensemble.first(batch), theirs[0], atol=1e-2, rtol=1e-2)
