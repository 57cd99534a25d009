import pytest
import torch

from deadreckon.nn import MLPEnsemble


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("widths", [[3, 2], [3, 8, 5, 2], [9, 4, 6]], ids=str)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_large_batch_gets_the_outputs_and_both_derivatives_of_its_small_pieces(
    activation, widths, frozen
):
    torch.manual_seed(0)
    network = MLPEnsemble(2, widths, activation).double()
    batch = torch.randn(600, widths[0], dtype=torch.float64, requires_grad=True)
    inputs, found = [batch, *([] if frozen else network.parameters())], []
    for size in 600, 100:
        output = torch.cat([network(piece, frozen) for piece in batch.split(size)], 1)
        alone = torch.cat([network.first(piece) for piece in batch.split(size)])
        loss = output.sin().sum()
        first = torch.autograd.grad(loss, inputs, retain_graph=True)
        (slope,) = torch.autograd.grad(loss, batch, create_graph=True)
        found.append((output, alone, first, torch.autograd.grad(slope.square().sum(), inputs)))
    torch.testing.assert_close(*found)
    torch.testing.assert_close(alone, output[0])
